"""Ranks that are stuck somewhere, or stand at a breakpoint: stuck_ranks.py KIND FOLDER."""

import os
import sys
import time
from pathlib import Path

from torch import distributed

from data_tools.errors import run_command
from ds_train.distributed import launch, meeting, watchdog
from ds_train.distributed.ranks import Ranks


def absent():
    launch.MEETING_SECONDS = 1
    os.environ["WORLD_SIZE"] = "3"
    with Ranks.join():
        pass


def unconnected():
    meeting._LEAST_CONNECTING_SECONDS = 0
    if launch.rank():
        distributed.all_reduce = lambda _: time.sleep(600)
    with Ranks.join(hang_seconds=3):
        pass


def hung():
    with Ranks.join() as ranks, watchdog.watching(ranks, 1):
        time.sleep(600 * ranks.rank)
        ranks.gather(None)


def debugged():
    """The debugger's input is a pipe, on which the test types."""
    os.dup2(os.open(Path(sys.argv[2], "keys"), os.O_RDWR), 0)
    sys.stdin = open(0)  # noqa: SIM115
    with Ranks.join() as ranks, watchdog.watching(ranks, 4):
        for step in range(2):
            answer = 40 + step + 10 * ranks.rank
            breakpoint()
            ranks.gather(answer)


if __name__ == "__main__":
    with Path(sys.argv[2], f"output-{launch.rank()}").open("w") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
    run_command(globals()[sys.argv[1]])
