"""Seed and restore the global random generators of torch, NumPy and Python, from which stock code draws."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_globals(seed: int) -> None:
    """Seed all three on the CPU, in about ten microseconds.

    Args:
        seed: 63 bits, as from `derive_seed`.
    """
    torch.default_generator.manual_seed(seed)  # torch.manual_seed visits every backend, which is slow.
    np.random.seed(seed >> 31)  # torch uses the low bits, and would give the same numbers from them.
    random.seed(seed)


@contextmanager
def preserving_globals(device: torch.device | None = None) -> Iterator[None]:
    """Leave the generators as this block found them, with that of `device` if it is a GPU."""
    gpus = [device] if device is not None and device.type == "cuda" else []
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with torch.random.fork_rng(devices=gpus):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
