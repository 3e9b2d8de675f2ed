"""What a job says about its speed and memory, and what keeps a GPU busy."""

import os
import traceback

import pytest
import torch
from torch.overrides import TorchFunctionMode

from data_tools.errors import UserError
from ds_train.data.loader import training_batches
from ds_train.recipe.loading import load_recipe
from ds_train.training.oom_advice import with_oom_advice
from ds_train.zero.tuning import tuned
from tests.support.helpers import SMALL_OF, SMALL_TOUCH, at_most, curve, need_ranks, rows_of
from tests.support.jobs import Job
from tests.support.many_runs import assert_same_run, on_each, open_trainer, train, train_all
from tests.support.toy_config import toy_recipe


def test_a_slow_rank_and_a_slow_loader_are_named(clips, tmp_path):
    need_ranks(2)
    lagging = toy_recipe(clips, tmp_path / "lagging", mishaps=["lag 3 1", "lag 5 0"])
    starved = toy_recipe(clips, tmp_path / "starved", sample_seconds=0.02)
    fed, hungry = (report["messages"] for report in train_all(2, [lagging, starved]))
    rows = rows_of(tmp_path / "lagging")
    assert [rows[at]["slowest_rank"] for at in (2, 4)] == [1, 0]
    assert min(rows[at]["slowest_rank_lag_seconds"] for at in (2, 4)) > 0.4 and rows[0]["peak_memory_gb"] > 0
    assert min(curve(tmp_path / "starved", "data_wait_seconds")) >= 8 * 0.02
    assert "bottleneck" not in fed and hungry.count("the loader is the bottleneck") == 1
    assert "data.workers from 0" in hungry and fed.count("FLOPs are not logged") == 1


@pytest.mark.full
def test_running_out_of_memory_ends_the_job_with_advice(clips, tmp_path):
    with Job(toy_recipe(clips, tmp_path / "run", mishaps=f"exhaust 2 {at_most(2) - 1}"), at_most(2)) as job:
        assert job.wait() == 1 and "Traceback" not in job.output
        assert job.output.count("train.checkpoint_activations=true") == 1


@pytest.mark.parametrize(
    ("error", "training", "advice"),
    [
        (
            torch.OutOfMemoryError("CUDA out of memory. Tried"),
            True,
            "(?s)GPU memory.*zero2.*micro_batch=4,.*plan",
        ),
        (torch.OutOfMemoryError("CUDA out of memory. Tried"), False, "(?s)in evaluation.*eval.micro_batch=4"),
        (RuntimeError("DataLoader worker (pid 7) is killed by signal: Bus error."), True, "--shm-size"),
        (RuntimeError("DataLoader worker (pid 7) is killed by signal: Killed."), True, "data.workers=2"),
        (MemoryError(), True, "checkpoint.background=false"),
    ],
)
def test_each_kind_of_memory_has_its_advice(error, training, advice):
    with (
        pytest.raises(UserError, match=advice),
        with_oom_advice(load_recipe("video-text/tiny", ["data.workers=4"]), training=training),
    ):
        raise error


def test_torchs_own_message_gets_advice_and_other_errors_none():
    recipe = load_recipe("video-text/tiny")
    with pytest.raises(UserError, match="out of host memory"), with_oom_advice(recipe):
        torch.empty(1 << 60, dtype=torch.uint8)
    with pytest.raises(RuntimeError, match="must match"), with_oom_advice(recipe):
        torch.ones(2) + torch.ones(3)


def test_buckets_fit_the_model_unless_the_json_sets_them():
    def settings(sizes, on_gpu=True, **own):
        return tuned({"zero_optimization": {"stage": 2, **own}}, sizes, on_gpu)["zero_optimization"]

    models = [[1000] * 50, [10**6] * 300, [10**7] * 1000, [3 * 10**8, 5]]
    buckets = [settings(sizes)["reduce_bucket_size"] for sizes in models]
    assert buckets == pytest.approx([5e4, 3e8 / 8, 1e8, 3e8], abs=4096)
    assert settings([5])["overlap_comm"] and not settings([5], on_gpu=False)["overlap_comm"]
    own = {"reduce_bucket_size": 7, "overlap_comm": False}
    assert settings([5], **own) == {"stage": 2, **own}
    assert "stage3_prefetch_bucket_size" not in settings([5], stage=3, prefetch_bucket_size=9)


@pytest.mark.full
def test_compiled_blocks_and_overlap_give_the_same_run(data_of, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "kernels"))
    (overlap := tmp_path / "overlap.json").write_text(
        '{"zero_optimization": {"stage": 2, "overlap_comm": true}}'
    )
    keys = [
        *SMALL_OF["polygon"],
        *data_of("polygon"),
        "train.steps=20",
        "optim.lr=2e-4",
        "run.tf32=false",
    ]
    runs = {
        "plain": [],
        "zero2": ["train.compile=true", f"deepspeed={overlap}"],
        "zero3": ["train.compile=true", "deepspeed=zero3", "train.checkpoint_activations=true"],
    }
    train(
        2,
        [
            load_recipe("polygon/tiny", [*keys, *own, f"run.dir={tmp_path / name}"])
            for name, own in runs.items()
        ],
    )
    assert list((tmp_path / "kernels").rglob("*.py"))
    for name in ("zero2", "zero3"):
        assert_same_run(tmp_path / name, tmp_path / "plain")


class Reads(TorchFunctionMode):
    """Notes where ds-train reads a tensor, which on a GPU means waiting."""

    def __init__(self):
        super().__init__()
        self.places = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in (
            "item",
            "tolist",
            "numpy",
            "cpu",
            "nonzero",
            "__bool__",
            "__float__",
            "__int__",
        ):
            frames = traceback.extract_stack()[:-1]
            owner = next(one for one in reversed(frames) if f"{os.sep}torch{os.sep}" not in one.filename)
            if f"{os.sep}ds_train{os.sep}" in owner.filename:
                self.places.append(owner.name)
        return function(*args, **(kwargs or {}))


def reads_in_steps(recipe, ranks):
    with open_trainer(recipe, ranks) as trainer:
        first, *others = training_batches(trainer.engine, trainer.mixture, range(1, 4), ranks)
        trainer.take_steps([first])
        with Reads() as reads:
            trainer.take_steps(others)
    return reads.places


@pytest.mark.parametrize(
    "layouts",
    [["zero0 fp32", "zero2 fp16"], pytest.param(["zero1 bf16", "zero3 fp32"], marks=pytest.mark.full)],
)
def test_a_step_waits_for_the_device_once(layouts, data_of, tmp_path):
    keys = [*SMALL_TOUCH, data_of("touch-align")[0], "objective.negatives=global", "train.global_batch=8"]
    recipes = [
        load_recipe(
            "touch-align/tiny",
            [
                *keys,
                "train.micro_batch=2",
                f"deepspeed={preset}",
                f"precision={precision}",
                f"run.dir={tmp_path / preset}",
            ],
        )
        for preset, precision in map(str.split, layouts)
    ]
    for places in on_each(at_most(2), reads_in_steps, recipes):
        assert len(places) == 2 and len(set(places)) == 1, places  # One in each of the two steps.
