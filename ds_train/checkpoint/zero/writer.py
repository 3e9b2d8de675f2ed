"""Lay a checkpoint out as DeepSpeed would have saved it at another stage or world size."""

import copy
import math
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from data_tools.errors import UserError
from data_tools.util.pickles import inert_class
from data_tools.util.torch_files import Size
from ds_train.checkpoint.zero import files, loss_scale
from ds_train.checkpoint.zero.partitioned import round_robin
from ds_train.checkpoint.zero.reader import ZeroCheckpoint
from ds_train.checkpoint.zero.state import Group
from ds_train.tensors.floats import PRECISIONS
from ds_train.tensors.stored import StoredTensor, concatenate, convert_each, zeros

_FP32 = PRECISIONS["fp32"]
_DEFAULT_SUB_GROUP_SIZE = 10**9
_Stage = inert_class("deepspeed.runtime.zero.config", "ZeroStageEnum")
_Address = inert_class("deepspeed.utils.tensor_fragment", "fragment_address")


@dataclass(frozen=True)
class _FlatGroup:
    """The parameters that an optimizer sees as one tensor, with the padding after each."""

    group: int
    names: list[str]
    paddings: list[int]


class Resharding:
    """The files of a checkpoint in another layout. Their tensors are read only as they are written.

    Args:
        source: The checkpoint.
        stage: The new ZeRO stage.
        world: The new world size.
        config: The DeepSpeed configuration that will load the result. A few of its keys move tensors.

    Raises:
        UserError: The optimizer's state is missing, or the new stage cannot hold it.
    """

    def __init__(self, source: ZeroCheckpoint, stage: int, world: int, config: dict[str, Any]) -> None:
        self.source = source
        self.stage = stage
        self.world = world
        self.config = copy.deepcopy(config)
        self.zero = {**(config.get("zero_optimization") or {}), "stage": stage}
        self.config["zero_optimization"] = self.zero
        if world != source.world:  # These two follow from the world size.
            self.config.pop("train_batch_size", None)
            self.config.pop("gradient_accumulation_steps", None)
        self.states = source.optimizer
        self._refuse_unfit()
        self.masters = {name: source.weights[name].astype(_FP32) for name in self.states}
        self.flats = [
            flat for index, group in enumerate(source.groups) for flat in self._flatten(index, group)
        ]

    def _refuse_unfit(self) -> None:
        """Raise UserError if the optimizer's state cannot be laid out for the new stage."""
        source = self.source
        if not self.states:
            raise UserError(f"{source.folder}: holds no optimizer state, so export it instead")
        if any(source.working[name].dtype != source.dtype for name in self.states if name in source.working):
            raise UserError(f"{source.folder}: cannot reshard trained parameters of several types")
        for group in source.groups:
            if "lr" not in group.options:
                raise UserError(f"{source.folder}: elastic_checkpoint left out the optimizer's settings")
            steps = {name: state.step if state.moments else 0 for name, state in group.parameters.items()}
            if len(set(steps.values())) > 1 and self.stage:
                behind = min(steps, key=steps.__getitem__)
                raise UserError(
                    f"{source.folder}: {behind} has taken {steps[behind]} steps and others in its group "
                    f"{max(steps.values())}, but stage {self.stage} keeps one count per group"
                )

    def _flatten(self, index: int, group: Group) -> Iterator[_FlatGroup]:
        """Yield the flat tensors that the new stage makes of a group: one, or stage 3's sub-groups."""
        names = list(group.parameters)
        if self.stage == 3:
            limit = self.zero.get("sub_group_size", _DEFAULT_SUB_GROUP_SIZE)
            first = size = 0
            for last, name in enumerate(names, 1):
                size += self._part_length(self.masters[name])
                if size >= float(limit) or last == len(names):
                    yield _FlatGroup(index, names[first:last], [0] * (last - first))
                    first = last
                    size = 0
            return
        # Stage 0 and BF16_Optimizer ignore the keys that reorder or align parameters.
        zero = self.zero if self.stage and not self._has_bf16_optimizer else {}
        if zero.get("round_robin_gradients"):
            names = round_robin(names, self.world)
        alignment = 16 // self.source.dtype.itemsize if zero.get("parameter_alignment") else 1
        yield _FlatGroup(index, names, [-self.masters[name].size % alignment for name in names[:-1]] + [0])

    @property
    def _has_bf16_optimizer(self) -> bool:
        """Whether DeepSpeed will load the result into its BF16_Optimizer."""
        accumulates_in_fp32 = (self.config.get("data_types") or {}).get("grad_accum_dtype") == "fp32"
        offloads = (self.zero.get("offload_optimizer") or {}).get("device", "none") != "none"
        return self.stage == 1 and self._is_bf16 and accumulates_in_fp32 and not offloads

    @property
    def _is_bf16(self) -> bool:
        return self.source.dtype == PRECISIONS["bf16"]

    def files(self) -> dict[str, Callable[[], dict[str, Any]]]:
        """Return each file's name, with a function that gives its content."""
        contents: dict[str, Callable[[], dict[str, Any]]] = {}
        for rank in range(self.world if self.stage else 0):
            contents[files.optimizer_file(rank, bf16=self._is_bf16)] = partial(self._optimizer_file, rank)
            if self.stage == 3:
                contents[files.model_file(rank)] = partial(self._model_file, rank)
        if self.stage < 3:
            contents[files.SHARED_MODEL_FILE] = partial(self._model_file, 0)
        return contents

    def _optimizer_file(self, rank: int) -> dict[str, Any]:
        """Return the content of a rank's optimizer file."""
        shard = self._stage_3(rank) if self.stage == 3 else self._stage_1_or_2(rank)
        shard |= {"zero_stage": _Stage(self.stage), "overflow": False, **loss_scale.for_zero(self.source)}
        return {"optimizer_state_dict": shard, "ds_config": self.config, "ds_version": self._version}

    @property
    def _version(self) -> str:
        return self.source.model.get("ds_version", "")

    def _model_file(self, rank: int) -> dict[str, Any]:
        """Return the content of a rank's model file, with trained weights in the working precision."""
        source = self.source
        rounded = {source.weights[name] for name in self.states}
        weights = convert_each(
            source.weights, lambda tensor: tensor.astype(source.dtype) if tensor in rounded else tensor
        )
        parameters = [name for name in weights if name not in source.buffers]
        frozen = [name for name in parameters if name not in self.states and name not in source.ties]
        fragments = {
            name: self._part(weights[name], rank) if self.stage == 3 else weights[name] for name in frozen
        }
        if self.stage == 3:
            weights |= {name: zeros(0, weights[name].dtype) for name in parameters}
        module = copy.copy(source.model["module"])  # It may hold extra state, and versions as an attribute.
        module.update(weights)
        model = source.model | {
            "module": module,
            "optimizer": None if self.stage else self._stage_0(),
            "param_shapes": [self._shapes(flat.names) for flat in self.flats] if self.stage else None,
            "shared_params": source.ties if self.stage else None,
            "frozen_param_shapes": self._shapes(frozen) if frozen and self.stage > 1 else None,
            "frozen_param_fragments": OrderedDict(fragments) if frozen and self.stage > 1 else None,
            "dp_world_size": self.world,
            "ds_config": self.config,
        }
        return model if self.stage else model | {"parameter_names": [flat.names for flat in self.flats]}

    def _shapes(self, names: list[str]) -> dict[str, Size]:
        return OrderedDict((name, Size(self.source.weights[name].shape)) for name in names)

    def _optimizer_state(
        self, flats: list[_FlatGroup], lay_out: Callable[[_FlatGroup, dict[str, StoredTensor]], Any]
    ) -> Any:
        """Build a torch optimizer's state dict, with one parameter for each of `flats`.

        Args:
            flats: The parameters that the optimizer sees as one tensor each.
            lay_out: Makes that tensor from a moment of each of its parameters, given by name.
        """
        state = {}
        for index, flat in enumerate(flats):
            states = {name: self.states[name] for name in flat.names}
            first = states[flat.names[0]]
            moments = {
                key: lay_out(flat, {name: states[name].moments[key] for name in states})
                for key in first.moments
            }
            # Copies, or the tensors would share one step count, and each would advance it.
            saved = {key: copy.copy(value) for key, value in first.scalars.items()} | moments
            if saved:
                state[index] = saved
        groups = [
            group.options | {"params": [index for index, flat in enumerate(flats) if flat.group == position]}
            for position, group in enumerate(self.source.groups)
        ]
        return {"state": state, "param_groups": groups}

    def _stage_0(self) -> dict[str, Any]:
        """Return stage 0's optimizer state dict, which in 16 bits also has masters and the loss scale."""
        single = [_FlatGroup(flat.group, [name], [0]) for flat in self.flats for name in flat.names]
        plain = self._optimizer_state(single, lambda flat, tensors: tensors[flat.names[0]])
        if self.source.dtype == _FP32:
            return plain
        wrapper = {**loss_scale.for_stage_0(self.source), "clip_grad": self._clip}
        if not self._has_fused_adam:
            masters = [[self.masters[name] for name in flat.names] for flat in self.flats]
            return wrapper | {"optimizer_state_dict": plain, "fp32_groups": masters}
        return wrapper | {
            "optimizer_state_dict": self._optimizer_state(self.flats, _end_to_end),
            "fp32_groups_flat": [_end_to_end(flat, self.masters) for flat in self.flats],
        }

    @property
    def _has_fused_adam(self) -> bool:
        """Whether the optimizer is DeepSpeed's or Apex's Adam, which stage 0 gives flat groups."""
        return "bias_correction" in self.source.groups[0].options

    @property
    def _clip(self) -> float:
        return self.source.shard.get("clip_grad", self.config.get("gradient_clipping", 1.0))

    def _stage_1_or_2(self, rank: int) -> dict[str, Any]:
        """Return a rank's optimizer shard: one contiguous partition of each flat group."""

        def partition(flat: _FlatGroup, tensors: dict[str, StoredTensor]) -> StoredTensor:
            whole = _end_to_end(flat, tensors)
            length = self._partition_length(flat)
            return _padded(whole, length * self.world).part(rank * length, length)

        # Unlike the moments, the masters are saved without the padding at their end.
        masters = []
        paddings = []
        for flat in self.flats:
            length = self._partition_length(flat)
            filled = int(np.clip(_end_to_end(flat, self.masters).size - rank * length, 0, length))
            masters.append(partition(flat, self.masters).part(0, filled))
            paddings.append(length - filled)
        return {
            "base_optimizer_state": self._optimizer_state(self.flats, partition),
            "single_partition_of_fp32_groups": masters,
            "group_paddings": paddings,
            "param_alignment_paddings": [flat.paddings for flat in self.flats],
            "param_slice_mappings": [self._addresses(flat, rank) for flat in self.flats],
            "partition_count": [self.world] * len(self.flats),
            "clip_grad": self._clip,
            "ds_version": self._version,
        }

    def _partition_length(self, flat: _FlatGroup) -> int:
        """Return the length of each rank's partition of a flat group, which is always even."""
        size = sum(self.masters[name].size for name in flat.names) + sum(flat.paddings)
        return 2 * math.ceil(size / (2 * self.world))

    def _addresses(self, flat: _FlatGroup, rank: int) -> dict[str, Any]:
        """Return where each parameter lies in a rank's partition, as `param_slice_mappings` has it."""
        length = self._partition_length(flat)
        addresses = OrderedDict()
        start = -rank * length
        for name, padding in zip(flat.names, flat.paddings, strict=True):
            first = max(start, 0)
            last = min(start + self.masters[name].size, length)
            if first < last:
                addresses[name] = _Address.__new__(_Address)
                addresses[name].state = {"numel": last - first, "start": first}
            start += self.masters[name].size + padding
        return addresses

    def _stage_3(self, rank: int) -> dict[str, Any]:
        """Return a rank's optimizer shard: an equal part of every parameter."""

        def parts(flat: _FlatGroup, tensors: dict[str, StoredTensor]) -> StoredTensor:
            return concatenate([self._part(tensors[name], rank) for name in flat.names])

        return {
            "optimizer_state_dict": self._optimizer_state(self.flats, parts),
            "fp32_flat_groups": [parts(flat, self.masters) for flat in self.flats],
            "partition_count": self.world,
        }

    def _part_length(self, tensor: StoredTensor) -> int:
        return math.ceil(tensor.size / self.world)

    def _part(self, tensor: StoredTensor, rank: int) -> StoredTensor:
        """Return a rank's part of a parameter at stage 3, padded with zeros."""
        length = self._part_length(tensor)
        return _padded(tensor, length * self.world).part(rank * length, length)


def _padded(tensor: StoredTensor, size: int) -> StoredTensor:
    return concatenate([tensor, zeros(size - tensor.size, tensor.dtype)])


def _end_to_end(flat: _FlatGroup, tensors: dict[str, StoredTensor]) -> StoredTensor:
    """Join the tensors of a flat group's parameters, each with its padding."""
    pairs = zip(flat.names, flat.paddings, strict=True)
    return concatenate([_padded(tensors[name], tensors[name].size + padding) for name, padding in pairs])
