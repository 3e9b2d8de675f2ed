"""Count one process's requests to the shared folder, by the phase of the job in which they come."""

import os
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from data_tools.util.torch_files import TorchArchive
from ds_train.tensors import checksums
from ds_train.tensors.formats import safetensors_file, torch_reader
from ds_train.tensors.stored import StoredTensor, in_memory
from ds_train.trainer import Trainer
from ds_train.training.saver import Saver

FILE_REQUESTS = "file requests"
SMALL_BYTES = "bytes of headers"
TENSOR_BYTES = "bytes of weights and state"
FROZEN_BYTES = "bytes of frozen weights"
STORE_REQUESTS = "requests to rank 0"
STORE_BYTES = "bytes to and from rank 0"
COLLECTIVE_BYTES = "bytes in collectives"
_FILE_EVENTS = {
    "open",
    "os.mkdir",
    "os.rename",
    "os.remove",
    "os.rmdir",
    "os.link",
    "os.scandir",
    "os.listdir",
}
_MAPPED = (".pt", ".safetensors", ".tar")


class Counts:
    """What this process has asked for, by phase and by kind.

    Args:
        phase: The name of the phase before the first step.
    """

    def __init__(self, phase: str) -> None:
        self.by_phase: dict[str, Counter[str]] = defaultdict(Counter)
        self._phase = phase
        self._is_paused = False

    def add(self, kind: str, amount: int = 1) -> None:
        """Count an amount in the present phase."""
        if not self._is_paused:
            self.by_phase[self._phase][kind] += amount

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Count nothing in this block, which is the simulation's own work."""
        was_paused = self._is_paused
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = was_paused

    def follow_phases(self) -> None:
        """Start the phase "step N" with each step, and "save" with the first save."""

        def step(trainer: Trainer, *_: Any) -> None:
            self._phase = f"step {trainer.state.step + 1}"

        def save(*_: Any) -> None:
            self._phase = "save"

        _before(Trainer, "_take_step", step)
        _before(Saver, "save", save)

    def watch_files(self, shared: Path) -> None:
        """Count every request about a path in `shared`. A listing also counts once for each entry."""

        def is_shared(path: Any) -> bool:
            return isinstance(path, str | Path) and str(path).startswith(str(shared)) and not self._is_paused

        def audit(event: str, arguments: tuple[Any, ...]) -> None:
            if event not in _FILE_EVENTS or not is_shared(arguments[0]):
                return
            path = Path(arguments[0])
            is_read = event == "open" and arguments[2] & os.O_ACCMODE == os.O_RDONLY
            with self.paused():
                entries = (
                    len(list(path.iterdir()))
                    if event in ("os.scandir", "os.listdir") and path.is_dir()
                    else 0
                )
                size = path.stat().st_size if is_read and path.is_file() and path.suffix not in _MAPPED else 0
            self.add(FILE_REQUESTS, 1 + entries)
            self.add(SMALL_BYTES, size)

        sys.addaudithook(audit)
        _before(os, "stat", lambda path: self.add(FILE_REQUESTS, is_shared(path)))

    def watch_tensors(self) -> None:
        """Count the bytes that are read from memory-mapped checkpoint files."""

        def checked(path: Path) -> None:
            with self.paused():
                size = path.stat().st_size if path.suffix in _MAPPED else 0
            self.add(TENSOR_BYTES, size)

        def counting(make: Callable[..., StoredTensor], kind: str) -> Callable[..., StoredTensor]:
            def make_counted(*arguments: Any) -> StoredTensor:
                tensor = make(*arguments)

                def stretches(start: int, stop: int) -> Iterable[np.ndarray]:
                    # A count of steps is part of the header, which is read once.
                    self.add(kind, (stop - start) * tensor.dtype.itemsize * bool(tensor.shape))
                    return tensor.stretches(start, stop)

                return StoredTensor(tensor.shape, tensor.dtype, stretches)

            return make_counted

        _before(checksums, "checksum_of", checked)
        _before(TorchArchive, "_unpickle", lambda _, file: self.add(SMALL_BYTES, len(file.getbuffer())))
        vars(torch_reader).update(_stored_tensor=counting(torch_reader._stored_tensor, TENSOR_BYTES))
        vars(safetensors_file).update(in_memory=counting(in_memory, FROZEN_BYTES))


def _before(owner: Any, name: str, note: Callable[..., None]) -> None:
    """Have `note` see the positional arguments of every call of one of the owner's functions."""
    original = getattr(owner, name)

    def call(*arguments: Any, **options: Any) -> Any:
        note(*arguments)
        return original(*arguments, **options)

    setattr(owner, name, call)
