"""This machine's place among a job's machines, from the command line or from Slurm."""

import os
import re
from dataclasses import dataclass

from data_tools.errors import UserError

DEFAULT_PORT = 29500


@dataclass(frozen=True)
class Nodes:
    count: int = 1
    rank: int = 0
    # Where the ranks meet. On one machine, any free port serves.
    address: str = "127.0.0.1"
    port: int | None = None

    @classmethod
    def from_options(cls, count: int | None, rank: int | None, master: str | None) -> "Nodes":
        if count == 1 and not rank:
            return cls()
        if count is None or rank is None or master is None:
            raise UserError("several nodes need --nodes, --node-rank and --master, which names node 0")
        if rank >= count:
            raise UserError(f"--node-rank is {rank}, but {count} nodes are numbered from 0 to {count - 1}")
        found = re.fullmatch(r"(?:\[(.+)\]|([^:\s]+))(?::(\d{1,5}))?", master.strip())
        if not found or not 0 < int(found[3] or DEFAULT_PORT) < 65536:
            raise UserError(f"--master is {master!r}; write HOST or HOST:PORT")
        return cls(count, rank, found[1] or found[2], int(found[3] or DEFAULT_PORT))

    @classmethod
    def from_slurm(cls) -> "Nodes":
        """With one task per node, each starts its own node's ranks."""
        if (count := _step_size("NODES")) == 1:
            return cls()
        return cls(count, int(os.environ["SLURM_NODEID"]), *_meeting_place())


ONE_NODE = Nodes()


def adopt_slurm_task() -> None:
    """With more tasks than nodes, each of srun's tasks is a rank."""
    if "RANK" in os.environ or (tasks := _step_size("TASKS")) <= (nodes := _step_size("NODES")):
        return
    address, port = _meeting_place()
    os.environ.update(
        RANK=os.environ["SLURM_PROCID"],
        LOCAL_RANK=os.environ["SLURM_LOCALID"],
        WORLD_SIZE=str(tasks),
        LOCAL_SIZE=str(-(-tasks // nodes)),
        MASTER_ADDR=address,
        MASTER_PORT=str(port),
    )


def first_host(hosts: str) -> str:
    """Of a list such as `gpu[07-09,12],spare`."""
    return re.sub(r"\[(\w+)[^]]*\]", r"\1", hosts).partition(",")[0]


def _step_size(unit: str) -> int:
    """A batch script is no step, and an interactive shell speaks only for itself."""
    return 1 if "SLURM_PTY_PORT" in os.environ else int(os.environ.get(f"SLURM_STEP_NUM_{unit}", 1))


def _meeting_place() -> tuple[str, int]:
    host = first_host(os.environ["SLURM_STEP_NODELIST"]) if _step_size("NODES") > 1 else "127.0.0.1"
    # Jobs and steps that share a node get different ports, below those that the kernel hands out.
    port = 15000 + (int(os.environ["SLURM_JOB_ID"]) * 17 + int(os.environ["SLURM_STEP_ID"])) % 14000
    return os.environ.get("MASTER_ADDR", host), int(os.environ.get("MASTER_PORT", port))
