"""Jobs that train on through the loss of their ranks."""

import random
import signal
import time

import pytest

from ds_train.distributed.launch import free_port
from tests.integration.launch.test_launchers import node
from tests.support.exact import assert_same_bits
from tests.support.helpers import curve, need_ranks, rows_of, wait_until
from tests.support.jobs import Job, recipe_file
from tests.support.many_runs import train
from tests.support.toy_config import toy_recipe

pytestmark = pytest.mark.full


def test_a_rank_that_dies_twice_at_one_step_ends_the_job(clips, tmp_path):
    recipe = toy_recipe(clips, tmp_path / "run", mishaps="die 7 0", checkpoint={"every": 4})
    with Job(recipe, 1) as job:
        assert job.wait() == 70 and "twice after step 6" in job.output
        assert job.output.count("restarting from") == 1 and "step-00000004" in job.output


def test_two_nodes_with_a_rank_killed_or_frozen_every_minute_finish_on_the_curve(clips, tmp_path):
    need_ranks(2)
    rng, port, run = random.Random(0), free_port(), tmp_path / "run"
    settings = {"train": {"steps": 100}}
    limits = {"run": {"hang_seconds": 10, "restarts": 20, "deterministic": True}, "checkpoint": {"every": 5}}
    recipe = toy_recipe(clips, run, deepspeed="zero2", step_seconds=2, **settings, **limits)
    strikes = []
    with (
        node(0, 2, port, "train", recipe_file(recipe)) as first,
        node(1, 2, port, "train", recipe_file(recipe)) as second,
    ):
        while first.process.poll() is None:
            due = time.monotonic() + 60
            wait_until(
                lambda due=due: time.monotonic() > due or first.process.poll() is not None or time.sleep(1)
            )
            # On a busy machine, a start may take more than the minute.
            tries = len(strikes) + 1
            wait_until(lambda tries=tries: first.output.count("ZeRO-2 on") >= tries or time.sleep(1), 600)
            if len(rows_of(run)) < 95:
                rank = rng.randrange(2)
                strikes.append((rank, (signal.SIGKILL, signal.SIGSTOP)[len(strikes) % 2]))
                (first, second)[rank].rank(rank).send_signal(strikes[-1][1])
        print(strikes)
        assert (first.wait(), second.wait()) == (0, 0)
        assert first.output.count("restarting from") == len(strikes) >= 3

    train(1, [toy_recipe(clips, tmp_path / "whole", run={"deterministic": True}, **settings)])
    assert curve(run, "step") == curve(tmp_path / "whole", "step")
    assert_same_bits(run, tmp_path / "whole")
