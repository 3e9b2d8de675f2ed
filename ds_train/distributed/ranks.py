"""This process's place among the ranks, and the few collectives that the core needs."""

import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.utils.deterministic
from torch import Tensor, distributed

from data_tools.errors import UserError, first_line
from data_tools.util.parallel import available_cores
from ds_train.distributed import debugger, launch, meeting, supervisor
from ds_train.distributed.heartbeat import Heartbeat
from ds_train.distributed.mailbox import Mailbox
from ds_train.distributed.roll_call import RollCall
from ds_train.util.global_generators import seed_globals

Value = TypeVar("Value")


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
    mailbox: Mailbox = field(default_factory=lambda: Mailbox(None))
    # Whether sums must have the same bits on any layout, as `run.deterministic` asks.
    is_exact: bool = False

    @classmethod
    @contextmanager
    def join(
        cls, deterministic: bool = False, hang_seconds: float = launch.HANG_SECONDS
    ) -> Iterator["Ranks"]:
        """Join the job's process group for this block: on a GPU if there is one, or else on the CPU.

        Args:
            deterministic: Whether results must have the same bits on any layout.
            hang_seconds: How long the first collective may take.
        """
        launch.allow_open_files()
        if deterministic:
            _use_repeatable_kernels()
        elif "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, available_cores() // launch.local_world()))
        device = _claim_device()
        if not launch.is_rank():
            yield cls(device=device, is_exact=deterministic)
            return
        if device.type == "cpu":
            # Otherwise gloo's thread preempts the one whose lock it needs, and collectives take longer.
            with suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        rank = launch.rank()
        world = int(os.environ["WORLD_SIZE"])
        store = meeting.open_store()
        meeting.connect(store, rank, world, device, hang_seconds)
        heartbeat = Heartbeat()
        # A connection of its own, because waiting on one locks other threads out of it.
        roll_call_store = distributed.PrefixStore("roll-call", store.clone())
        roll_call_store.set_timeout(meeting.NO_TIMEOUT)
        roll_call = RollCall(rank, world, roll_call_store, heartbeat.beat)
        store = distributed.PrefixStore("ds-train", store)
        with debugger.on_one_rank(store, rank):
            yield cls(rank, world, device, heartbeat, store, roll_call, Mailbox(store), deterministic)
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

    def sum_micro_batches(self, rows: Tensor) -> Tensor:
        """Sum [this rank's micro-batches, ...] over the micro-batches of all ranks. A filler's row is zero.

        An exact sum adds neighbours by their global numbers, in a tree. So it does not matter which rank had
        which, or how many fillers follow.
        """
        if not self.is_exact:
            return self.sum(rows.sum(0))
        by_rank = self.concatenate(rows[None].contiguous())
        level = by_rank.transpose(0, 1).flatten(0, 1)  # Micro-batches are dealt out round-robin.
        while len(level) > 1:
            if len(level) % 2:
                level = torch.cat([level, torch.zeros_like(level[:1])])
            level = level[0::2] + level[1::2]
        return level[0] + 0  # Adding a filler turns -0.0 into 0.0, and so does this.

    def expect_all(self) -> None:
        """Raise here if any rank has failed. Call this before collectives that follow work which may fail."""
        if self.roll_call.is_sharing:
            self.roll_call(None)

    def gather(self, value: Value) -> list[Value]:
        """Return every rank's picklable value, in rank order, on every rank. Equal values are not sent."""
        if self.world == 1:
            return [value]
        own = pickle.dumps(value)
        return [value if answer == own else pickle.loads(answer) for answer in self.roll_call(own)]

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

    # Collectives belong to the main thread. These three serve any, with JSON values.

    def send_to_rank_zero(self, topic: str, value: Value) -> list[Value]:
        """Return every rank's value on rank 0, which waits for them. The others get an empty list."""
        if not self.is_rank_zero:
            self.mailbox.post(f"{topic}/{self.rank}", value)
            return []
        return [value, *(self.mailbox.take(f"{topic}/{rank}") for rank in range(1, self.world))]

    def receive_from_rank_zero(self, topic: str, value: Value) -> Value:
        """Return rank 0's value on every rank. It is sent to each, so keep it small."""
        return self.hand_out(topic, [value] * self.world)

    def hand_out(self, topic: str, shares: Sequence[Value]) -> Value:
        """Return this rank's entry of rank 0's `shares`, which has one for each rank."""
        if not self.is_rank_zero:
            return self.mailbox.take(f"{topic}/{self.rank}")
        for rank in range(1, self.world):
            self.mailbox.post(f"{topic}/{rank}", shares[rank])
        return shares[0]

    def seed_generators(self, seed: int) -> None:
        """Seed every global generator that a forward pass may draw from: torch's, NumPy's and Python's."""
        seed_globals(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)


def _use_repeatable_kernels() -> None:
    """Make each operation give the same bits whenever it gets the same values."""
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    # Otherwise a CPU's matrix products depend on where in memory their operands lie.
    os.environ.setdefault("MKL_CBWR", "AUTO")
    torch.use_deterministic_algorithms(True)
    # Otherwise every empty tensor, of up to gigabytes, is first filled with NaN.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    # Attention's inference kernel is skipped while a call is being watched, as a rank's first one is.
    torch.backends.mha.set_fastpath_enabled(False)
    torch.set_num_threads(1)  # Threads split a sum among them, and their number would follow the layout.


def _claim_device() -> torch.device:
    """Choose this rank's device."""
    if not torch.cuda.is_available():
        _refuse_unusable_gpus()
        torch.set_flush_denormal(True)  # Saturated sigmoids make them, and they slow a CPU down.
        return torch.device("cpu")
    device = torch.device("cuda", launch.own_gpu(torch.cuda.device_count()))
    torch.cuda.set_device(device)
    return device


def _refuse_unusable_gpus() -> None:
    """Raise UserError, with torch's reason, if there is a GPU driver and the CPU was not asked for."""
    if not supervisor.has_gpu_driver() or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return
    try:
        torch.cuda.init()
        reason = "it sees no GPU"
    except (AssertionError, RuntimeError) as error:
        reason = first_line(error)
    raise UserError(
        f"{os.uname().nodename} has a GPU driver, but torch cannot use it: {reason}\n"
        "Remedy: ask the scheduler for GPUs, and install a torch that suits the driver (see nvidia-smi). "
        "To use the CPU, put CUDA_VISIBLE_DEVICES= before the command"
    )
