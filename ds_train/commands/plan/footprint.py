"""Work out how many bytes each ZeRO layout keeps, sends and saves. A test compares this with DeepSpeed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ds_train.checkpoint.zero.frozen import is_worth_storing_once
from ds_train.config import Recipe
from ds_train.config.optim import OptimizerName
from ds_train.zero.optimizer import state_bytes

# DeepSpeed's default for how many gathered elements ZeRO-3 may hold, and how far ahead it looks for reuse.
_GATHERED = 1e9
# Muon's work on one matrix takes up to five copies of it in bf16, and a piece of one takes a copy in fp32.
_MUON_WORKSPACE = 14


class ModelSizes(NamedTuple):
    """The sizes of a model that its footprint depends on."""

    # The number of elements of each parameter that trains, by parameter group.
    groups: Sequence[Sequence[int]]
    # The optimizer of each group.
    rules: Sequence[OptimizerName]
    # The number of elements in all other parameters.
    untrained: int
    buffer_bytes: int
    # The size of the frozen networks, which are kept outside ZeRO.
    frozen_bytes: int

    @property
    def trained(self) -> list[int]:
        """The number of elements of each parameter that trains."""
        return [size for group in self.groups for size in group]

    @property
    def matrices(self) -> list[int]:
        """The number of elements of each matrix that Muon trains."""
        pairs = zip(self.groups, self.rules, strict=True)
        return [size for group, rule in pairs if rule == "muon" for size in group]

    @property
    def parameters(self) -> int:
        """The number of elements in all parameters."""
        return sum(self.trained) + self.untrained


@dataclass(frozen=True)
class Footprint:
    """Sizes in bytes, without activations. All are for one GPU, except those on disk."""

    weights: float
    gradients: float
    optimizer: float
    buffers: float
    # The model states that are in host memory.
    offloaded: float
    sent_per_step: float
    checkpoint: float
    # The most that frozen parameters take, if the run stores them once. `checkpoint` then leaves them out.
    stored_once: float


def footprint(config: dict[str, Any], sizes: ModelSizes, recipe: Recipe, gpus: int) -> Footprint:
    """Size a model's states and traffic on `gpus` GPUs, under a resolved and tuned DeepSpeed `config`."""
    zero = config["zero_optimization"]
    stage = zero["stage"]
    # Bytes for each working weight. Below, 4 is one fp32 value, such as a master weight or its gradient.
    width = 4 if recipe.precision == "fp32" else 2
    trained = sum(sizes.trained)
    share = trained / gpus
    pairs = zip(sizes.groups, sizes.rules, strict=True)
    state = sum(state_bytes(rule, recipe.optim) * sum(group) for group, rule in pairs)

    weights = width * sizes.parameters / (gpus if stage == 3 else 1)
    gradients = _gradient_bytes(stage, sizes, recipe.precision, gpus)
    if stage == 0:
        optimizer: float = state
    else:
        # In fp32 at stage 3, the weights themselves serve as the masters.
        optimizer = state / gpus + (0 if stage == 3 and width == 4 else 4) * share

    offloaded = 0.0
    if stage and _is_offloaded(zero, "offload_optimizer"):
        offloaded = state / gpus + 8 * share  # With the masters and their own gradients.
        optimizer = 0
        if stage == 3:
            offloaded += gradients
            gradients = 0
        else:
            # Weights go back through a buffer, and fp32 gradients are summed in the host's memory.
            staging = width * max(sizes.trained)
            offloaded += width * share + staging + (4 * share if width == 4 else 0)
            gradients = staging + (0 if stage == 2 and width == 4 else gradients)
    if stage == 3 and _is_offloaded(zero, "offload_param"):
        offloaded += weights
        weights = 0

    bucket = zero["reduce_bucket_size"] * (2 if zero.get("overlap_comm") else 1)
    buffers: float = sizes.buffer_bytes + sizes.frozen_bytes + 4 * (bucket if stage else trained)
    if stage == 3:
        limits = (zero.get(f"stage3_max_{name}", _GATHERED) for name in ("live_parameters", "reuse_distance"))
        buffers += width * min(sizes.parameters, max(*limits))
    # In one of Muon's rounds, a rank sends its pieces of as many matrices as there are ranks, in bf16.
    matrices = sum(sizes.matrices)
    largest_matrix = max(sizes.matrices, default=0)
    own_pieces = min(matrices / (gpus if stage else 1), largest_matrix * (1 if stage == 3 else gpus))
    buffers += _MUON_WORKSPACE * largest_matrix + 4 * own_pieces
    muon_sent = 4 * matrices / gpus if stage else 2 * matrices

    # A ring sends all but a rank's own share: once to gather or to scatter, and twice to all-reduce.
    accumulation = recipe.train.accumulation(gpus)
    sent_by_stage: dict[int, float] = {
        0: 8 * trained,
        1: 8 * trained + width * trained,
        2: 8 * trained * accumulation + width * trained,
        3: (4 * trained + 2 * width * sizes.parameters) * accumulation,
    }
    if recipe.run.deterministic:
        gradients, exact_sent = _exact_gradients(stage, trained, width, accumulation, gpus)
        gathered = {0: 0, 3: 2 * width * sizes.parameters * accumulation}.get(stage, width * trained)
        sent_by_stage[stage] = exact_sent + gathered
    stored_once = width * sizes.untrained if is_worth_storing_once(sizes.untrained, trained) else 0
    saved_by_stage = {
        0: 4 * sizes.parameters + state,
        1: width * sizes.parameters + 4 * trained + state,
        2: width * sizes.parameters + 4 * trained + state,
        3: width * sizes.untrained + 4 * trained + state,
    }
    return Footprint(
        weights=weights,
        gradients=gradients,
        optimizer=optimizer,
        buffers=buffers,
        offloaded=offloaded,
        sent_per_step=(gpus - 1) / gpus * (sent_by_stage[stage] + muon_sent),
        checkpoint=saved_by_stage[stage] + sizes.buffer_bytes + sizes.frozen_bytes - stored_once,
        stored_once=stored_once,
    )


def _gradient_bytes(stage: int, sizes: ModelSizes, precision: str, gpus: int) -> float:
    """Size one GPU's gradients, which are summed in fp32. Below stage 2, bf16 keeps its own as well."""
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


def _exact_gradients(
    stage: int, trained: int, width: int, accumulation: int, gpus: int
) -> tuple[float, float]:
    """Size one GPU's gradients in an exact run, and what it would send of them to as many other GPUs.

    Below stage 2, a backward pass leaves a whole gradient. Below stage 3, the sums go on to their owners.
    """
    sums = 4 * trained / gpus
    handed_on = 0 if stage == 3 or gpus == 1 else sums * (1 if stage else gpus)
    kept = sums + max(width * trained if stage < 2 else 0, handed_on)
    return kept, width * trained * accumulation + handed_on


def _is_offloaded(zero: dict[str, Any], key: str) -> bool:
    return (zero.get(key) or {}).get("device") == "cpu"
