"""`StoredTensor`, a tensor that stays on disk until it is read, and helpers for state dicts of them."""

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
# How many values are read at a time.
CHUNK = 1 << 20
EXTRA_STATE = "_extra_state"
_LISTED_KEYS = 20


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """A tensor whose values are read on demand, by ranges of its flattened form.

    Slicing, joining and converting give new stored tensors, and read nothing. Tied weights are one object
    under several names.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    # Gives the flattened values from `start` up to `stop`, as one array for each stretch of storage.
    stretches: Callable[[int, int], Iterable[np.ndarray]]

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size in bytes."""
        return self.size * self.dtype.itemsize

    @property
    def is_float(self) -> bool:
        """Whether the dtype is a float of 16 bits or more, which can be converted."""
        return self.dtype in floats.PRECISIONS.values() or self.dtype == np.float64

    def chunks(self) -> Iterator[np.ndarray]:
        """Yield all values as flat arrays of the stored dtype, a few megabytes at a time."""
        for start in range(0, self.size, CHUNK):
            yield from self.stretches(start, min(start + CHUNK, self.size))

    def read(self, start: int, stop: int) -> np.ndarray:
        """Return the flattened values from `start` up to `stop`, with 16-bit floats as float32."""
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
        """Return all values in the tensor's shape, with 16-bit floats as float32."""
        return self.read(0, self.size).reshape(self.shape)

    def part(self, start: int, size: int) -> "StoredTensor":
        """Return `size` values of the flattened tensor from `start` on, or raise ValueError."""
        if start + size > self.size:
            raise ValueError(f"{self.size} values are stored where {start + size} are needed")
        return StoredTensor(
            (size,), self.dtype, lambda first, last: self.stretches(start + first, start + last)
        )

    def reshape(self, *shape: int) -> "StoredTensor":
        """Return the same values in another shape."""
        return replace(self, shape=shape)

    def astype(self, dtype: np.dtype) -> "StoredTensor":
        """Return a tensor that converts its values to `dtype` as they are read.

        Reading it raises FloatingPointError if a value is too large for that type.
        """

        def convert(start: int, stop: int) -> Iterator[np.ndarray]:
            for values in self.stretches(start, stop):
                with np.errstate(over="raise", invalid="ignore"):
                    converted = floats.convert(values, dtype)
                yield converted

        return self if dtype == self.dtype else StoredTensor(self.shape, dtype, convert)


def zeros(size: int, dtype: np.dtype) -> StoredTensor:
    """Return a flat tensor of zeros that takes no memory until it is read."""
    return StoredTensor((size,), dtype, lambda start, stop: [np.zeros(stop - start, dtype)])


def in_memory(values: np.ndarray) -> StoredTensor:
    """Wrap an array as a stored tensor, without copying it."""
    return StoredTensor(values.shape, values.dtype, lambda start, stop: [values.reshape(-1)[start:stop]])


def concatenate(pieces: Sequence[StoredTensor]) -> StoredTensor:
    """Join the flattened pieces end to end, in the dtype of the first."""
    starts = [0, *accumulate(piece.size for piece in pieces)]

    def stretches(start: int, stop: int) -> Iterator[np.ndarray]:
        for index in range(bisect_right(starts, start) - 1, len(pieces)):
            if starts[index] >= stop:
                return
            first = max(start, starts[index]) - starts[index]
            last = min(stop, starts[index + 1]) - starts[index]
            yield from pieces[index].astype(pieces[0].dtype).stretches(first, last)

    return StoredTensor((starts[-1],), pieces[0].dtype, stretches)


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether a pattern, with shell wildcards, names this tensor or a module that holds it."""
    return any(
        fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern.rstrip('.')}.*") for pattern in patterns
    )


def renamed(
    tensors: Mapping[str, StoredTensor], rules: Sequence[tuple[str, str]], unused: tuple[str, ...] = ()
) -> dict[str, StoredTensor]:
    """Rename the tensors of a published state dict, after removing what DDP and torch.compile add.

    Args:
        tensors: The state dict.
        rules: Pairs of a regular expression and its replacement. All are applied, in order.
        unused: A tensor whose new name has one of these endings is left out.
    """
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
    """Apply `convert` to each tensor of a state dict. Tied tensors stay tied."""
    converted = {tensor: convert(tensor) for tensor in tensors.values()}
    return {name: converted[tensor] for name, tensor in tensors.items()}


def is_extra_state(name: str) -> bool:
    """Whether this key of a state dict is extra state, which has no fixed shape and which a file may lack."""
    return name.rpartition(".")[2] == EXTRA_STATE


def check_fit(origin: object, tensors: Mapping[str, StoredTensor], shapes: Shapes, remedy: str = "") -> None:
    """Raise a UserError that lists every tensor that is missing, unexpected or of another shape.

    Args:
        origin: What to call the file in the message.
        tensors: The file's state dict.
        shapes: The shape of each entry of the model's state dict.
        remedy: The message's last line.
    """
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
    """Return the lines of a message that count these tensors and name the first twenty."""
    lines = [f"  {len(names)} {cause}:", *(f"    {name}" for name in names[:_LISTED_KEYS])]
    if len(names) > _LISTED_KEYS:
        lines.append(f"    and {len(names) - _LISTED_KEYS} more")
    return lines if names else []
