"""This process's place among the ranks, and the few collectives that the core needs."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from data_tools.errors import UserError
from data_tools.parallel import available_cores
from ds_train.runtime import launch

Value = TypeVar("Value")

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Long enough for rank 0 to download a model, or for a slow disk to take a checkpoint.
_TIMEOUT = timedelta(minutes=30)


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    world: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009 (immutable)

    @classmethod
    @contextmanager
    def join(cls, deterministic: bool = False) -> Iterator["Ranks"]:
        """CUDA over NCCL where there is a GPU, and the CPU over gloo otherwise."""
        if deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
        device = _claim_device()
        if not launch.is_rank():
            yield cls(device=device)
            return
        on_gpu = device.type == "cuda"
        distributed.init_process_group(
            "nccl" if on_gpu else "gloo", timeout=_TIMEOUT, device_id=device if on_gpu else None
        )
        yield cls(distributed.get_rank(), distributed.get_world_size(), device)
        distributed.barrier()
        distributed.destroy_process_group()

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def tensor(self, value: Any) -> Tensor:
        """As float64 on the device, without waiting for the device."""
        return torch.as_tensor(value, dtype=torch.float64).to(self.device, non_blocking=True)

    def sum(self, tensor: Tensor) -> Tensor:
        if self.world > 1:
            distributed.all_reduce(tensor)
        return tensor

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, on every rank."""
        values = [value] * self.world
        if self.world > 1:
            distributed.all_gather_object(values, value)
        return values

    def on_first(self, action: Callable[[], Value]) -> Value:
        """Run on rank 0 alone. Every rank gets the result, or the error."""
        outcome: list[Any] = [None, None]
        if self.is_first:
            try:
                outcome[0] = action()
            except (UserError, OSError) as error:
                outcome[1] = error
        if self.world > 1:
            distributed.broadcast_object_list(outcome)
        if outcome[1]:
            raise outcome[1]
        return outcome[0]

    def seed_torch(self, seed: int) -> None:
        # torch.manual_seed visits every backend, which costs too much for each micro-batch.
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)


def _claim_device() -> torch.device:
    if "OMP_NUM_THREADS" not in os.environ:
        neighbours = int(os.environ.get("LOCAL_SIZE") or os.environ.get("LOCAL_WORLD_SIZE") or 1)
        torch.set_num_threads(max(1, available_cores() // neighbours))
    if not torch.cuda.is_available():
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    torch.cuda.set_device(device)
    return device
