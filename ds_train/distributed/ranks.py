"""This process's place among the ranks, and the few collectives that the core needs."""

import json
import os
import resource
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.utils.deterministic
from torch import Tensor, distributed

from data_tools.errors import UserError, first_line
from data_tools.util.parallel import available_cores
from ds_train.distributed import launch
from ds_train.distributed.heartbeat import Heartbeat
from ds_train.distributed.roll_call import RollCall
from ds_train.util.global_generators import seed_globals

Value = TypeVar("Value")

NETWORK_REMEDY = (
    "start every node with the same number of ranks and the same master address and port, and open that "
    "port; if machines have several networks, name one in NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME"
)
_OPEN_FILES = 1 << 16
_TIME_TO_MEET = timedelta(minutes=30)
# A collective cannot tell a slow evaluation from a hang. The watchdog can.
_COLLECTIVE_TIMEOUT = timedelta(days=7)


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    world: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009 (immutable)
    heartbeat: Heartbeat = field(default_factory=Heartbeat)
    # The key-value store at which the ranks met.
    board: Any = None
    roll_call: RollCall = field(default_factory=RollCall)

    @classmethod
    @contextmanager
    def join(cls, deterministic: bool = False) -> Iterator["Ranks"]:
        """CUDA over NCCL where there is a GPU, and the CPU over gloo otherwise."""
        if deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
            # Otherwise ZeRO's gradient bucket, of up to gigabytes, is filled with NaN for every micro-batch.
            torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        _allow_open_files()
        device = _claim_device()
        if not launch.is_rank():
            yield cls(device=device)
            return
        if not (on_gpu := device.type == "cuda"):
            # Otherwise gloo's thread stop_requests the one whose lock it needs, and collectives take longer.
            with suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        store, rank, world = _meet()
        distributed.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=distributed.PrefixStore("collectives", store),
            rank=rank,
            world_size=world,
            timeout=_COLLECTIVE_TIMEOUT,
            device_id=device if on_gpu else None,
        )
        heartbeat = Heartbeat()
        # A connection of its own, because waiting on one locks other threads out of it.
        roll_call = RollCall(rank, world, distributed.PrefixStore("roll-call", store.clone()), heartbeat.beat)
        yield cls(rank, world, device, heartbeat, distributed.PrefixStore("ds-train", store), roll_call)
        distributed.barrier()
        distributed.destroy_process_group()

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def tensor(self, value: Any) -> Tensor:
        """As float64 on the device, without waiting for the device."""
        return torch.as_tensor(value, dtype=torch.float64).to(self.device, non_blocking=True)

    def sum(self, tensor: Tensor) -> Tensor:
        if self.world > 1:
            distributed.all_reduce(tensor)
        return tensor

    def expect_all(self) -> None:
        """Before collectives that follow work which may fail: raise here if it did on any rank."""
        if self.roll_call.is_sharing:
            self.roll_call(None)

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, on every rank."""
        values = [value] * self.world
        if self.world > 1:
            self.expect_all()
            distributed.all_gather_object(values, value)
        return values

    def concatenate(self, rows: Tensor) -> Tensor:
        """Every rank's rows, on every rank. All have the same number."""
        parts = [rows] * self.world
        if self.world > 1:
            parts = [torch.empty_like(rows) for _ in parts]
            distributed.all_gather(parts, rows)
        return torch.cat(parts)

    def on_rank_zero(self, action: Callable[[], Value]) -> Value:
        """Run on rank 0 alone. Every rank gets the result, or the error."""
        outcome: list[Any] = [None, None]
        if self.is_rank_zero:
            try:
                outcome[0] = action()
            except (UserError, OSError) as error:
                outcome[1] = error
        if self.world > 1:
            self.expect_all()
            distributed.broadcast_object_list(outcome)
        if outcome[1]:
            raise outcome[1]
        return outcome[0]

    # Collectives belong to the main thread. These two serve any other, with JSON values.

    def send_to_rank_zero(self, topic: str, value: Value) -> list[Value]:
        """Rank 0 waits for every rank's value. The others get an empty list."""
        if not self.is_rank_zero:
            self.board.set(f"{topic}/{self.rank}", json.dumps(value))
            return []
        return [value, *(self._take(f"{topic}/{rank}") for rank in range(1, self.world))]

    def receive_from_rank_zero(self, topic: str, value: Value) -> Value:
        if not self.is_rank_zero:
            return self._take(f"{topic}/{self.rank}")
        for rank in range(1, self.world):
            self.board.set(f"{topic}/{rank}", json.dumps(value))
        return value

    def _take(self, key: str) -> Any:
        pause = 0.002
        while not self.board.check([key]):  # A blocking wait would lock the main thread out of the store.
            time.sleep(pause := min(1.3 * pause, 0.25))
        value = json.loads(self.board.get(key))
        self.board.delete_key(key)
        return value

    def seed_generators(self, seed: int) -> None:
        """Seed every global generator that a forward pass may draw from: torch's, NumPy's and Python's."""
        seed_globals(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)


def _meet() -> tuple[Any, int, int]:
    try:
        store, rank, world = next(distributed.rendezvous("env://", timeout=_TIME_TO_MEET))
    except (distributed.DistError, ValueError) as error:
        place = ":".join(os.environ.get(name, "?") for name in ("MASTER_ADDR", "MASTER_PORT"))
        cause = first_line(error)
        raise UserError(f"the ranks could not meet at {place}: {cause}\nRemedy: {NETWORK_REMEDY}") from None
    # torchrun's store outlives the ranks that it restarts.
    return distributed.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store), rank, world


def _allow_open_files() -> None:
    """Shards, sockets and each tensor on its way from a worker can exceed the usual soft limit of 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))


def _claim_device() -> torch.device:
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, available_cores() // launch.local_world()))
    if not torch.cuda.is_available():
        torch.set_flush_denormal(True)  # Saturated sigmoids make them, and they slow a CPU down.
        return torch.device("cpu")
    device = torch.device("cuda", launch.own_gpu(torch.cuda.device_count()))
    torch.cuda.set_device(device)
    return device
