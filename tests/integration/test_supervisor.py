"""Supervisors on one node or several, with real processes for ranks."""

import signal
import socket
import sys
from contextlib import ExitStack

import pytest

from ds_train.distributed.launch import free_port, numbers_text
from ds_train.distributed.outcome import Outcome, Restarts
from ds_train.util.ending import read_ending
from tests.support.helpers import wait_until
from tests.support.jobs import Started

full = pytest.mark.full


@pytest.fixture
def node(tmp_path):
    port = free_port()
    with ExitStack() as stack:

        def start(*tries, restarts=3, nodes=1, number=0, ranks=1, **variables):
            arguments = [tmp_path, restarts, nodes, number, port, ranks, *tries]
            command = [sys.executable, "-m", "tests.support.scripted_job", *arguments]
            return stack.enter_context(Started(*command, **variables))

        start.port = port
        yield start


def starts(folder, rank=0):
    """The world size, the local rank and the job's starting time, at each of a rank's starts."""
    return [line.split() for line in (folder / f"rank-{rank}").read_text().splitlines()]


def test_rank_zero_may_finish_writing_long_after_the_others(node, tmp_path):
    assert node("finish", ranks=2).wait() == 0 and (tmp_path / "finished-0").exists()


def test_uneven_nodes_restart_together_and_keep_the_jobs_clock(node, tmp_path):
    tries = ["die 4 2", "hang 4 0", "finish"]
    second = node(*tries, nodes=2, number=1, ranks=2)
    first = node(*tries, nodes=2)
    assert (first.wait(), second.wait()) == (0, 0) and (tmp_path / "finished-0").exists()
    assert [starts(tmp_path, rank)[0][:2] for rank in range(3)] == [["3", "0"], ["3", "0"], ["3", "1"]]
    assert starts(tmp_path) == starts(tmp_path)[:1] * 3
    assert "rank 2 on" in second.output and "after step 4; restarting" in first.output
    assert "(restart 2 of 3)" in second.output


@pytest.mark.parametrize(
    ("tries", "restarts", "status", "words"),
    [
        (["die 4 0", "die 5 0", "die 4 0"], 3, 70, "twice after step 4"),
        (["die 4 0", "crash 4 0"], 1, 70, "All 1 of run.restarts are used"),
        (["error 4 0"], 3, 1, ""),
        pytest.param(["die 4 0"], 0, 70, "Run the same command to resume", marks=full),
        pytest.param(["block 4 0", "block 4 0"], 3, 70, "is frozen", marks=full),
    ],
)
def test_what_ends_a_job(node, tmp_path, tries, restarts, status, words):
    job = node(*tries, "finish", restarts=restarts)
    assert job.wait() == status and words in job.output
    assert len(starts(tmp_path)) == len(tries)
    if status == 70:
        ending = read_ending(tmp_path)
        assert ending["state"] == "failed" and ending["cause"].startswith("error: rank 0 on")


def test_a_rank_that_is_suspended_in_an_evaluation_and_alone_on_its_node_is_replaced(node):
    jobs = [node("freeze 4 1", "finish", nodes=2, number=number, HANG_SECONDS="3") for number in (0, 1)]
    assert [job.wait() for job in jobs] == [0, 0] and "rank 1 on" in jobs[1].output


def test_a_job_that_was_asked_to_stop_is_not_restarted(node, tmp_path):
    job = node("wait 4 0", "finish")
    job.reach("waiting")
    job.process.terminate()
    assert job.wait() == 70 and len(starts(tmp_path)) == 1


@pytest.mark.parametrize("lost", [1, pytest.param(0, marks=full)])
def test_a_lost_node_ends_the_others_with_the_status_that_slurm_asks_for(node, tmp_path, lost):
    jobs = [node("wait 4 0", nodes=2, number=number, DS_TRAIN_NODE_LOST_STATUS="69") for number in (0, 1)]
    jobs[0].reach("waiting")
    jobs[lost].process.kill()
    assert jobs[1 - lost].wait() == 69 and f"error: node {lost}" in jobs[1 - lost].output
    assert read_ending(tmp_path)["cause"].startswith(f"error: node {lost}")


@full
def test_node_zero_turns_away_strangers_and_stops_while_it_waits(node):
    first = node("finish", nodes=3)

    def has_sent_junk():
        with socket.socket() as stranger:
            return not stranger.connect_ex(("127.0.0.1", node.port)) and stranger.send(b"GET /\n\n")

    wait_until(has_sent_junk)
    wrong = node("finish", nodes=2, number=1)
    assert wrong.wait() == 1 and "--nodes is 2 here, but 3 on node 0" in wrong.output
    twins = [node("finish", nodes=3, number=1) for _ in range(2)]
    wait_until(lambda: any("--node-rank is 1 both here and on" in twin.output for twin in twins))
    first.process.send_signal(signal.SIGTERM)
    assert first.wait() == 75


def test_numbers_are_written_as_ranges():
    assert numbers_text([1, 3, 4, 5, 9]) == "1, 3-5, 9"
    assert numbers_text(range(0, 100, 2)).endswith("14, …")


def test_only_start_ups_in_a_row_count_as_the_same_failure():
    restarts = Restarts(9)
    failures = [Outcome(70, cause="rank 0 died", step=step) for step in (None, 5, None, None)]
    assert [restarts.decide(failure)[0] for failure in failures] == [True, True, True, False]
