"""Runs on real data and real pretrained weights, and the learning targets."""

import json
import math

import numpy as np
import pytest

from tests.support.helpers import SMALL, command, curve, launch, rows_of


@pytest.fixture(scope="module")
def mixture(shared, tmp_path_factory):
    out = tmp_path_factory.mktemp("real")
    for name, tsv in (("msrvtt", "msrvtt.tsv"), ("cc3m", "img_cc3m_val.tsv")):
        source = shared / "data" / f"{name}-tsv"
        command(
            "ds-shard", "pack", "tsv", source / tsv, out / name, "--captions", source / f"txt_{name}.json"
        )
    return f"[{out / 'msrvtt'}, {out / 'cc3m'}]"


def train(recipe, run, *settings, ranks=2):
    launch(ranks, "ds_train", "train", f"video-text/{recipe}", f"run.dir={run}", *settings, timeout=3600)


@pytest.mark.full
def test_two_ranks_train_on_the_mixture(mixture, tmp_path):
    settings = ["train.epochs=5", "train.global_batch=8", "train.micro_batch=4", "eval.every=0"]
    train("tiny", tmp_path, *SMALL, *settings, f"data.train={mixture}", f"data.val={mixture}")
    assert len(curve(tmp_path, "stream/msrvtt/loss")) == 5 * (10 // 8)
    assert len(curve(tmp_path, "stream/cc3m/loss")) == 5 * (50 // 8)
    means = curve(tmp_path, "epoch_mean/loss")
    assert len(means) == 5 and means[-1] < means[0] - 0.3
    assert len(rows_of(tmp_path, "eval/msrvtt/loss")) == len(rows_of(tmp_path, "eval/cc3m/loss")) == 1


@pytest.mark.full
def test_two_ranks_fit_the_mixture(mixture, tmp_path):
    settings = ["train.steps=700", "train.global_batch=10", "train.micro_batch=5", "eval.every=0"]
    # Memorising sixty captions takes a higher rate, and each word masked more often.
    settings += ["optim.lr=2e-3", "model.video.lr_scale=0.2", "inputs.frames=2"]
    settings += ["objective.mask_probability=0.4", "objective.temperature=1"]
    train("tiny", tmp_path, *settings, f"data.train={mixture}", f"data.val={mixture}")
    for name in ("msrvtt", "cc3m"):
        assert curve(tmp_path, f"eval/{name}/vtm_accuracy")[-1] > 0.8
        assert curve(tmp_path, f"eval/{name}/mlm_accuracy")[-1] > 0.8


@pytest.mark.full
def test_the_base_recipe_takes_steps_with_real_bert(mixture, tmp_path):
    settings = ["train.steps=3", "train.global_batch=4", "train.micro_batch=2", "data.mix=sequential"]
    on_a_cpu = ["precision=fp32", "deepspeed=zero3", "data.workers=0", "model.video.weights=null"]
    train("base", tmp_path, *settings, *on_a_cpu, "optim.warmup=0", "log.every=1", f"data.train={mixture}")
    rows = rows_of(tmp_path)
    assert [row["stream"] for row in rows] == ["msrvtt", "msrvtt", "cc3m"]
    assert all(math.isfinite(row["grad_norm"]) and "skipped" not in row for row in rows)
    assert np.mean(curve(tmp_path, "loss/mlm")) < math.log(30522) - 1  # A random BERT could not do this.


@pytest.mark.full
def test_the_tiny_recipes_learn_held_out_clips(tmp_path):
    command("ds-shard", "generate", "video-text", tmp_path)
    data = [f"data.train={tmp_path / 'train'}", f"data.val={tmp_path / 'val'}"]
    train("tiny", tmp_path / "pretrain", *data)
    metrics = json.loads(command("ds-train", "eval", tmp_path / "pretrain").stdout)["val"]
    assert metrics["vtm_accuracy"] > 0.8

    parent = f"init.weights={tmp_path / 'pretrain'}"
    train("tiny-retrieval", tmp_path / "retrieval", *data, parent)
    assert curve(tmp_path / "retrieval", "eval/val/r@10")[-1] > 10 * (100 * 10 / 512)  # Ten times chance.
    train("tiny-qa", tmp_path / "qa", *data, parent)
    assert curve(tmp_path / "qa", "eval/val/accuracy")[-1] > 0.3  # The question alone allows 0.21.
