"""A real supervisor whose ranks, which import no torch, do what a script says at each try.

scripted_job.py FOLDER RESTARTS NODES NODE PORT RANKS TRY..., where a try is "KIND STEP RANK", or "finish".
"""

import ctypes
import os
import signal
import socket
import sys
import time
from pathlib import Path
from types import SimpleNamespace

from data_tools.errors import run_command
from ds_train.distributed import launch, local_ranks, notes, signals

KINDS = {
    "die": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "crash": lambda: os.kill(os.getpid(), signal.SIGSEGV),
    "freeze": lambda: (notes.tell(limit=3600), os.kill(os.getpid(), signal.SIGSTOP)),
    "block": lambda: (notes.tell(limit=0.1), ctypes.PyDLL(None).sleep(600)),
    "hang": lambda: (notes.tell_report(70, f"error: rank {launch.rank()} hung\nat"), sys.exit(70)),
    "error": lambda: sys.exit(1),
    "wait": lambda: print("waiting"),
}


def as_rank(folder, tries):
    rank, world = launch.rank(), int(os.environ["WORLD_SIZE"])
    log = folder / f"rank-{rank}"
    attempt = len(log.read_text().splitlines()) if log.exists() else 0
    with log.open("a") as file:
        print(world, os.environ["LOCAL_RANK"], launch.job_started(), file=file)
    kind, step, victim = [*tries[attempt].split(), 0, -1][:3]
    notes.start()
    notes.tell(step=int(step))
    if rank == 0:  # The supervisors must have left their port to it.
        socket.create_server(("127.0.0.1", int(os.environ["MASTER_PORT"]))).close()
    (folder / f"ready-{attempt}-{rank}").touch()
    while len(list(folder.glob(f"ready-{attempt}-*"))) < world:
        time.sleep(0.01)
    if kind == "finish":
        time.sleep(0.5 * (rank == 0))  # Rank 0 writes the results after the others have gone.
        (folder / f"finished-{rank}").touch()
        return
    if rank == int(victim):
        KINDS[kind]()
    signal.sigwait(signals.STOP_SIGNALS)
    if kind == "wait" and rank == int(victim):
        KINDS["die"]()
    time.sleep(600)


def as_supervisor(folder, restarts, nodes, node, port, ranks):
    local_ranks.REPORT_SECONDS = local_ranks._EXIT_SECONDS = 0.2
    local_ranks._FROZEN_GRACE_SECONDS = 2.0
    from ds_train.distributed import supervisor
    from ds_train.distributed.nodes import Nodes

    supervisor._LEAST_HANG_SECONDS = 0
    run = SimpleNamespace(
        dir=folder, restarts=restarts, hang_seconds=float(os.environ.get("HANG_SECONDS", 600))
    )
    sys.exit(supervisor.supervise(ranks, sys.argv[1:], Nodes(nodes, node, "127.0.0.1", port), run))


if __name__ == "__main__":
    if launch.is_rank():
        launch.exit_with_launcher()
        as_rank(Path(sys.argv[1]), sys.argv[7:])
    else:
        run_command(lambda: as_supervisor(Path(sys.argv[1]), *map(int, sys.argv[2:7])))
