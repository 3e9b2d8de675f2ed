"""Undo the partitioning of ZeRO stages 1, 2 and 3."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from ds_train.checkpoint.zero.state import Group, ParameterState, options_of, split_state
from ds_train.tensors.stored import StoredTensor, concatenate

Item = TypeVar("Item")
Shapes = dict[str, tuple[int, ...]]


class FlatGroups:
    """The master weights and optimizer state of a stage 1 or 2 checkpoint, by parameter name.

    These stages flatten each group and then split it, so a rank holds a few parameters, some in part.

    Args:
        shapes: DeepSpeed's `param_shapes`, which gives the order in each flat tensor. `param_slice_mappings`
            would give places directly, but is wrong under round_robin_gradients.
        shards: Each rank's optimizer state dict.
        config: DeepSpeed's configuration.
    """

    def __init__(self, shapes: list[Shapes], shards: list[dict[str, Any]], config: dict[str, Any]) -> None:
        self._shapes = shapes
        self._shards = shards
        # BF16_Optimizer, which saves no stage, ignores the key.
        zero = config.get("zero_optimization") or {}
        self._round_robin = "zero_stage" in shards[0] and zero.get("round_robin_gradients")
        paddings = shards[0].get("param_alignment_paddings") or [[0] * len(group) for group in shapes]
        self._starts: dict[str, int] = {}
        self.masters: dict[str, StoredTensor] = {}
        for index, group in enumerate(shapes):
            flat = concatenate([shard["single_partition_of_fp32_groups"][index] for shard in shards])
            start = 0
            for (name, shape), padding in zip(group.items(), paddings[index], strict=True):
                self._starts[name] = start
                self.masters[name] = self._cut(flat, index, name)
                start += math.prod(shape) + padding
            _check_size(flat, start, len(shards))

    def _cut(self, flat: StoredTensor, group: int, name: str) -> StoredTensor:
        """Cut one parameter's values out of a flat tensor of its group."""
        shape = self._shapes[group][name]
        return flat.part(self._starts[name], math.prod(shape)).reshape(*shape)

    def groups(self) -> Iterator[Group]:
        """Yield the optimizer's groups, with whole moments for each parameter."""
        saved = [shard["base_optimizer_state"] for shard in self._shards]
        for index, shapes in enumerate(self._shapes):
            if isinstance(saved[0], list):  # elastic_checkpoint keeps no group options.
                step = self._shards[0].get("base_optimizer_state_step")
                options = {} if step is None else {"step": step}
                states = [rank[index] for rank in saved]
            else:
                options = options_of(saved[0]["param_groups"][index])
                states = [rank["state"].get(index, {}) for rank in saved]
            flat = split_state(states, options, concatenate)
            needed = max((self._starts[name] + self.masters[name].size for name in shapes), default=0)
            for moment in flat.moments.values():
                _check_size(moment, needed, len(saved))
            parameters = {}
            for name in self._given_order(index):
                moments = {key: self._cut(moment, index, name) for key, moment in flat.moments.items()}
                parameters[name] = replace(flat, moments=moments)
            yield Group(options, parameters)

    def _given_order(self, group: int) -> list[str]:
        """List a group's parameters in the program's order, undoing round_robin_gradients."""
        stored = list(self._shapes[group])
        # Without the configuration, the mappings give it away: they list names in the program's order.
        mapped = (
            shard["param_slice_mappings"][group] for shard in self._shards if "param_slice_mappings" in shard
        )
        named = dict.fromkeys(name for names in mapped for name in names)
        if not self._round_robin and list(named) == [name for name in stored if name in named]:
            return stored
        positions = dict(zip(stored, round_robin(range(len(stored)), len(self._shards)), strict=True))
        return sorted(stored, key=positions.__getitem__)


def round_robin(parameters: Sequence[Item], world: int) -> list[Item]:
    """Put a group's parameters in the order in which round_robin_gradients stores them."""
    return [parameter for rank in range(world) for parameter in parameters[rank::world]]


def _check_size(flat: StoredTensor, needed: int, world: int) -> None:
    """Raise ValueError unless a flat tensor has `needed` values, apart from ZeRO's padding."""
    if not needed <= flat.size < needed + 2 * world:
        raise ValueError(f"a group stores {flat.size} values for {needed} parameters")


class SplitParameters:
    """The master weights and optimizer state of a stage 3 checkpoint, by parameter name.

    Stage 3 pads and splits each parameter, so a rank holds an equal part of all of them.

    Args:
        shapes: DeepSpeed's `param_shapes`, with one entry for each sub-group of a parameter group.
        shards: Each rank's optimizer state dict.
    """

    def __init__(self, shapes: list[Shapes], shards: list[dict[str, Any]]) -> None:
        self._shapes = shapes
        self._shards = shards
        self.masters: dict[str, StoredTensor] = {}
        for index, group in enumerate(shapes):
            self.masters |= _gather_all([shard["fp32_flat_groups"][index] for shard in shards], group)

    def groups(self) -> Iterator[Group]:
        """Yield the optimizer's groups, with whole moments for each parameter."""
        saved = [shard["optimizer_state_dict"] for shard in self._shards]
        for group in saved[0]["param_groups"]:
            parameters: dict[str, ParameterState] = {}
            for index in group["params"]:
                states = [rank["state"].get(index, {}) for rank in saved]
                flat = split_state(states, group, lambda ranks: ranks[0])
                moments = {
                    key: _gather_all([state[key] for state in states], self._shapes[index])
                    for key in flat.moments
                }
                for name in self._shapes[index]:
                    parameters[name] = replace(flat, moments={key: moments[key][name] for key in moments})
            yield Group(options_of(group), parameters)


def _gather_all(flats: Sequence[StoredTensor], shapes: Shapes) -> dict[str, StoredTensor]:
    """Gather every parameter of a sub-group from the ranks' flat tensors."""
    tensors = {}
    start = 0
    for name, shape in shapes.items():
        tensors[name] = gather(flats, start, shape)
        start += math.ceil(math.prod(shape) / len(flats))
    for flat in flats:
        if flat.size != start:
            raise ValueError(f"a rank stores {flat.size} values of a group where {start} are expected")
    return tensors


def gather(flats: Sequence[StoredTensor], start: int, shape: tuple[int, ...]) -> StoredTensor:
    """Join a stage 3 parameter of this shape, whose part begins at `start` in each rank's flat tensor."""
    length = math.ceil(math.prod(shape) / len(flats))

    def stretches(first: int, last: int) -> Iterator[np.ndarray]:
        while first < last:
            rank, within = divmod(first, length)
            size = min(last - first, length - within)
            yield from flats[rank].stretches(start + within, start + within + size)
            first += size

    return StoredTensor(tuple(shape), flats[0].dtype, stretches)
