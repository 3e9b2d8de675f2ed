import os
import time
from collections import Counter

import pytest
import torch

from data_tools.errors import UserError
from data_tools.shards.record import Record
from ds_train.config import Recipe
from ds_train.data.loader import step_jobs, training_batches
from ds_train.data.mixture import Mixture
from ds_train.distributed.ranks import Ranks
from ds_train.engines.video_text.engine import VideoTextEngine
from ds_train.modeling.assets import write_assets
from ds_train.recipe.loading import load_recipe
from ds_train.run.folder import Run
from tests.support.helpers import SMALL, dataset_of, record


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    root = tmp_path_factory.mktemp("mixture")
    dataset_of(root / "stills", [record(at) for at in range(43)])
    dataset_of(root / "both", [record(at, frames=3 if at % 3 else 1) for at in range(39)])
    return root


def mixture_of(datasets, *overrides):
    settings = ["train.global_batch=6", "train.micro_batch=2", "train.epochs=3"]
    data = f"data.train=[{datasets / 'stills'}, {datasets / 'both'}]"
    recipe = load_recipe("video-text/tiny", [*SMALL, *settings, data, *overrides])
    return Mixture(recipe, Run(recipe).train)


def engine_of(mixture, folder):
    write_assets(VideoTextEngine, mixture.recipe, mixture.datasets, folder)
    return VideoTextEngine(mixture.recipe, folder)


@pytest.mark.parametrize("mix", ["weighted", "sequential"])
def test_each_epoch_uses_every_whole_batch_of_every_stream_once(datasets, mix):
    mixture = mixture_of(datasets, f"data.mix={mix}")
    assert (mixture.steps_per_epoch, mixture.total_steps) == (7 + 4 + 2, 39)
    for first in (1, 14, 27):
        jobs = [job for step in range(first, first + 13) for job in step_jobs(mixture, step, Ranks())]
        used = Counter(pick for job in jobs for pick in job.picks)
        assert len(used) == used.total() == 13 * 6
        for job in jobs:
            frames = {len(mixture.datasets[pick.dataset][pick.row].frames) for pick in job.picks}
            assert frames == ({1} if job.context.group == "stills" else {3})


def test_datasets_in_turn_and_intervals(datasets):
    mixture = mixture_of(datasets, "data.mix=sequential")
    assert [mixture.draw(step)[0].name for step in range(1, 15)] == [
        *["stills"] * 7,
        *["both/clips"] * 4,
        *["both/stills"] * 2,
        "stills",
    ]
    due = {
        every: [step for step in range(1, 40) if mixture.is_due(every, step)]
        for every in (0, 15, "2 epochs", "dataset")
    }
    assert due == {0: [39], 15: [15, 30, 39], "2 epochs": [26, 39], "dataset": [7, 13, 20, 26, 33, 39]}


def test_weights_set_shares_and_no_stream_skips_a_step(datasets):
    mixture = mixture_of(datasets, "data.train.stills.weight=0.1", "data.train.both.weight=0.3")
    seen = Counter()
    for step in range(1, 1201):
        stream, before = mixture.draw(step)
        assert before == seen[stream.name]
        seen[stream.name] += 1
    assert seen == {"stills": 300, "both/clips": 600, "both/stills": 300}


def test_pooled_datasets_share_their_batches_and_a_repeat_draws_afresh(datasets):
    mixture = mixture_of(datasets, "data.mix=pooled", "data.train.both.repeat=2")
    assert {stream.name: stream.order.size for stream in mixture.streams} == {
        "stills": 43 + 2 * 13,
        "clips": 2 * 26,
    }
    jobs = [
        job for step in range(1, mixture.steps_per_epoch + 1) for job in step_jobs(mixture, step, Ranks())
    ]
    assert any(len({pick.dataset for pick in job.picks}) == 2 for job in jobs)
    uses = Counter(pick[:2] for job in jobs for pick in job.picks)
    assert [max(count for (at, _), count in uses.items() if at == dataset) for dataset in (0, 1)] == [1, 2]
    assert len({job.rng(pick).random() for job in jobs for pick in job.picks}) == uses.total() == (11 + 8) * 6


def test_a_stream_can_have_its_own_batch_size(datasets, monkeypatch):
    monkeypatch.setattr(
        Recipe, "micro_batch_of", lambda _, kind, usual: usual // 2 if kind == "clips" else usual
    )
    mixture = mixture_of(datasets)
    assert {stream.name: stream.order.batch for stream in mixture.streams} == {
        "stills": 6,
        "both/clips": 3,
        "both/stills": 6,
    }


def test_a_dataset_smaller_than_a_batch_is_an_error(datasets):
    with pytest.raises(UserError, match="its 43 stills do not fill one global batch of 44"):
        mixture_of(datasets, "train.global_batch=44")


@pytest.mark.parametrize(("world", "workers"), [(1, 2), (2, 0), (5, 1)])
def test_a_micro_batch_is_the_same_whoever_loads_it(datasets, tmp_path, world, workers):
    plain, mixture = mixture_of(datasets), mixture_of(datasets, f"data.workers={workers}")
    engine = engine_of(plain, tmp_path)
    expected = {
        part.job.seed: part
        for step in training_batches(engine, plain, range(1, 17), Ranks())
        for part in step
    }
    counted = []
    for rank in range(world):
        for step in training_batches(engine, mixture, range(12, 17), Ranks(rank, world)):
            assert len(step) == -(-3 // world)
            for part in step:
                torch.testing.assert_close(part.batch, expected[part.job.seed].batch, rtol=0, atol=0)
                counted += [part.job.seed] if part.weight else []
    assert sorted(counted) == sorted(list(expected)[33:])


def test_a_worker_that_is_born_stuck_is_forked_again(datasets, tmp_path, monkeypatch):
    fork, fates = os.fork, iter(["stuck", "sound", "stuck", "sound", "stuck", "stuck"])

    def unlucky_fork():
        is_stuck, child = next(fates) == "stuck", fork()
        time.sleep(600 if is_stuck and not child else 0)
        return child

    monkeypatch.setattr(os, "fork", unlucky_fork)
    monkeypatch.setattr("ds_train.data.forking.PATIENCE", (0.1, 2))
    mixture = mixture_of(datasets, "data.workers=2")
    engine = engine_of(mixture, tmp_path)
    assert [len(step) for step in training_batches(engine, mixture, range(1, 4), Ranks())] == [3, 3, 3]
    with pytest.raises(OSError, match="a loader worker did not start in 2 tries"):
        next(training_batches(engine, mixture, range(1, 4), Ranks()))


def test_augmentation_changes_each_epoch(datasets):
    mixture = mixture_of(datasets, "data.mix=sequential")
    first, second, next_epoch = (step_jobs(mixture, step, Ranks())[0].sample_seed for step in (1, 2, 14))
    assert first == second != next_epoch


def test_a_corrupt_sample_is_dropped_and_a_lost_shard_is_an_error(datasets, tmp_path):
    broken = Record({"id": "broken"}, [("jpg", b"\xff\xd8\xff nonsense")], [{"caption": "a"}], [0])
    dataset = dataset_of(tmp_path / "d", [*map(record, range(5)), broken])
    mixture = mixture_of(datasets, f"data.train={dataset.path}", "data.workers=1")
    engine = engine_of(mixture, tmp_path)
    (step,) = training_batches(engine, mixture, range(1, 2), Ranks())
    assert sorted(len(part.batch["frames"]) for part in step) == [1, 2, 2]
    (report,) = (sample for part in step for sample in part.bad_samples)
    assert (report["shard"], report["key"]) == (str(dataset.path / "shard-000000.tar"), "000000005")

    mixture = mixture_of(datasets, f"data.train={dataset.path}", "data.workers=1")
    (dataset.path / "shard-000000.tar").unlink()
    with pytest.raises(UserError, match=r"^\S+shard-000000.tar: this shard is missing"):
        next(training_batches(engine, mixture, range(1, 2), Ranks()))


def test_a_new_run_is_refused_if_it_would_never_train_on_a_kind_of_sample(datasets, tmp_path, caplog):
    with pytest.raises(UserError, match=r"both: its 13 stills do not fill .* never be trained on"):
        mixture_of(datasets, "train.global_batch=14").check_new_run(0)
    stray = dataset_of(tmp_path / "d", [record(at, frames=1 if at else 3) for at in range(100)])
    mixture_of(datasets, f"data.train={stray.path}").check_new_run(0)
    assert "its 1 clips do not fill one global batch of 6" in caplog.text
