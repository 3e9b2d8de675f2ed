"""Fit DeepSpeed's speed settings to the model and the device, where its JSON leaves them open."""

from collections.abc import Collection
from typing import Any

# In elements. Less than the first wastes a link's bandwidth, and more than the second only memory.
_SMALL_BUCKET, _LARGE_BUCKET = 10_000_000, 100_000_000
# Enough for all but the last to be sent while the backward pass goes on.
_BUCKETS = 8
_ALIGNMENT = 1 << 12
# For each trained value: its gradient, its master copy and AdamW's two moments.
_OPTIMIZER_BYTES = 16
# The rest is left for activations.
_USABLE_SHARE = 0.7


def tuned(config: dict[str, Any], trained_sizes: Collection[int], on_gpu: bool) -> dict[str, Any]:
    """Return the config with bucket sizes and overlap filled in. Whatever it already sets is kept.

    Args:
        trained_sizes: The number of elements in each parameter that trains.
    """
    given = config["zero_optimization"]
    total = sum(trained_sizes)
    usual = min(max(total // _BUCKETS, _SMALL_BUCKET), _LARGE_BUCKET, total)
    bucket = (max(usual, *trained_sizes, 0) // _ALIGNMENT + 1) * _ALIGNMENT
    settings: dict[str, Any] = {"reduce_bucket_size": bucket}
    if given["stage"] == 3:
        settings["stage3_prefetch_bucket_size"] = bucket
    # At stage 1, overlapping would send every micro-batch's gradients, and not just their sum.
    if given["stage"] == 2:
        settings["overlap_comm"] = on_gpu
    if "prefetch_bucket_size" in given:  # DeepSpeed takes either name, but not both.
        settings.pop("stage3_prefetch_bucket_size", None)
    return {**config, "zero_optimization": settings | given}


def for_exact_sums(config: dict[str, Any], precision: str) -> dict[str, Any]:
    """Return the config for `run.deterministic`, in which DeepSpeed steps but never holds a gradient."""
    settings = {"contiguous_gradients": False}
    if config["zero_optimization"]["stage"] in (1, 2):
        # A GPU chooses its kernels by how the weights are aligned.
        settings |= {"overlap_comm": False, "parameter_alignment": True}
    return {
        **config,
        "zero_optimization": config["zero_optimization"] | settings,
        "data_types": config["data_types"] | {"grad_accum_dtype": precision},
        "gradient_clipping": 0.0,
    }


def gathered_copy_fits(weight_bytes: int, trained_size: int, world: int, memory: int) -> bool:
    """Whether a rank has room for a whole copy of a ZeRO-3 model beside its own share.

    It goes by all of the memory and not by what is free, so that every job of a run decides alike.

    Args:
        weight_bytes: Of all parameters, in the run's precision.
        trained_size: The number of trained values whose optimizer state is kept in this memory.
        world: The number of ranks.
        memory: One rank's, in bytes.
    """
    share = (weight_bytes + _OPTIMIZER_BYTES * trained_size) / world
    return weight_bytes + share <= _USABLE_SHARE * memory
