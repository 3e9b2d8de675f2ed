"""Fit DeepSpeed's speed settings to the model and the device, where its JSON leaves them open."""

from collections.abc import Collection
from typing import Any

# In elements. Less than the first wastes a link's bandwidth, and more than the second only memory.
_SMALL_BUCKET, _LARGE_BUCKET = 10_000_000, 100_000_000
# Enough for all but the last to be sent while the backward pass goes on.
_BUCKETS = 8
_ALIGNMENT = 1 << 12


def tuned(config: dict[str, Any], trained_sizes: Collection[int], on_gpu: bool) -> dict[str, Any]:
    """`trained_sizes` has the number of elements in each parameter that trains."""
    own, total = config["zero_optimization"], sum(trained_sizes)
    usual = min(max(total // _BUCKETS, _SMALL_BUCKET), _LARGE_BUCKET, total)
    bucket = (max(usual, *trained_sizes, 0) // _ALIGNMENT + 1) * _ALIGNMENT
    settings: dict[str, Any] = {"reduce_bucket_size": bucket}
    if own["stage"] == 3:
        settings["stage3_prefetch_bucket_size"] = bucket
    # At stage 1, overlapping would send every micro-batch's gradients, and not just their sum.
    if own["stage"] == 2:
        settings["overlap_comm"] = on_gpu
    if "prefetch_bucket_size" in own:  # DeepSpeed takes either name, but not both.
        settings.pop("stage3_prefetch_bucket_size", None)
    return {**config, "zero_optimization": settings | own}
