"""A tensor that stays on disk until it is read. Needs no torch."""

import math
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import accumulate

import numpy as np

from data_tools.errors import UserError
from ds_train.tensors import floats

Shapes = Mapping[str, tuple[int, ...]]
CHUNK = 1 << 20
EXTRA_STATE = "_extra_state"
_LISTED_KEYS = 20


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """Tied weights are one object under several names."""

    shape: tuple[int, ...]
    dtype: np.dtype
    # The flattened values from `start` up to `stop`, in as many stretches as they are stored in.
    stretches: Callable[[int, int], Iterable[np.ndarray]]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_float(self) -> bool:
        return self.dtype in floats.PRECISIONS.values() or self.dtype == np.float64

    def chunks(self) -> Iterator[np.ndarray]:
        """Every value in its own type, a few megabytes at a time."""
        for start in range(0, self.size, CHUNK):
            yield from self.stretches(start, min(start + CHUNK, self.size))

    def read(self, start: int, stop: int) -> np.ndarray:
        """16-bit floats come back as float32."""
        parts = list(self.stretches(start, min(stop, self.size))) or [np.empty(0, self.dtype)]
        return floats.widen(parts[0] if len(parts) == 1 else np.concatenate(parts))

    def read_into(self, values: np.ndarray) -> None:
        """Fill a flat array of the type that `read` gives, without a second copy of the whole."""
        start = 0
        for stretch in self.stretches(0, self.size):
            for first in range(0, len(stretch), CHUNK):
                chunk = floats.widen(stretch[first : first + CHUNK])
                values[start : start + len(chunk)] = chunk
                start += len(chunk)

    def whole(self) -> np.ndarray:
        return self.read(0, self.size).reshape(self.shape)

    def part(self, start: int, size: int) -> "StoredTensor":
        """A flat stretch of this tensor."""
        if start + size > self.size:
            raise ValueError(f"{self.size} values are stored where {start + size} are needed")
        return StoredTensor(
            (size,), self.dtype, lambda first, last: self.stretches(start + first, start + last)
        )

    def reshape(self, *shape: int) -> "StoredTensor":
        return replace(self, shape=shape)

    def astype(self, dtype: np.dtype) -> "StoredTensor":
        """Reading raises FloatingPointError if a value is too large for the new type."""

        def convert(start: int, stop: int) -> Iterator[np.ndarray]:
            for values in self.stretches(start, stop):
                with np.errstate(over="raise", invalid="ignore"):
                    converted = floats.convert(values, dtype)
                yield converted

        return self if dtype == self.dtype else StoredTensor(self.shape, dtype, convert)


def zeros(size: int, dtype: np.dtype) -> StoredTensor:
    return StoredTensor((size,), dtype, lambda start, stop: [np.zeros(stop - start, dtype)])


def in_memory(values: np.ndarray) -> StoredTensor:
    return StoredTensor(values.shape, values.dtype, lambda start, stop: [values.reshape(-1)[start:stop]])


def concatenate(pieces: Sequence[StoredTensor]) -> StoredTensor:
    """The flattened pieces, end to end."""
    starts = [0, *accumulate(piece.size for piece in pieces)]

    def stretches(start: int, stop: int) -> Iterator[np.ndarray]:
        for at in range(bisect_right(starts, start) - 1, len(pieces)):
            if starts[at] >= stop:
                return
            first, last = max(start, starts[at]), min(stop, starts[at + 1])
            yield from pieces[at].astype(pieces[0].dtype).stretches(first - starts[at], last - starts[at])

    return StoredTensor((starts[-1],), pieces[0].dtype, stretches)


def matches(name: str, patterns: Iterable[str]) -> bool:
    """A pattern names tensors, or the modules that hold them, with shell wildcards."""
    return any(
        fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern.rstrip('.')}.*") for pattern in patterns
    )


def renamed(
    tensors: Mapping[str, StoredTensor], rules: Sequence[tuple[str, str]], unused: tuple[str, ...] = ()
) -> dict[str, StoredTensor]:
    """Apply every pattern that matches, in order, and leave out the names that then end in an `unused`."""
    named = {}
    for name, tensor in tensors.items():
        name = re.sub(r"^((module|_orig_mod)\.)+", "", name)
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        if not name.endswith(unused):
            named[name] = tensor
    return named


def convert_each(
    tensors: dict[str, StoredTensor], convert: Callable[[StoredTensor], StoredTensor]
) -> dict[str, StoredTensor]:
    """Tied tensors stay tied."""
    converted = {tensor: convert(tensor) for tensor in tensors.values()}
    return {name: converted[tensor] for name, tensor in tensors.items()}


def is_extra_state(name: str) -> bool:
    """Whether this key of a state dict is extra state, which has no fixed shape and which a file may lack."""
    return name.rpartition(".")[2] == EXTRA_STATE


def check_fit(origin: object, tensors: Mapping[str, StoredTensor], shapes: Shapes, remedy: str = "") -> None:
    problems = {
        "missing from the file": [name for name in shapes if name not in tensors],
        "of another shape": [
            f"{name}: {list(tensors[name].shape)} in the file, {list(shape)} in the model"
            for name, shape in shapes.items()
            if name in tensors and tensors[name].shape != shape
        ],
        "not in the model": [name for name in tensors if name not in shapes and not is_extra_state(name)],
    }
    lines = [line for cause, names in problems.items() for line in listing(cause, names)]
    if lines:
        raise UserError("\n".join([f"{origin}: its tensors do not fit the model", *lines, remedy]).rstrip())


def listing(cause: str, names: Sequence[str]) -> list[str]:
    """The lines of a message that count these tensors and name the first of them."""
    lines = [f"  {len(names)} {cause}:", *(f"    {name}" for name in names[:_LISTED_KEYS])]
    if len(names) > _LISTED_KEYS:
        lines.append(f"    and {len(names) - _LISTED_KEYS} more")
    return lines if names else []
