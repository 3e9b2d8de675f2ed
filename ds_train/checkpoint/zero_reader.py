"""Present a ZeRO checkpoint of any stage and world size as whole tensors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from data_tools.errors import UserError
from ds_train.checkpoint.torch_file import load_torch_file
from ds_train.tensors import StoredTensor, concatenate

_MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class AdamState:
    step: int
    moments: dict[str, StoredTensor]


@dataclass(frozen=True)
class _Slice:
    """One rank's stretch of one parameter, within that rank's flat tensors."""

    master: StoredTensor
    adam: dict[str, StoredTensor]
    start: int
    size: int


class ZeroCheckpoint:
    """`weights` has fp32 masters, frozen and tied parameters, and buffers. `adam` has the trained ones."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.weights: dict[str, StoredTensor] = {}
        self.adam: dict[str, AdamState] = {}
        try:
            self._read()
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise UserError(f"{folder}: its files do not form a ZeRO checkpoint ({error!r})") from None

    def _read(self) -> None:
        partitioned = any(self.folder.glob("zero_pp_rank_*_model_states.pt"))
        model = self._load(
            "zero_pp_rank_0_mp_rank_00_model_states.pt" if partitioned else "mp_rank_00_model_states.pt"
        )
        self.weights.update(model["module"])
        if model["param_shapes"] is None:
            self._read_stage_0(model)
            return
        ranks = range(model["dp_world_size"])
        prefix = "bf16_" if any(self.folder.glob("bf16_*")) else ""
        shards = [
            self._load(f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")["optimizer_state_dict"]
            for rank in ranks
        ]
        if partitioned:
            self._read_stage_3(model["param_shapes"], shards)
            self._read_frozen_fragments(model, ranks)
        else:
            self._read_stage_1_or_2(model["param_shapes"], shards)
        for alias, name in model["shared_params"].items():
            self.weights[alias] = self.weights[name]

    def _load(self, name: str) -> Any:
        if not (self.folder / name).is_file():
            raise UserError(f"{self.folder / name}: this file of the checkpoint is missing")
        return load_torch_file(self.folder / name)

    def _read_stage_0(self, model: dict[str, Any]) -> None:
        optimizer = model["optimizer"]
        for names, group in zip(model["parameter_names"], optimizer["param_groups"], strict=True):
            for name, position in zip(names, group["params"], strict=True):
                weight = self.weights[name]
                self._add(name, weight.shape, [_Slice(weight, optimizer["state"][position], 0, weight.size)])

    def _read_stage_1_or_2(self, groups: list[dict[str, Any]], shards: list[dict[str, Any]]) -> None:
        """Each group is flattened and then split, so a rank holds a few parameters, some of them in part."""
        for group, shapes in enumerate(groups):
            for name, shape in shapes.items():
                slices = []
                for shard in shards:
                    if (address := shard["param_slice_mappings"][group].get(name)) is not None:
                        master = shard["single_partition_of_fp32_groups"][group]
                        adam = shard["base_optimizer_state"]["state"][group]
                        slices.append(_Slice(master, adam, address.state["start"], address.state["numel"]))
                self._add(name, shape, slices)

    def _read_stage_3(self, groups: list[dict[str, Any]], shards: list[dict[str, Any]]) -> None:
        """Each parameter is padded and then split, so a rank holds an equal part of all of them."""
        for group, shapes in enumerate(groups):
            flats = [
                (shard["fp32_flat_groups"][group], shard["optimizer_state_dict"]["state"][group])
                for shard in shards
            ]
            start = 0
            for name, shape in shapes.items():
                size = math.ceil(math.prod(shape) / len(shards))
                self._add(name, shape, [_Slice(master, adam, start, size) for master, adam in flats])
                start += size

    def _read_frozen_fragments(self, model: dict[str, Any], ranks: range) -> None:
        if shapes := model["frozen_param_shapes"]:
            files = [self._load(f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt") for rank in ranks]
            for name, shape in shapes.items():
                self.weights[name] = concatenate(
                    [file["frozen_param_fragments"][name] for file in files], shape
                )

    def _add(self, name: str, shape: tuple[int, ...], slices: Sequence[_Slice]) -> None:
        self.weights[name] = concatenate([part.master.part(part.start, part.size) for part in slices], shape)
        moments = {
            key: concatenate([part.adam[key].part(part.start, part.size) for part in slices], shape)
            for key in _MOMENTS
        }
        self.adam[name] = AdamState(int(slices[0].adam["step"].whole()), moments)
