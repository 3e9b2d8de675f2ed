"""Signals, kills, and ranks that die or hang."""

import os
import random
import re
import signal
import socket
import time

import pytest

from ds_train.checkpoint.saved import SavedModel
from ds_train.checkpoint.verify import problems
from tests.support.helpers import at_most, curve, need_ranks, rows_of, wait_until
from tests.support.jobs import Job
from tests.support.toy_config import toy_recipe

RANKS = at_most(2)
LAST = RANKS - 1
full = pytest.mark.full

WAYS_TO_STOP = {
    "SIGTERM": lambda job: job.process.terminate(),
    "SIGUSR1 to one rank": lambda job: job.rank(LAST).send_signal(signal.SIGUSR1),
    "SIGTERM to every process": lambda job: os.killpg(job.process.pid, signal.SIGTERM),
    "SIGUSR1 to every process": lambda job: os.killpg(job.process.pid, signal.SIGUSR1),
    "Ctrl-C": lambda job: os.killpg(job.process.pid, signal.SIGINT),
}


@pytest.fixture
def endless(clips, tmp_path):
    settings = {"train": {"steps": 10**6}, "checkpoint": {"every": 0}, "data": {"workers": 1, "val": None}}
    return toy_recipe(clips, tmp_path / "run", deepspeed="zero2", step_seconds=0.05, **settings)


def assert_saved_its_last_step(job):
    saved = SavedModel.find(job.folder)
    assert problems(saved) == []
    assert [row["step"] for row in rows_of(job.folder)] == list(range(1, saved.header["step"] + 1))
    assert f"at step {saved.header['step']} of 1000000, stopped by a signal" in job.output
    assert "Traceback" not in job.output


@full
@pytest.mark.parametrize("way", WAYS_TO_STOP)
def test_a_signal_saves_and_exits_with_75(endless, way):
    with Job(endless, RANKS) as job:
        job.reach("samples/s")
        WAYS_TO_STOP[way](job)
        assert job.wait() == 75
        assert_saved_its_last_step(job)


def test_a_job_turns_a_second_one_away_and_saves_when_it_is_preempted(endless):
    with Job(endless, RANKS) as first:
        first.reach("samples/s")
        with Job(endless, 1) as second:
            assert second.wait() == 1
            assert f"is in use by process {first.rank(0).pid} on {socket.gethostname()}" in second.output
        WAYS_TO_STOP["SIGTERM to every process"](first)
        assert first.wait() == 75
        assert_saved_its_last_step(first)


@full
def test_a_signal_during_start_up_is_not_lost(endless):
    with Job(endless, RANKS) as job:
        wait_until(lambda: len(job.processes()) > RANKS)
        WAYS_TO_STOP["SIGTERM"](job)
        assert job.wait() == 75
        assert "stopped by a signal" in job.output and "Traceback" not in job.output


@pytest.mark.parametrize(
    "way", ["SIGTERM", *(pytest.param(way, marks=full) for way in list(WAYS_TO_STOP)[1:])]
)
def test_ranks_save_when_deepspeeds_launcher_is_signalled(endless, way):
    with Job(endless, RANKS, launcher=True) as job:
        job.reach("samples/s")
        WAYS_TO_STOP[way](job)
        status = job.wait()
        assert status == 75 or way != "SIGUSR1 to one rank"  # Otherwise the status is the launcher's own.
        assert_saved_its_last_step(job)


@pytest.mark.parametrize(
    ("mishap", "launcher", "status", "words"),
    [
        pytest.param("hang 12", False, 70, "hung: the job made no progress for 3 s", marks=full),
        ("die 12", False, 70, "died"),
        pytest.param("freeze 12", False, 70, "stopped responding", marks=full),
        pytest.param("crash 12", False, 1, "failed", marks=full),
        pytest.param("hang 0", False, 70, "hung: the job made no progress for 20 s", marks=full),
        pytest.param("hang 12", True, 70, "hung", marks=full),
        pytest.param("die 12", True, 247, "died", marks=full),
    ],
)
def test_a_lost_rank_is_named_and_ends_the_job(clips, tmp_path, mishap, launcher, status, words):
    kind = mishap.split()[0]
    need_ranks(1 if kind in ("hang", "crash") else 2)
    # The evaluation at step 10 takes one rank twice as long as a training step may.
    mishaps = [f"{mishap} {LAST}", *(["dawdle 0 0"] if mishap == "hang 12" else [])]
    limits = {
        # A dead rank is noticed without a limit, and a short one could pass on a busy machine.
        "run": {"hang_seconds": 600 if kind == "die" else 3, "restarts": 3 if kind == "crash" else 0},
        "eval": {"hang_seconds": 20 if mishap == "hang 0" else 600},
    }
    recipe = toy_recipe(
        clips, tmp_path / "run", mishaps=mishaps, checkpoint={"every": 4}, data={"workers": 1}, **limits
    )
    with Job(recipe, RANKS, launcher=launcher) as job:
        assert job.wait() == status
        assert re.findall(rf"error: rank (\d) on (\S+) {words}", job.output) == [
            (str(LAST), socket.gethostname())
        ]
        assert kind == "freeze" or re.search(rf'mishaps\.py", line \d+, in {kind}\n', job.output)
        assert job.output.count("Traceback") == (kind == "crash")
    assert len(rows_of(job.folder, "eval/val/loss")) == (mishap != "hang 0")
    # Only ranks that are all alive can save the last step.
    assert SavedModel.find(job.folder).header["step"] == (11 if kind == "crash" else 8)


@full
def test_a_run_killed_again_and_again_is_the_uninterrupted_one(clips, tmp_path):
    """Each job has another layout. Every second kill waits for a save to be under way."""
    rng, kills, steps = random.Random(0), 50, 200
    settings = {"train": {"steps": steps}, "ballast": 2_000_000, "eval": {"every": 5}}
    recipe = toy_recipe(clips, tmp_path / "run", checkpoint={"every": 2}, step_seconds=0.1, **settings)
    layouts = [(at_most(world), f"deepspeed=zero{stage}") for world in (1, 2, 3) for stage in range(4)]
    layout, in_a_save = None, 0

    def half_written():
        return set(recipe.run.dir.glob("checkpoints/.partial/*/step-*/*.pt"))

    def logged_steps():
        return (recipe.run.dir / "metrics.jsonl").read_text().count('"loss"')

    def wait_for_a_save():
        deadline = time.monotonic() + 3
        wait_until(lambda: half_written() - earlier or time.monotonic() > deadline)
        time.sleep(rng.uniform(0, 0.01))

    for kill in range(kills):
        layout = rng.choice([other for other in layouts if other != layout])
        earlier, goal = half_written(), 4 * kill + rng.randint(-2, 1)
        # However slow this test is to look, the job cannot run far ahead.
        with Job(recipe, *layout, f"mishaps=hang {min(goal + 6, steps)} 0") as job:
            if kill % 10 == 5:
                time.sleep(rng.uniform(1, 15))  # Somewhere in its start-up.
            else:
                job.reach("samples/s")
                wait_until(lambda goal=goal: logged_steps() >= goal)
                wait_for_a_save() if kill % 2 == 0 else time.sleep(rng.uniform(0, 0.4))
            assert job.process.poll() is None
            (os.killpg if rng.random() < 0.5 else os.kill)(job.process.pid, signal.SIGKILL)
            assert job.wait() == -signal.SIGKILL
            assert "damaged" not in job.output
        in_a_save += bool(half_written() - earlier)

    print(f"{in_a_save} of {kills} kills left a checkpoint half written")
    assert in_a_save >= kills // 3
    with Job(recipe, 1) as last, Job(toy_recipe(clips, tmp_path / "whole", **settings), 1) as whole:
        assert last.wait() == whole.wait() == 0
        assert int(re.search(r"resuming from .*step-(\d+)", last.output)[1]) > steps - 20
    assert [row["step"] for row in rows_of(last.folder)] == list(range(1, steps + 1))
    assert curve(last.folder, "step") == curve(whole.folder, "step")
    for key in ("loss", "eval/val/loss", "epoch_mean/loss"):
        assert curve(last.folder, key) == pytest.approx(curve(whole.folder, key), rel=1e-4)
