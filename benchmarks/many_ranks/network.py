"""The network of a job in which two processes stand for all ranks. It counts what they send."""

import itertools
import json
import os
import pickle
import re
import sys
from pathlib import Path
from typing import Any

import torch.testing._internal.distributed.fake_pg  # Registers the backend.
from torch import distributed

from benchmarks.many_ranks.counts import COLLECTIVE_BYTES, STORE_BYTES, STORE_REQUESTS, Counts

_RANK_IN_NAME = re.compile(r"(?<=zero_pp_rank_)\d+|(?<=part-)\d+")


def simulate_network(counts: Counts, stand_in: int) -> None:
    """Replace torch's process group with one that sends no tensors, and count every use of the store.

    Args:
        stand_in: The rank whose process stands for all but rank 0.
    """
    rank = int(os.environ["RANK"])
    world = int(os.environ["WORLD_SIZE"])
    init_process_group = distributed.init_process_group
    fake_broadcast = distributed.broadcast
    side_channel: list[Any] = []
    broadcasts = itertools.count()

    def init_fake_group(_: str, store: Any, **options: Any) -> None:
        side_channel.append(store.real.clone())
        init_process_group("fake", store=distributed.HashStore(), rank=rank, world_size=world)

    def from_rank_zero(value: Any) -> bytes:
        key = f"broadcast/{next(broadcasts)}"
        if rank == 0:
            side_channel[0].set(key, pickle.dumps(value))
        return side_channel[0].get(key)

    def broadcast_object_list(objects: list[Any]) -> None:
        sent = from_rank_zero(objects)
        counts.add(COLLECTIVE_BYTES, len(sent))
        if rank:
            objects[:] = pickle.loads(sent)

    def broadcast(tensor: torch.Tensor, **options: Any) -> Any:
        if tensor.dtype in (torch.int32, torch.int64):  # With these, DeepSpeed checks that ranks agree.
            tensor.copy_(pickle.loads(from_rank_zero(tensor)))
        return fake_broadcast(tensor, **options)

    def all_gather_object(objects: list[Any], own: Any) -> None:
        counts.add(COLLECTIVE_BYTES, world * len(pickle.dumps(own)))
        objects[:] = [own] * world

    def barrier(*_: Any, **__: Any) -> None:
        key = f"barrier/{next(broadcasts)}"
        side_channel[0].set(f"{key}/{bool(rank)}", "")
        side_channel[0].wait([f"{key}/{not rank}"])

    def counting(collective: Any) -> Any:
        def call(*arguments: Any, **options: Any) -> Any:
            if "ds_train" in sys._getframe(1).f_code.co_filename:  # DeepSpeed's own follow the model's size.
                tensors = arguments[0] if isinstance(arguments[0], list) else [arguments[0]]
                counts.add(COLLECTIVE_BYTES, sum(tensor.nbytes for tensor in tensors))
            return collective(*arguments, **options)

        return call

    vars(distributed).update(
        PrefixStore=lambda prefix, store: _Store(prefix, store, counts, stand_in),
        init_process_group=init_fake_group,
        broadcast_object_list=broadcast_object_list,
        all_gather_object=all_gather_object,
        broadcast=broadcast,
        barrier=barrier,
        all_reduce=counting(distributed.all_reduce),
        all_gather=counting(distributed.all_gather),
    )


class _Store:
    """A part of the real key-value store, in which the stand-in acts for every rank but 0."""

    def __init__(self, prefix: str, store: Any, counts: Counts, stand_in: int) -> None:
        self.real: Any = getattr(store, "real", store)
        self._prefix: str = f"{getattr(store, '_prefix', '')}{prefix}/" if prefix else ""
        self._counts = counts
        self._stand_in = stand_in
        self._is_rank_zero = os.environ["RANK"] == "0"
        self._others = int(os.environ["WORLD_SIZE"]) - 1

    def _request(self, key: str, value: str | bytes = "") -> str:
        self._counts.add(STORE_REQUESTS)
        self._counts.add(STORE_BYTES, len(value))
        return self._prefix + key

    def clone(self) -> "_Store":
        return _Store(self._prefix.removesuffix("/"), self.real.clone(), self._counts, self._stand_in)

    def set_timeout(self, timeout: Any) -> None:
        self.real.set_timeout(timeout)

    def add(self, key: str, amount: int) -> int:
        return self.real.add(self._request(key), amount * (1 if self._is_rank_zero else self._others))

    def set(self, key: str, value: str) -> None:
        self.real.set(self._request(key, value), value)
        if key.endswith(f"/written/{self._stand_in}"):
            with self._counts.paused():
                self._save_for_the_others(key, json.loads(value))

    def get(self, key: str) -> bytes:
        value = self.real.get(self._prefix + key)
        self._request(key, value)
        return value

    def check(self, keys: list[str]) -> bool:
        return self.real.check([self._request(key) for key in keys])

    def wait(self, keys: list[str], timeout: Any) -> None:
        self.real.wait([self._request(key) for key in keys], timeout)

    def delete_key(self, key: str) -> None:
        self.real.delete_key(self._request(key))

    def _save_for_the_others(self, key: str, receipt: dict[str, Any]) -> None:
        """Link the stand-in's checkpoint files under each other rank's names, and post its receipt."""
        folder, topic = Path(key).parents[1], Path(key).parent
        for rank in set(range(1, self._others + 1)) - {self._stand_in}:
            names = {name: _renamed(name, rank) for name in receipt}
            for name, other_name in names.items():
                (folder / other_name).hardlink_to(folder / name)
            other_receipt = {names[name]: checksum for name, checksum in receipt.items()}
            self.real.set(f"{self._prefix}{topic}/{rank}", json.dumps(other_receipt))


def _renamed(name: str, rank: int) -> str:
    return _RANK_IN_NAME.sub(f"{rank:05d}" if "part-" in name else str(rank), name)
