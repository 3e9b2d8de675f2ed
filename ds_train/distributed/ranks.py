"""This process's place among the ranks, and the few collectives that the core needs."""

import json
import logging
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

log = logging.getLogger(__name__)

Value = TypeVar("Value")

NETWORK_REMEDY = (
    "start every node with the same number of ranks and the same master address and port, and open that "
    "port; if machines have several networks, name one in NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME"
)
_OPEN_FILES = 1 << 16
_RENDEZVOUS_TIMEOUT = timedelta(minutes=30)
# A collective cannot tell a slow evaluation from a hang. The watchdog can.
_COLLECTIVE_TIMEOUT = timedelta(days=7)


@dataclass(frozen=True)
class Ranks:
    """This process's rank and device, and its ways to talk to the others. `Ranks()` is a lone CPU process."""

    rank: int = 0
    world: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009 (immutable)
    heartbeat: Heartbeat = field(default_factory=Heartbeat)
    # The key-value store at which the ranks met.
    store: Any = None
    roll_call: RollCall = field(default_factory=RollCall)

    @classmethod
    @contextmanager
    def join(cls, deterministic: bool = False) -> Iterator["Ranks"]:
        """Join the job's process group for this block: CUDA over NCCL if there is a GPU, or the CPU over
        gloo.

        Args:
            deterministic: Whether to allow only torch's deterministic kernels.
        """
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
        on_gpu = device.type == "cuda"
        if not on_gpu:
            # Otherwise gloo's thread preempts the one whose lock it needs, and collectives take longer.
            with suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        store, rank, world = _rendezvous()
        gpu = str(torch.cuda.get_device_properties(device).uuid) if on_gpu else None
        backend = choose_backend(distributed.PrefixStore("backend", store), world, gpu)
        distributed.init_process_group(
            backend,
            store=distributed.PrefixStore("collectives", store),
            rank=rank,
            world_size=world,
            timeout=_COLLECTIVE_TIMEOUT,
            device_id=device if backend == "nccl" else None,
        )
        heartbeat = Heartbeat()
        # A connection of its own, because waiting on one locks other threads out of it.
        roll_call = RollCall(rank, world, distributed.PrefixStore("roll-call", store.clone()), heartbeat.beat)
        yield cls(rank, world, device, heartbeat, distributed.PrefixStore("ds-train", store), roll_call)
        distributed.barrier()
        distributed.destroy_process_group()

    @property
    def is_rank_zero(self) -> bool:
        """Whether this is the rank that writes the run's files and logs."""
        return self.rank == 0

    def tensor(self, value: Any) -> Tensor:
        """Return the value as a float64 tensor on the device, without waiting for the device."""
        return torch.as_tensor(value, dtype=torch.float64).to(self.device, non_blocking=True)

    def sum(self, tensor: Tensor) -> Tensor:
        """Sum a tensor over all ranks, in place, and return it."""
        if self.world > 1:
            distributed.all_reduce(tensor)
        return tensor

    def expect_all(self) -> None:
        """Raise here if any rank has failed. Call this before collectives that follow work which may fail."""
        if self.roll_call.is_sharing:
            self.roll_call(None)

    def gather(self, value: Value) -> list[Value]:
        """Return every rank's picklable value, in rank order, on every rank."""
        values = [value] * self.world
        if self.world > 1:
            self.expect_all()
            distributed.all_gather_object(values, value)
        return values

    def concatenate(self, rows: Tensor) -> Tensor:
        """Join every rank's [n, ...] tensor into one [world * n, ...], on every rank. All have the same n."""
        if self.world == 1:
            return rows.clone()
        parts = [torch.empty_like(rows) for _ in range(self.world)]
        distributed.all_gather(parts, rows)
        return torch.cat(parts)

    def on_rank_zero(self, action: Callable[[], Value]) -> Value:
        """Run `action` on rank 0 alone. Every rank gets its result, or raises its UserError or OSError."""
        outcome: list[Any] = [None, None]  # The result, and the error.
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
        """Return every rank's value on rank 0, which waits for them. The others get an empty list."""
        if not self.is_rank_zero:
            self.store.set(f"{topic}/{self.rank}", json.dumps(value))
            return []
        return [value, *(self._take(f"{topic}/{rank}") for rank in range(1, self.world))]

    def receive_from_rank_zero(self, topic: str, value: Value) -> Value:
        """Return rank 0's value on every rank. The others wait for it."""
        if not self.is_rank_zero:
            return self._take(f"{topic}/{self.rank}")
        for rank in range(1, self.world):
            self.store.set(f"{topic}/{rank}", json.dumps(value))
        return value

    def _take(self, key: str) -> Any:
        """Wait for a key in the store, remove it, and return its value."""
        pause = 0.002
        while not self.store.check([key]):  # A blocking wait would lock the main thread out of the store.
            pause = min(1.3 * pause, 0.25)
            time.sleep(pause)
        value = json.loads(self.store.get(key))
        self.store.delete_key(key)
        return value

    def seed_generators(self, seed: int) -> None:
        """Seed every global generator that a forward pass may draw from: torch's, NumPy's and Python's."""
        seed_globals(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)


def _rendezvous() -> tuple[Any, int, int]:
    """Meet the other ranks at the master's address. Return the key-value store, rank and world size."""
    try:
        store, rank, world = next(distributed.rendezvous("env://", timeout=_RENDEZVOUS_TIMEOUT))
    except (distributed.DistError, ValueError) as error:
        address = ":".join(os.environ.get(name, "?") for name in ("MASTER_ADDR", "MASTER_PORT"))
        cause = first_line(error)
        raise UserError(f"the ranks could not meet at {address}: {cause}\nRemedy: {NETWORK_REMEDY}") from None
    # torchrun's store outlives the ranks that it restarts.
    return distributed.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store), rank, world


def choose_backend(store: Any, world: int, gpu: str | None) -> str:
    """Agree with the other ranks on "nccl" if each has a GPU to itself, and on "gloo" if not.

    Args:
        gpu: The unique id of this rank's GPU, or None on a CPU.
    """
    if gpu is None:
        return "gloo"
    if store.add(gpu, 1) > 1:
        store.set("shared", "")
    if store.add("arrived", 1) == world:
        store.set("complete", "")
    store.wait(["complete"])
    if not store.check(["shared"]):
        return "nccl"
    log.warning("there are more ranks than GPUs, so ranks share them, and talk over gloo, which is slow")
    return "gloo"


def _allow_open_files() -> None:
    """Raise the limit on open files. Shards, sockets and workers' tensors can exceed the usual 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))


def _claim_device() -> torch.device:
    """Choose this rank's device, and give it its share of the machine's cores."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, available_cores() // launch.local_world()))
    if not torch.cuda.is_available():
        torch.set_flush_denormal(True)  # Saturated sigmoids make them, and they slow a CPU down.
        return torch.device("cpu")
    device = torch.device("cuda", launch.own_gpu(torch.cuda.device_count()))
    torch.cuda.set_device(device)
    return device
