"""This machine's place among a job's machines, from the command line or from Slurm."""

import math
import os
import re
from dataclasses import dataclass

from data_tools.errors import UserError

DEFAULT_PORT = 29500


@dataclass(frozen=True)
class Nodes:
    """How many machines a job has, which of them this is, and the address of the master."""

    count: int = 1
    rank: int = 0
    # Where the ranks meet. On one machine, any free port serves.
    address: str = "127.0.0.1"
    port: int | None = None

    @classmethod
    def from_options(cls, count: int | None, rank: int | None, master: str | None) -> "Nodes":
        """Check and read `--nodes`, `--node-rank` and `--master`, which is HOST or HOST:PORT."""
        if count == 1 and not rank:
            return cls()
        if count is None or rank is None or master is None:
            raise UserError("several nodes need --nodes, --node-rank and --master, which names node 0")
        if rank >= count:
            raise UserError(f"--node-rank is {rank}, but {count} nodes are numbered from 0 to {count - 1}")
        match = re.fullmatch(r"(?:\[(.+)\]|([^:\s]+))(?::(\d{1,5}))?", master.strip())
        if not match or not 0 < int(match[3] or DEFAULT_PORT) < 65536:
            raise UserError(f"--master is {master!r}; write HOST or HOST:PORT")
        return cls(count, rank, match[1] or match[2], int(match[3] or DEFAULT_PORT))

    @classmethod
    def from_slurm(cls) -> "Nodes":
        """Read srun's variables, for a job with one task per node in which each starts its node's ranks."""
        count = _slurm_count("NODES")
        if count == 1:
            return cls()
        return cls(count, int(os.environ["SLURM_NODEID"]), *_slurm_master())


ONE_NODE = Nodes()


def adopt_slurm_task() -> None:
    """Set RANK and the other launcher variables, if srun has started more tasks than nodes: one per rank."""
    tasks = _slurm_count("TASKS")
    nodes = _slurm_count("NODES")
    if "RANK" in os.environ or tasks <= nodes:
        return
    address, port = _slurm_master()
    os.environ.update(
        RANK=os.environ["SLURM_PROCID"],
        LOCAL_RANK=os.environ["SLURM_LOCALID"],
        WORLD_SIZE=str(tasks),
        LOCAL_SIZE=str(_tasks_on_this_node() or math.ceil(tasks / nodes)),
        MASTER_ADDR=address,
        MASTER_PORT=str(port),
    )


def _tasks_on_this_node() -> int | None:
    """Read this node's entry in a list such as `8(x2),4`, in which Slurm gives each node's tasks."""
    entries = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(tasks) for tasks, nodes in entries for _ in range(int(nodes or 1))]
    return counts[int(os.environ["SLURM_NODEID"])] if counts else None


def first_host(hosts: str) -> str:
    """Return the first host of a Slurm node list, such as `gpu07` of `gpu[07-09,12],spare`."""
    return re.sub(r"\[(\w+)[^]]*\]", r"\1", hosts).partition(",")[0]


def _slurm_count(unit: str) -> int:
    """Return the number of "NODES" or "TASKS" in srun's step: 1 in a batch script or an interactive shell."""
    return 1 if "SLURM_PTY_PORT" in os.environ else int(os.environ.get(f"SLURM_STEP_NUM_{unit}", 1))


def _slurm_master() -> tuple[str, int]:
    """Return the host and port at which the ranks of this Slurm step meet."""
    host = first_host(os.environ["SLURM_STEP_NODELIST"]) if _slurm_count("NODES") > 1 else "127.0.0.1"
    # Jobs and steps that share a node get different ports, below those that the kernel hands out.
    port = 15000 + (int(os.environ["SLURM_JOB_ID"]) * 17 + int(os.environ["SLURM_STEP_ID"])) % 14000
    return os.environ.get("MASTER_ADDR", host), int(os.environ.get("MASTER_PORT", port))
