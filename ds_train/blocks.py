"""Change how a model's blocks run, and not what they compute."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


def recompute_blocks(blocks: Iterable[nn.Module]) -> None:
    for block in blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)


def compile_blocks(blocks: Iterable[nn.Module]) -> None:
    """One at a time, so that equal blocks share their code."""
    for block in blocks:
        # Inductor's own random numbers would give other dropout, and so another run.
        compiled = torch.compile(block.forward, options={"fallback_random": True})
        block.forward = partial(_by_mode, block, compiled, block.forward)


def _by_mode(
    block: nn.Module, training: Callable[..., Any], other: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Evaluation has many shapes, and each would be compiled anew."""
    return (training if block.training else other)(*args, **kwargs)
