"""Measure what a piece of work costs besides time: FLOPs and memory."""

from collections.abc import Callable
from itertools import accumulate
from typing import TypeVar

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

Result = TypeVar("Result")


def with_gigaflops(work: Callable[[], Result]) -> tuple[Result, float]:
    """Run the work, and count the GFLOPs of its matrix products, convolutions and attention.

    On the meta device, counting is free.
    """
    # The counter does not know the CPU's fused attention, so it gets the plain one.
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        result = work()
    return result, counter.get_total_flops() / 1e9


def with_peak_bytes(work: Callable[[], Result], device: torch.device) -> tuple[Result, int]:
    """Run the work, and measure the most memory that its own tensors take at once."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return work(), torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        result = work()
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return result, max(
        accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    )
