"""What each ZeRO layout keeps, sends and saves, in bytes. A test compares it with DeepSpeed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ds_train.config import Recipe

# DeepSpeed's default for how many gathered elements ZeRO-3 may hold, and how far ahead it looks for reuse.
_GATHERED = 1e9


class ModelSizes(NamedTuple):
    # The elements of each parameter that trains, by parameter group, and of all the others.
    groups: Sequence[Sequence[int]]
    untrained: int
    buffer_bytes: int
    # Of networks outside ZeRO.
    frozen_bytes: int

    @property
    def trained(self) -> list[int]:
        return [size for group in self.groups for size in group]

    @property
    def parameters(self) -> int:
        return sum(self.trained) + self.untrained


@dataclass(frozen=True)
class Footprint:
    """For each GPU, but for the checkpoint."""

    weights: float
    gradients: float
    optimizer: float
    buffers: float
    # The model states that are in host memory.
    offloaded: float
    sent_per_step: float
    checkpoint: float


def footprint(config: dict[str, Any], sizes: ModelSizes, recipe: Recipe, gpus: int) -> Footprint:
    """`config` is DeepSpeed's, resolved and tuned."""
    zero, width = config["zero_optimization"], 4 if recipe.precision == "fp32" else 2
    stage, trained, every = zero["stage"], sum(sizes.trained), sizes.parameters
    weights, share = width * every / (gpus if stage == 3 else 1), trained / gpus
    gradients = _gradients(stage, sizes, recipe.precision, gpus)
    # Adam's two moments and a master copy, unless the weights themselves serve as that.
    optimizer = 8 * trained if stage == 0 else 8 * share if (stage, width) == (3, 4) else 12 * share
    offloaded = 0.0
    if stage and _is_offloaded(zero, "offload_optimizer"):
        offloaded, optimizer = 16 * share, 0  # With the masters' own gradients.
        if stage == 3:
            offloaded, gradients = offloaded + gradients, 0
        else:
            # Weights go back through a buffer, and fp32 gradients are summed in the host's memory.
            staging = width * max(sizes.trained)
            offloaded += width * share + staging + (4 * share if width == 4 else 0)
            gradients = staging + (0 if (stage, width) == (2, 4) else gradients)
    if stage == 3 and _is_offloaded(zero, "offload_param"):
        offloaded, weights = offloaded + weights, 0

    bucket = zero["reduce_bucket_size"] * (2 if zero.get("overlap_comm") else 1)
    buffers = sizes.buffer_bytes + sizes.frozen_bytes + 4 * (bucket if stage else trained)
    if stage == 3:
        limits = (zero.get(f"stage3_max_{name}", _GATHERED) for name in ("live_parameters", "reuse_distance"))
        buffers += width * min(every, max(*limits))

    # A ring sends all but a rank's own share: once to gather or to scatter, and twice to all-reduce.
    accumulation, ring = recipe.train.accumulation(gpus), (gpus - 1) / gpus
    sent = [
        8 * trained,
        8 * trained + width * trained,
        8 * trained * accumulation + width * trained,
        (4 * trained + 2 * width * every) * accumulation,
    ][stage]
    saved = [
        4 * every + 8 * trained,
        width * every + 12 * trained,
        width * every + 12 * trained,
        width * sizes.untrained + 12 * trained,
    ][stage]
    checkpoint = saved + sizes.buffer_bytes + sizes.frozen_bytes
    return Footprint(weights, gradients, optimizer, buffers, offloaded, ring * sent, checkpoint)


def _gradients(stage: int, sizes: ModelSizes, precision: str, gpus: int) -> float:
    """They are summed in fp32. At stage 1, bf16 keeps its own beside them."""
    trained = sum(sizes.trained)
    if stage < 2:
        return (6 if precision == "bf16" else 4) * trained
    if stage == 3 or precision != "fp32":
        return 4 * trained / gpus
    # A rank keeps the whole gradient of each parameter that reaches into its part of a group.
    held = np.zeros(gpus)
    for group in sizes.groups:
        ends = np.cumsum([0, *group])
        cuts = np.arange(gpus + 1) * ends[-1] // gpus
        held += ends[ends.searchsorted(cuts[1:])] - ends[ends.searchsorted(cuts[:-1], "right") - 1]
    return 4 * float(held.max())


def _is_offloaded(zero: dict[str, Any], key: str) -> bool:
    return (zero.get(key) or {}).get("device") == "cpu"
