"""Start one machine's ranks, pass signals on to them, and leave none behind.

DeepSpeed's launcher would kill them 30 seconds after a SIGTERM, saved or not, and dies of SIGUSR1.
"""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from ds_train.distributed import launch, signals
from ds_train.distributed.nodes import ONE_NODE, Nodes

# Device files: NVIDIA's, AMD's, and that of Linux under Windows.
_GPU_DRIVERS = ("nvidiactl", "kfd", "dxg")
# The time for the other ranks' watchdogs to report where a killed rank was.
_REPORT_SECONDS = 10.0
# The time for the other ranks to exit once one has finished.
_EXIT_SECONDS = 120.0
_OUT_OF_MEMORY_HINT = (
    ". If nobody sent it, host memory ran out: ask for more, lower data.workers, "
    "or set checkpoint.background=false"
)


def has_gpu_driver() -> bool:
    """Return whether this machine has a GPU driver, without importing torch."""
    return any(Path("/dev", driver).exists() for driver in _GPU_DRIVERS)


def count_gpus() -> int:
    """Return the number of GPUs that this process can see."""
    if not has_gpu_driver():  # Importing torch takes seconds.
        return 0
    import torch

    return torch.cuda.device_count()


def count_ranks(asked: int | None) -> int:
    """Return how many ranks to start here: as `asked`, or else one per GPU, or one where there is no GPU."""
    return asked or count_gpus() or 1


def supervise(count: int, arguments: Sequence[str], nodes: Nodes = ONE_NODE) -> int:
    """Start this program again once per local rank, wait for the ranks, and return the job's exit status.

    Args:
        count: The number of ranks on this machine.
        arguments: The command line that each rank gets, without the program's name.
    """
    program = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    first = count * nodes.rank
    if nodes.count > 1:
        print(f"node {nodes.rank} of {nodes.count}, meeting at {nodes.address}:{nodes.port}", file=sys.stderr)
    signals.catch()
    environment = {
        **os.environ,
        "MASTER_ADDR": nodes.address,
        "MASTER_PORT": str(nodes.port or launch.free_port()),
        "WORLD_SIZE": str(count * nodes.count),
        "LOCAL_SIZE": str(count),
        launch.SUPERVISOR: str(os.getpid()),
    }
    # The ranks inherit the mask, so no signal can reach one before it is ready.
    signal.pthread_sigmask(signal.SIG_BLOCK, signals.STOP_SIGNALS)
    try:
        ranks = [
            subprocess.Popen(
                [sys.executable, "-u", *program, *arguments],
                env={**environment, "RANK": str(first + local_rank), "LOCAL_RANK": str(local_rank)},
            )
            for local_rank in range(count)
        ]
        signal.pthread_sigmask(signal.SIG_UNBLOCK, signals.STOP_SIGNALS)
        return _wait(ranks, first)
    finally:
        signals.kill_children()
        Console(stderr=True).show_cursor()  # A killed rank's progress bar leaves it hidden.


def _wait(ranks: list[subprocess.Popen[bytes]], first: int) -> int:
    """Pass stop signals on until the ranks end, and return the exit status. `first` is ranks[0]'s global
    rank.
    """
    passed_on = 0
    while _is_working(ranks, first):
        if signals.received.count(signal.SIGINT) > 1:
            print("interrupted twice; steps since the last checkpoint are lost", file=sys.stderr)
            return 128 + signal.SIGINT
        for number in signals.received[passed_on:]:
            passed_on += 1
            if number == signal.SIGINT:
                print("saving before exit; press Ctrl-C again to leave at once", file=sys.stderr)
            for rank in ranks:
                rank.send_signal(number)
        time.sleep(0.05)

    killed = [local_rank for local_rank, rank in enumerate(ranks) if (rank.poll() or 0) < 0]
    if killed:
        number = -ranks[killed[0]].returncode
        hint = _OUT_OF_MEMORY_HINT if number == signal.SIGKILL else ""
        cause = f"{signal.strsignal(number)}{hint}"
        print(
            f"error: rank {first + killed[0]} on {socket.gethostname()} was ended by a signal: {cause}",
            file=sys.stderr,
        )
        _wait_for_all(ranks, _REPORT_SECONDS)
        return signals.RANK_LOST
    if {rank.poll() for rank in ranks} <= {None, 0, signals.STOPPED}:
        _wait_for_all(ranks, _EXIT_SECONDS)
    statuses = {rank.poll() for rank in ranks}
    failures = [status for status in statuses if status and status != signals.STOPPED]
    if failures:
        return max(*failures, signals.FAILED)
    return signals.STOPPED if signals.STOPPED in statuses else 0


def _is_working(ranks: list[subprocess.Popen[bytes]], first: int) -> bool:
    """Whether all ranks run, or rank 0 is still writing the results after others have finished well."""
    statuses = [rank.poll() for rank in ranks]
    if first == 0 and statuses[0] is None:
        return set(statuses) <= {None, 0, signals.STOPPED}
    return set(statuses) == {None}


def _wait_for_all(ranks: list[subprocess.Popen[bytes]], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while any(rank.poll() is None for rank in ranks) and time.monotonic() < deadline:
        time.sleep(0.05)
