"""Find the files of a ZeRO checkpoint, and refuse the layouts that are not ZeRO's."""

import re
import resource
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from data_tools.errors import UserError
from data_tools.util.torch_files import Checker, at_once
from ds_train.tensors.formats.torch_reader import TorchFile

SHARED_MODEL_FILE = "mp_rank_00_model_states.pt"
_RANK_FILE = re.compile(r"(bf16_)?zero_pp_rank_(\d+)_mp_rank_00_(model|optim)_states\.pt")
# Files that give away a layout that cannot be converted, in the order in which they decide.
_OTHER_LAYOUTS = {
    r"expp_rank_.*|(layer_\d+_)?expert_\d+_.*": "expert parallel",
    r"layer_\d+-model.*": "pipeline parallel",
    r".*mp_rank_(?!00_)\d+_.*": "tensor parallel",
    r"zero": "universal",
    r"offloaded_tensors": "NVMe offload",
}


def model_file(rank: int) -> str:
    """Return the name of a rank's model file. Only stage 3 has one for each rank."""
    return f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt"


def optimizer_file(rank: int, *, bf16: bool) -> str:
    """Return the name of the file with a rank's shard of the optimizer."""
    return f"{'bf16_' if bf16 else ''}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"


def holds_zero_files(folder: Path) -> bool:
    """Whether a folder holds any file of a DeepSpeed checkpoint."""
    return any(folder.glob("*mp_rank_*_states.pt"))


class ZeroFiles:
    """The files of the checkpoint in a folder, each opened when it is first needed.

    As long as any one file can be read, this knows which others there should be.

    Raises:
        UserError: The checkpoint is tensor, pipeline or expert parallel, or has another unsupported layout.
    """

    def __init__(self, folder: Path, checker: Checker = at_once) -> None:
        self.folder = folder
        self._checker = checker
        self._opened: dict[str, TorchFile] = {}
        names = self._list()
        for pattern, layout in _OTHER_LAYOUTS.items():
            for name in names:
                if re.fullmatch(pattern, name):
                    raise self._unsupported(layout, f"it holds {name}")
        self._models = [name for name in names if _RANK_FILE.fullmatch(name) and "_model_" in name]
        self._shards = [name for name in names if _RANK_FILE.fullmatch(name) and "_optim_" in name]
        self._bf16 = any(name.startswith("bf16_") for name in self._shards)
        if self._bf16 and not all(name.startswith("bf16_") for name in self._shards):
            raise UserError(f"{folder}: mixes bf16_ optimizer files with others, so two saves have met there")
        self._refuse_parallel_model()
        _allow_open_files()

    def _list(self) -> list[str]:
        return sorted(path.name for path in self.folder.iterdir())

    def _unsupported(self, layout: str, sign: str) -> UserError:
        return UserError(
            f"{self.folder}: cannot convert this {layout} checkpoint ({sign}); only ZeRO can be read"
        )

    def _refuse_parallel_model(self) -> None:
        """Refuse model parallelism by what the model's file says, in case the other files are lost."""
        model = self._any_model
        degrees = model.get("checkpoint_parallel_dimensions") or {"tp_degree": model.get("mp_world_size", 1)}
        if model.get("num_experts") or model.get("ds_autoep_layers") or model.get("autoep_layers"):
            raise self._unsupported("expert parallel", "its model has experts")
        if degrees.get("pp_degree", 1) > 1 or model.get("module", {}) is None:
            raise self._unsupported("pipeline parallel", "its layers are stored apart")
        if degrees.get("tp_degree", 1) > 1:
            raise self._unsupported("tensor parallel", f"its model is split {degrees['tp_degree']} ways")

    def open(self, name: str) -> TorchFile:
        """Open one of the checkpoint's files, or raise UserError if it is missing or damaged."""
        if name not in self._opened:
            if not (self.folder / name).is_file():
                raise UserError(f"{self.folder / name}: missing")
            file = TorchFile(self.folder / name, self._checker)
            if not isinstance(file.content, dict):
                raise UserError(f"{file.path}: not a file of a DeepSpeed checkpoint")
            self._opened[name] = file
        return self._opened[name]

    def _first_readable(self, names: list[str]) -> dict[str, Any]:
        """Return the content of the first of these files that opens, or nothing."""
        for name in names:
            with suppress(UserError):
                return self.open(name).content
        return {}

    @cached_property
    def _any_model(self) -> dict[str, Any]:
        return self._first_readable([SHARED_MODEL_FILE, *self._models])

    @cached_property
    def _any_shard(self) -> dict[str, Any]:
        return self._first_readable(self._shards).get("optimizer_state_dict") or {}

    @property
    def world(self) -> int:
        """The number of ranks that saved the checkpoint."""
        counts = self._any_shard.get("partition_count") or self._any_model.get("dp_world_size") or 1
        return max(counts) if isinstance(counts, list) else counts

    @property
    def model_files(self) -> list[str]:
        """The names that the model's files should have: one for each rank at stage 3, and otherwise one."""
        if self._models or "fp32_flat_groups" in self._any_shard:
            return [model_file(rank) for rank in range(self.world)]
        return [SHARED_MODEL_FILE]

    @property
    def optimizer_files(self) -> list[str]:
        """The names that the optimizer's files should have. Stage 0 keeps it in the model's file."""
        if not self._shards and not self._any_model.get("param_shapes"):
            return []
        return [optimizer_file(rank, bf16=self._bf16) for rank in range(self.world)]


def _allow_open_files() -> None:
    """Raise the limit on open files: each mapped file stays open, and a large job writes thousands."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
