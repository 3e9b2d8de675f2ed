import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing

import pytest

from data_tools.errors import UserError
from ds_train.distributed import signals
from ds_train.run.lock import RunLock
from ds_train.util import presence
from tests.support.helpers import wait_until

HOLD = "import sys, pathlib; from ds_train.run.lock import RunLock; "
HOLD += "RunLock(pathlib.Path(sys.argv[1])); print(); input()"
FOR_EVER = 10**6


@pytest.fixture
def holder(tmp_path):
    """Another process that has the lock."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-u", "-c", HOLD, tmp_path], text=True, **pipes) as process:
        process.stdout.readline()
        yield process
        process.kill()


@pytest.fixture
def elsewhere(monkeypatch):
    """As if this process ran on another machine, from which the holder's pid says nothing."""
    monkeypatch.setattr(presence, "_machine", lambda: "another machine")


def test_a_live_job_keeps_its_lock_even_while_suspended(holder, tmp_path):
    holder.send_signal(signal.SIGSTOP)
    with pytest.raises(UserError, match=f"in use by process {holder.pid} on "):
        RunLock(tmp_path, lease=0)


def test_a_killed_job_on_this_machine_gives_way_at_once(holder, tmp_path):
    holder.kill()
    holder.wait()
    with closing(RunLock(tmp_path, lease=FOR_EVER)):
        assert [path.name for path in (tmp_path / ".lock").iterdir()] == ["2"]


def test_a_job_on_another_machine_keeps_its_lock_until_it_falls_silent(holder, elsewhere, tmp_path):
    with pytest.raises(UserError, match="in use by"):
        RunLock(tmp_path)
    holder.kill()
    RunLock(tmp_path, lease=0.5).close()


def test_a_job_that_was_taken_for_dead_exits_when_it_wakes(holder, elsewhere, tmp_path):
    holder.send_signal(signal.SIGSTOP)
    with closing(RunLock(tmp_path, lease=0.5)):
        holder.send_signal(signal.SIGCONT)
        assert holder.wait(60) == 1
    assert "another job took it over" in holder.stderr.read()


def test_a_restart_waits_for_a_job_that_is_saving_on_its_way_out(tmp_path, monkeypatch):
    monkeypatch.setattr(signals, "received", [signal.SIGTERM])
    leaving = RunLock(tmp_path)
    wait_until(lambda: "stopping" in (tmp_path / ".lock" / "1").read_text())
    with ThreadPoolExecutor() as pool:
        restart = pool.submit(RunLock, tmp_path, FOR_EVER)
        assert wait([restart], timeout=1).not_done
        leaving.close()
        restart.result(60).close()


def test_a_lock_cut_short_by_a_crash_does_not_block(tmp_path):
    (tmp_path / ".lock").mkdir()
    (tmp_path / ".lock" / "7").touch()
    with closing(RunLock(tmp_path, lease=0.2)) as taken:
        assert taken.number == 8


def test_one_of_many_simultaneous_jobs_wins(tmp_path):
    start = threading.Barrier(8)

    def take():
        start.wait()
        return RunLock(tmp_path)

    with ThreadPoolExecutor(8) as pool:
        attempts = [pool.submit(take) for _ in range(8)]
    winners = [attempt.result() for attempt in attempts if not isinstance(attempt.exception(), UserError)]
    for winner in winners:
        winner.close()
    assert len(winners) == 1
