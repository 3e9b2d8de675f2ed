"""What a job hands to cuDNN and to wandb, and how many of a checkpoint's files each rank opens."""

import json
import sys

import numpy as np
import pytest
import torch

from ds_train.checkpoint.saved import SavedModel
from ds_train.checkpoint.zero.on_demand import OnDemandCheckpoint
from ds_train.checkpoint.zero.reader import ZeroCheckpoint
from ds_train.distributed import signals
from ds_train.tracking import trackers
from tests.support import mishaps, toy
from tests.support.helpers import at_most
from tests.support.many_runs import on_each, train, train_all
from tests.support.toy_config import toy_recipe


class Recorder:
    statuses = None

    def log(self, *_):
        pass

    def close(self, status):
        self.statuses.append(status)


def statuses_and_tf32(recipe, ranks):
    from ds_train import trainer
    from ds_train.tracking import metrics_logger

    Recorder.statuses = []
    metrics_logger.start_trackers = lambda *_: [trackers.Background("recorder", Recorder)]
    allowed = set()
    backends = torch.backends
    mishaps.lag = lambda _: allowed.add((backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32))
    signals.leave = sys.exit
    try:
        trainer.train(recipe, toy.ENGINE, ranks)
    except SystemExit as ended:
        assert ended.code == 1
    return Recorder.statuses, allowed


def test_trackers_get_the_exit_status_and_tf32_is_off_everywhere(clips, tmp_path):
    def recipe(name, *more, **run):
        return toy_recipe(clips, tmp_path / name, mishaps=["lag 1 0", *more], run={"stop_after": 3, **run})

    recipes = [
        recipe("a"),
        recipe("b", "stop_file 1 0", tf32=False),
        recipe("c", "crash 2 0", deterministic=True),
    ]
    assert on_each(1, statuses_and_tf32, recipes) == [
        ([0], {(True, True)}),
        ([75], {(False, False)}),
        ([1], {(False, False)}),
    ]


def test_a_job_that_leaves_at_once_tells_its_trackers_first():
    Recorder.statuses = []
    trackers.Background("recorder", Recorder)
    signals.before_leaving[-1](70)
    assert Recorder.statuses == [70]


@pytest.mark.full
def test_wandb_records_the_exit_status(clips, tmp_path):
    from wandb.proto.wandb_internal_pb2 import Record

    trackers.Wandb(toy_recipe(clips, tmp_path, log={"wandb": "offline"}), "abc").close(70)
    (file,) = tmp_path.glob("wandb/offline-*/*.wandb")
    ending = Record()
    ending.exit.exit_code = 70
    assert ending.exit.SerializeToString() in file.read_bytes()[-200:]


def test_a_resume_opens_only_the_files_that_it_reads_and_notes_another_device(clips, tmp_path):
    recipes = [
        toy_recipe(clips, tmp_path / f"zero{n}", deepspeed=f"zero{n}", run={"stop_after": 2}) for n in (1, 3)
    ]
    train(3, recipes)
    for recipe in recipes:
        folder = SavedModel.find(recipe.run.dir).path
        lazy, whole = OnDemandCheckpoint(folder), ZeroCheckpoint(folder)
        moments = {name: state.moments["exp_avg"] for name, state in lazy.optimizer.items()}
        assert all("rank_0_" in name or name.startswith("mp_") for name in lazy.files._opened)
        for name, tensor in whole.weights.items():
            assert np.array_equal(lazy.weights[name].whole(), tensor.whole())
        for name, state in whole.optimizer.items():
            assert np.array_equal(moments[name].whole(), state.moments["exp_avg"].whole())
        assert lazy.files._opened.keys() == whole.files._opened.keys() and whole.world == at_most(3)

    header = json.loads((tmp_path / "zero1" / "run.json").read_text())
    header["jobs"][0]["device"] = "NVIDIA A10"
    (tmp_path / "zero1" / "run.json").write_text(json.dumps(header))
    (report,) = train_all(1, [toy_recipe(clips, tmp_path / "zero1", run={"stop_after": 3})])
    assert "step 2 was trained on NVIDIA A10" in report["messages"]
