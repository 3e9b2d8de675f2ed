"""The masked-image learning targets: all three phases on two ranks, as a user runs them."""

import json
import math
import tarfile

import numpy as np
import pytest
import torch
from torch import nn

from data_tools.generators import labelled_shapes
from data_tools.media import pictures
from data_tools.reader import Dataset
from ds_train.data.transforms import resized_crop
from ds_train.engines.masked_image.data import to_images
from ds_train.engines.masked_image.scales import Scales
from ds_train.recipe.loading import load_recipe
from tests.support.datasets import write
from tests.support.helpers import command, curve, rows_of

pytestmark = pytest.mark.full
DISTANCE = "frechet_distance/dinov2-small"


def run(*arguments):
    return command("ds-train", *arguments, timeout=3600).stdout


def train(recipe, folder, *settings):
    run("train", f"masked-image/{recipe}", f"run.dir={folder}", *settings, "--ranks", 2)


def train_all_phases(data, out):
    val, tokenizer = f"data.val={data / 'val'}", f"tokenizer.weights={out / 'tokenizer'}"
    train("tiny-tokenizer", out / "tokenizer", f"data.train={data / 'train'}", val)
    for split, crops in (("train", 4), ("val", 1)):
        run(
            "cache", "masked-image/tiny", data / split, out / split, tokenizer, "--crops", crops, "--ranks", 2
        )
    train("tiny", out / "next-scale", f"data.train={out / 'train'}", val, tokenizer)
    train(
        "tiny-masked",
        out / "masked",
        f"data.train={out / 'train'}",
        val,
        f"init.weights={out / 'next-scale'}",
    )


def check_losses_beat_token_frequencies(out):
    recipe = load_recipe("masked-image/tiny")
    scales = Scales(recipe.inputs.sides)
    seen, held_out = (
        np.frombuffer(
            b"".join(one.read(["tokens.u16"])[0] for one in cache.samples(range(len(cache)))), "<u2"
        )
        for cache in (Dataset(out / "train"), Dataset(out / "val"))
    )
    baselines = []
    for span in scales.spans:
        tokens, targets = (part.reshape(-1, scales.length)[:, span].ravel() for part in (seen, held_out))
        counts = np.bincount(tokens, minlength=recipe.tokenizer.codes) + 1
        baselines.append(-np.log(counts / counts.sum())[targets].mean())
    for phase, predicted in (("next-scale", scales.sizes), ("masked", scales.hidden_counts(0.5))):
        loss, baseline = curve(out / phase, "eval/val/loss")[-1], np.average(baselines, weights=predicted)
        print(f"{phase}: held-out loss {loss:.3f}, token frequencies {baseline:.3f}")
        assert loss < baseline


def test_real_pictures_are_learnt(shared, tmp_path):
    with tarfile.open(shared / "data" / "image-classes" / "cifar10-subset.tar.gz") as archive:
        archive.extractall(tmp_path / "files", filter="data")
    command("ds-shard", "pack", "imagefolder", tmp_path / "files", tmp_path / "data")
    train_all_phases(tmp_path / "data", tmp_path)
    check_losses_beat_token_frequencies(tmp_path)

    # The first step of a warm-up from zero changes nothing, so these save first weights.
    untouched = ["run.stop_after=1", f"data.train={tmp_path / 'data' / 'train'}"]
    train("tiny", tmp_path / "untrained", *untouched)
    train("tiny", tmp_path / "untrained-generator", *untouched, f"tokenizer.weights={tmp_path / 'tokenizer'}")
    distances = {
        name: json.loads(run("eval", tmp_path / name, f"data.val={tmp_path / 'data' / 'val'}"))["val"][
            DISTANCE
        ]
        for name in ("masked", "untrained", "untrained-generator")
    }
    print(distances)
    assert distances["masked"] <= distances["untrained"] / 2
    assert distances["masked"] < distances["untrained-generator"]


def shape_classifier():
    """Has seen only drawn pictures of its own, and nothing from the generator."""
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    records = [labelled_shapes.make_picture(f"judge-{at}") for at in range(4608)]
    squares = [resized_crop(pictures.decode(one.frames[0][1]), 32, 36, rng.random(2), 1) for one in records]
    images, labels = to_images(torch.stack(squares)), torch.tensor([one.fields["label"] for one in records])
    layers = [
        layer
        for inputs, outputs in ((3, 16), (16, 32), (32, 64))
        for layer in (nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
    ]
    judge = nn.Sequential(*layers, nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(64, 8))
    adam = torch.optim.Adam(judge.parameters(), 2e-3)
    for _ in range(6):
        for rows in torch.randperm(4096).split(32):
            adam.zero_grad()
            nn.functional.cross_entropy(judge(images[rows]), labels[rows]).backward()
            adam.step()
    assert (judge(images[4096:]).argmax(1) == labels[4096:]).float().mean() > 0.97
    return judge


def test_samples_show_the_class_asked_for(tmp_path):
    command("ds-shard", "generate", "masked-image", tmp_path / "data")
    train_all_phases(tmp_path / "data", tmp_path)
    check_losses_beat_token_frequencies(tmp_path)
    run("predict", tmp_path / "masked", f"out={tmp_path / 'samples.npz'}", "per_class=50")
    samples = np.load(tmp_path / "samples.npz")
    found = shape_classifier()(to_images(torch.from_numpy(samples["arr_0"]))).argmax(1).numpy()
    print(f"{(found == samples['arr_1']).mean():.1%} of samples show their class")
    assert (found == samples["arr_1"]).mean() > 0.8


def test_depth_16_takes_steps_at_zero_3_in_both_phases(shared, tmp_path):
    """Two pictures, which are also the validation set, since only there are the masks the same each time."""
    for at, path in enumerate(sorted((shared / "data" / "imagenet-sample" / "train").glob("*/*"))[:2]):
        write(tmp_path / "files" / str(at) / path.name, path.read_bytes())
    command("ds-shard", "pack", "imagefolder", tmp_path / "files", tmp_path / "data")
    settings = [
        "train.steps=3",
        "train.global_batch=2",
        "train.micro_batch=1",
        "optim.warmup=0",
        "log.every=1",
    ]
    settings += ["precision=fp32", "deepspeed=zero3", "data.workers=0", "checkpoint.background=false"]
    settings += [f"data.train={tmp_path / 'data'}", "inputs.crops=1", "tokenizer.weights=null"]
    settings += [f"data.val={tmp_path / 'data'}", "eval.every=1", "eval.gather=false"]
    train("d16", tmp_path / "next-scale", *settings)
    train("d16-masked", tmp_path / "masked", *settings, f"init.weights={tmp_path / 'next-scale'}")
    for phase in ("next-scale", "masked"):
        rows, losses = rows_of(tmp_path / phase), curve(tmp_path / phase, "eval/data/loss")
        assert len(rows) == 3 and all(0 < row["grad_norm"] < math.inf for row in rows)
        assert losses[-1] < losses[0] < math.log(4096) + 0.01
