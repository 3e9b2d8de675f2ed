"""Run a module on several real ranks, as a launcher would.

Importing torch and DeepSpeed takes longer than most tests, so CPU ranks are forked from a process that has.
"""

import multiprocessing
import os
import runpy
import sys
from multiprocessing.connection import wait

from ds_train.distributed.launch import free_port
from tests.support.helpers import DEVICE

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["tests.support.warm"])


def on_ranks(world, module, *arguments, site=None):
    """Packages in the folder `site` take the place of the installed ones."""
    # A forked process cannot use CUDA. Ranks share GPUs if there are too few.
    context = multiprocessing.get_context("spawn") if site or DEVICE.type == "cuda" else FORKS
    shared = {
        **os.environ,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": free_port(),
        "DS_ACCELERATOR": DEVICE.type,
    }
    shared |= {"WORLD_SIZE": world, "LOCAL_SIZE": world}
    ranks = [
        context.Process(
            target=_run, args=(shared | {"RANK": at, "LOCAL_RANK": at}, [module, *map(str, arguments)], site)
        )
        for at in range(world)
    ]
    try:
        for rank in ranks:
            rank.start()
        while not any(rank.exitcode for rank in ranks) and (
            running := [one for one in ranks if one.is_alive()]
        ):
            assert wait([rank.sentinel for rank in running], timeout=3000), "the ranks hang"
        assert [rank.exitcode for rank in ranks] == [0] * world
    finally:
        for rank in ranks:
            if rank.is_alive():
                rank.kill()


def _run(environment, arguments, site):
    sys.path[:0] = [str(site)] if site else []
    os.environ.update({name: str(value) for name, value in environment.items()})
    sys.argv = arguments
    runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
