"""Start DeepSpeed's launcher, and behave well as one of its ranks."""

import base64
import json
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import NoReturn

import psutil

from data_tools.errors import UserError, run_command

_FIRST_RANK_HEAD_START = 15.0


def is_rank() -> bool:
    return all(name in os.environ for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"))


def rank() -> int:
    return int(os.environ["RANK"]) if is_rank() else 0


def check_world(asked: int | None) -> None:
    if asked is not None and asked != int(os.environ["WORLD_SIZE"]):
        raise UserError(
            f"--ranks is {asked}, but the launcher started {os.environ['WORLD_SIZE']}; drop --ranks"
        )


def choose_devices(ranks: int | None) -> list[str]:
    """One entry per rank: the GPUs that this job may use, or CPU ranks where there are none."""
    gpus = _visible_gpus()
    if not gpus:
        return [str(number) for number in range(ranks or 1)]
    if ranks and ranks > gpus:
        raise UserError(f"--ranks is {ranks}, but only {gpus} GPUs are visible")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(gpus)))
    return visible.split(",")[: ranks or gpus]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def become_launcher(devices: Sequence[str], arguments: Sequence[str]) -> NoReturn:
    """Replace this process with the per-node launcher that `deepspeed` itself starts.

    With no process in between, signals reach the launcher and its exit status is ours.
    """
    world = base64.urlsafe_b64encode(json.dumps({"localhost": devices}).encode()).decode()
    options = [f"--world_info={world}", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    command = [sys.executable, "-u", "-m", "deepspeed.launcher.launch", *options, "--log_level=error"]
    if not _visible_gpus():
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    os.execv(sys.executable, [*command, "--module", "ds_train", *arguments])


def _visible_gpus() -> int:
    import torch

    return torch.cuda.device_count()


def exit_with_launcher() -> None:
    """A killed launcher leaves its ranks running, and they would fight a restart over the run folder."""
    parent = psutil.Process().parent()
    if not parent or "deepspeed.launcher.launch" not in _command_of(parent):
        return
    # `deepspeed` does not pass signals on to the per-node launcher that it starts.
    watched = [parent, *filter(_is_deepspeed_command, parent.parents()[:1])]

    def watch() -> None:
        try:
            while all(
                process.is_running() and process.status() != psutil.STATUS_ZOMBIE for process in watched
            ):
                time.sleep(0.5)
        finally:
            os._exit(1)

    threading.Thread(target=watch, name="launcher-watch", daemon=True).start()


def _command_of(process: psutil.Process) -> list[str]:
    try:
        return process.cmdline()
    except psutil.Error:
        return []


def _is_deepspeed_command(process: psutil.Process) -> bool:
    names = {word.rpartition("/")[2] for word in _command_of(process)[:3]}
    return bool(names & {"deepspeed", "ds", "deepspeed.launcher.runner"})


def run_reporting_once(command: Callable[[], object]) -> None:
    """Most failures strike every rank. The others wait, and the launcher ends them once rank 0 has spoken."""

    def patient() -> None:
        try:
            command()
        except Exception:
            if rank():
                time.sleep(_FIRST_RANK_HEAD_START)
            raise

    if is_rank():
        exit_with_launcher()
    run_command(patient)
