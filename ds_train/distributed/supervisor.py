"""Start one machine's ranks, pass signals on to them, start them again if one is lost, and leave none behind.

DeepSpeed's launcher would kill them 30 seconds after a SIGTERM, saved or not, and dies of SIGUSR1.
"""

import os
import sys
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console

from ds_train.distributed import launch, signals
from ds_train.distributed.local_ranks import LocalRanks
from ds_train.distributed.node_link import FirstNode, OtherNode
from ds_train.distributed.nodes import ONE_NODE, Nodes
from ds_train.distributed.outcome import Evidence, Outcome, Restarts
from ds_train.util.ending import record_ending

if TYPE_CHECKING:
    from ds_train.config.run import Run

# Device files: NVIDIA's, AMD's, and that of Linux under Windows.
_GPU_DRIVERS = ("nvidiactl", "kfd", "dxg")
# Loading a large library lets no other thread run, so a rank that is starting gets at least this long.
_LEAST_HANG_SECONDS = 30.0
# launch/slurm.sh names a status here, by which it tells a lost node from a lost rank.
_NODE_LOST_STATUS = "DS_TRAIN_NODE_LOST_STATUS"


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


def supervise(
    count: int,
    arguments: Sequence[str],
    nodes: Nodes = ONE_NODE,
    run: "Run | None" = None,
    meeting_seconds: float = launch.MEETING_SECONDS,
) -> int:
    """Start this program again once per local rank, wait for the ranks, and return the job's exit status.

    Args:
        count: The number of ranks on this machine. Other nodes may have other numbers.
        arguments: The command line that each rank gets, without the program's name.
        run: The `run` keys of a training job. Only such a job is restarted.
        meeting_seconds: How long nodes wait for each other.
    """
    program = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    command = [sys.executable, "-u", *program, *arguments]
    if nodes.count > 1:
        print(f"node {nodes.rank} of {nodes.count}, meeting at {nodes.address}:{nodes.port}", file=sys.stderr)
    signals.catch()
    launch.allow_open_files()
    link = (OtherNode if nodes.rank else FirstNode)(nodes, count, meeting_seconds)
    restarts = Restarts(run.restarts if run else 0)
    hang_seconds = max(_LEAST_HANG_SECONDS, run.hang_seconds) if run else launch.HANG_SECONDS
    while True:
        environment = {
            **os.environ,
            "MASTER_ADDR": nodes.address,
            "MASTER_PORT": str(nodes.port or launch.free_port()),
            "WORLD_SIZE": str(link.world),
            "LOCAL_SIZE": str(count),
            launch.SUPERVISOR: str(os.getpid()),
            launch.STARTED: str(launch.job_started()),
        }
        with closing(LocalRanks(command, link.numbers, environment, hang_seconds)) as ranks:
            try:
                own = ranks.wait(link.grace_given)
            finally:
                Console(stderr=True).show_cursor()  # A killed rank's progress bar leaves it hidden.
        outcome, is_restarting, message = link.agree(own, restarts.decide)
        if outcome.evidence == Evidence.NODE_LOST:
            print(outcome.cause, file=sys.stderr)
        if run and message:
            print(message, file=sys.stderr)
            if nodes.rank == 0 or outcome.evidence == Evidence.NODE_LOST:
                _record(run.dir, outcome, message, is_restarting=is_restarting)
        if not is_restarting:
            is_node_lost = outcome.evidence == Evidence.NODE_LOST
            return int(os.environ.get(_NODE_LOST_STATUS, outcome.status)) if is_node_lost else outcome.status


def _record(folder: Path, outcome: Outcome, message: str, *, is_restarting: bool) -> None:
    """Leave word of a lost rank or node for `ds-train status`, unless a watchdog's fuller report is there."""
    if is_restarting or outcome.evidence != Evidence.REPORT:
        cause = outcome.cause or "error: a rank was lost"
        record_ending(folder, "restarting" if is_restarting else "failed", f"{cause}\n{message}")
