"""What a rank learns from its launcher, be that ds-train's supervisor, deepspeed, torchrun or srun."""

import os
import resource
import signal
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import groupby

import psutil

from data_tools.errors import UserError, run_command
from data_tools.util.parallel import available_cores
from ds_train.distributed import notes, signals

# The environment variable that holds the supervisor's process id.
SUPERVISOR = "DS_TRAIN_SUPERVISOR"
# The one that holds the time at which the supervisor started.
STARTED = "DS_TRAIN_STARTED"
# How long nodes and ranks wait for each other to come.
MEETING_SECONDS = 1800.0
# What takes the place of `run.hang_seconds` before a command has read a recipe.
HANG_SECONDS = 600.0
NETWORK_REMEDY = (
    "start every node with the same master address and port, and open that port; if machines have several "
    "networks, name one in NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME"
)
# The seconds that other ranks wait after an error, so that rank 0 reports it first.
_RANK_ZERO_HEAD_START = 15.0
_OPEN_FILES = 1 << 16
_RANGES_SHOWN = 8


def is_rank() -> bool:
    """Return whether a launcher started this process as one of a job's ranks."""
    return all(name in os.environ for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"))


def rank() -> int:
    """Return this process's global rank, or 0 if no launcher started it."""
    return int(os.environ["RANK"]) if is_rank() else 0


def local_world() -> int:
    """Return the number of ranks on this machine."""
    return int(os.environ.get("LOCAL_SIZE") or os.environ.get("LOCAL_WORLD_SIZE") or 1)


def cores_per_rank() -> float:
    """Return each rank's share of this machine's cores. srun may have bound this task to its share."""
    on_machine = max(available_cores(), int(os.environ.get("SLURM_CPUS_ON_NODE", 0)))
    return min(available_cores(), on_machine / local_world())


def job_started() -> float:
    """Return the time at which this job started, which a restart does not change."""
    return float(os.environ.get(STARTED) or psutil.Process().create_time())


def numbers_text(numbers: Sequence[int]) -> str:
    """Write ascending numbers of ranks or nodes in short, as in "1, 8-15"."""
    ranges = []
    for _, pairs in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        first, *rest = (number for _, number in pairs)
        ranges.append(f"{first}-{rest[-1]}" if rest else str(first))
    return ", ".join(ranges[:_RANGES_SHOWN]) + (", …" if len(ranges) > _RANGES_SHOWN else "")


def allow_open_files() -> None:
    """Raise the limit on open files. Shards, sockets and workers' tensors can exceed the usual 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))


def own_gpu(visible: int) -> int:
    """Return the index of this rank's GPU among the `visible` ones. CUDA_VISIBLE_DEVICES is never changed.

    Ranks take the GPUs in turn. So a rank that srun has bound to one GPU takes that, and where there are
    more ranks than GPUs, they share.
    """
    index = int(os.environ.get("LOCAL_RANK", 0)) % visible
    if is_rank():
        os.environ["LOCAL_RANK"] = str(index)  # DeepSpeed takes this for the number of its GPU.
    return index


def check_world(asked: int | None) -> None:
    """Refuse a `--ranks` that differs from the number that the launcher has already started."""
    if asked not in (None, int(os.environ["WORLD_SIZE"]), local_world()):
        raise UserError(f"--ranks is {asked}, but the launcher started {local_world()}; drop --ranks")


def free_port() -> int:
    """Return a TCP port on which nothing on this machine is listening."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def exit_with_launcher() -> None:
    """Arrange for this rank to end when its launcher does.

    A killed launcher leaves its ranks running, and they would fight a restart over the run folder.
    """
    if SUPERVISOR in os.environ:
        signals.die_with(int(os.environ.pop(SUPERVISOR)))
        return
    parent = psutil.Process().parent()
    if not parent or not ("TORCHELASTIC_RUN_ID" in os.environ or _is_deepspeed_launcher(parent)):
        return
    # `deepspeed` dies of a stop signal without passing it on, so its death is taken for one.
    watched = [parent, *filter(_is_deepspeed_command, parent.parents()[:1])]

    def watch() -> None:
        try:
            while all(
                process.is_running() and process.status() != psutil.STATUS_ZOMBIE for process in watched
            ):
                time.sleep(0.2)
        finally:
            os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, name="launcher-watch", daemon=True).start()


def _command_of(process: psutil.Process) -> list[str]:
    """Return a process's command line, or an empty list if it has ended or cannot be read."""
    try:
        return process.cmdline()
    except psutil.Error:
        return []


def _is_deepspeed_launcher(process: psutil.Process) -> bool:
    return "deepspeed.launcher.launch" in _command_of(process)


def _is_deepspeed_command(process: psutil.Process) -> bool:
    names = {word.rpartition("/")[2] for word in _command_of(process)[:3]}
    return bool(names & {"deepspeed", "ds", "deepspeed.launcher.runner"})


def run_reporting_once(command: Callable[[], object]) -> None:
    """Run a command, so that an error which strikes every rank is printed only by rank 0.

    The other ranks wait after an error, and the launcher ends them once rank 0 has exited.
    """

    def run_and_wait_on_error() -> None:
        try:
            command()
        except Exception:
            if rank():
                signal.signal(signal.SIGTERM, signal.SIG_DFL)  # There is nothing left to save.
                time.sleep(_RANK_ZERO_HEAD_START)
            raise

    if is_rank():
        exit_with_launcher()
        notes.start()
    run_command(run_and_wait_on_error)
