"""What a job says when its ranks do not meet or hang, and what it lets a debugger do."""

import os
import time
from contextlib import ExitStack

import pytest
import torch

from ds_train.distributed import meeting
from ds_train.distributed.launch import free_port
from ds_train.tracking import readings
from ds_train.tracking.meter import Reading
from tests.support import ranks as test_ranks
from tests.support.helpers import at_most, wait_until
from tests.support.many_runs import on_each, open_trainer
from tests.support.toy_config import toy_recipe


@pytest.fixture
def start(tmp_path):
    """Starts ranks of stuck_ranks.py on the CPU, and returns their processes."""
    with ExitStack() as stack:

        def start_ranks(kind, count=2):
            shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "CUDA_VISIBLE_DEVICES": ""}
            processes = []
            for rank in range(count):
                variables = shared | {"WORLD_SIZE": count, "RANK": rank, "LOCAL_RANK": rank}
                arguments = ["tests.support.stuck_ranks", kind, str(tmp_path)]
                processes.append(
                    test_ranks.FORKS.Process(target=test_ranks._run, args=(variables, arguments, None))
                )
                processes[-1].start()
                stack.callback(processes[-1].kill)
            return processes

        yield start_ranks


def status_of(process):
    process.join(120)
    return process.exitcode


def output(folder, rank=0):
    path = folder / f"output-{rank}"
    return path.read_text() if path.exists() else ""


def test_ranks_that_never_come_are_named(start, tmp_path):
    assert status_of(start("absent", 1)[0]) == 1
    assert "1 of 3 ranks came in 1 s. Missing: rank 1-2" in output(tmp_path)


def test_a_first_collective_that_hangs_is_reported_with_the_settings_to_check(start, tmp_path):
    assert status_of(start("unconnected")[0]) == 70
    assert "all 2 ranks came, but gloo did not connect them in 3 s. Still" in output(tmp_path)
    assert "GLOO_SOCKET_IFNAME" in output(tmp_path)


def test_a_command_without_a_run_folder_names_its_hung_rank(start, tmp_path):
    assert [status_of(process) for process in start("hung")] == [70, 70]
    report = output(tmp_path) + output(tmp_path, 1)
    assert report.count("error: rank") == 1 and "error: rank 1 on" in report and "in hung\n" in report
    assert report.count("[c10d]") <= 2  # Each of rank 1's two threads may find that the store is gone.


def test_a_breakpoint_stops_one_rank_for_as_long_as_it_likes(start, tmp_path):
    os.mkfifo(tmp_path / "keys")
    processes = start("debugged")
    wait_until(lambda: "is at a breakpoint" in output(tmp_path))
    time.sleep(8)
    with (tmp_path / "keys").open("r+b", buffering=0) as keys:
        keys.write(b"p answer\nc\np answer\nc\n")
        assert [status_of(process) for process in processes] == [0, 0]
    assert "(Pdb) 40\n" in output(tmp_path) and "(Pdb) 41\n" in output(tmp_path)
    assert "Pdb" not in output(tmp_path, 1)


def timeout_of_deepspeeds_group(recipe, ranks):
    with open_trainer(recipe, ranks) as trainer:
        group = trainer.zero.model.data_parallel_group
        assert group is not torch.distributed.group.WORLD
        return group._get_backend(ranks.device).options._timeout


def table_of_a_large_job(_, ranks):
    rows, readings.ROWS = readings.ROWS, 1
    own = [Reading(0.5, 0.25, 7e9), Reading(0.25, 2.0, 5e9)][ranks.rank]
    table = ranks.sum(readings.reading_table(ranks, own)).tolist()
    readings.ROWS = rows
    return table


def call(item, ranks):
    return item[0](item[1], ranks)


def test_deepspeeds_group_has_no_limit_of_its_own_and_a_large_jobs_table_names_its_slowest(clips, tmp_path):
    items = [(timeout_of_deepspeeds_group, toy_recipe(clips, tmp_path / "run")), (table_of_a_large_job, None)]
    timeout, table = on_each(at_most(2), call, items)
    assert timeout == meeting.NO_TIMEOUT
    assert table == [[0.5, 0.25, 7e9, 0], [0.5, 1.75, 7e9, 1]][: at_most(2)]
