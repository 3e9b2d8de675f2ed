"""Find the model that a path means: a run, any DeepSpeed checkpoint, an export or a weights file."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from data_tools.errors import UserError
from data_tools.files import text_lines
from ds_train.checkpoint.formats.checks import Checker, at_once
from ds_train.checkpoint.formats.weight_files import open_tensors, weights_in
from ds_train.checkpoint.header import ASSETS, CHECKPOINT_FORMAT, HEADER, RECIPE, read_header
from ds_train.checkpoint.zero.files import holds_zero_files
from ds_train.checkpoint.zero.reader import ZeroCheckpoint
from ds_train.tensors import StoredTensor

CHECKPOINTS, LATEST = "checkpoints", "latest"
# The names that DeepSpeed and the transformers Trainer give.
_OTHERS_NAMES = r"(?:global_step|checkpoint-)(\d+)"


@dataclass(frozen=True)
class SavedModel:
    path: Path
    # Empty unless ds-train or ds-ckpt wrote it.
    header: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def open(cls, folder: Path) -> "SavedModel":
        return cls(folder, read_header(folder))

    @classmethod
    def find(cls, path: Path) -> "SavedModel":
        """A folder of checkpoints means its latest. A file such as `latest` means the one that it names."""
        if not path.exists():
            raise UserError(f"{path}: no such run, checkpoint or export")
        if path.is_file():
            return cls._find_by_file(path)
        if (path / HEADER).is_file() or (holds_zero_files(path) and (path / RECIPE).is_file()):
            return cls.open(path)
        if holds_zero_files(path) or (path / "zero").is_dir():
            return cls(path)
        ours = saved_checkpoints(path / CHECKPOINTS) or saved_checkpoints(path)
        if ours and (ours[-1] / RECIPE).is_file():
            return cls.open(ours[-1])
        if (path / LATEST).is_file():
            return cls._find_by_file(path / LATEST)
        if numbered := ours or _numbered(path, _OTHERS_NAMES):
            return cls.find(numbered[-1])
        if weights_in(path):
            return cls(path)
        if tags := sorted(
            folder for folder in path.iterdir() if folder.is_dir() and holds_zero_files(folder)
        ):
            raise UserError(f"{path}: has no `latest` file; name a checkpoint in it, such as {tags[-1]}")
        raise UserError(f"{path}: not a checkpoint or export, nor a run that has saved one")

    @classmethod
    def _find_by_file(cls, path: Path) -> "SavedModel":
        if path.name == LATEST or (path.name.startswith("best-") and path.stat().st_size < 256):
            tag = next((line.strip() for _, line in text_lines(path)), "")
            if not tag or not (path.parent / tag).is_dir() or (path.parent / tag).samefile(path.parent):
                raise UserError(f"{path}: names the checkpoint {tag!r}, which is not beside it")
            return cls.find(path.parent / tag)
        is_ours = path == weights_in(path.parent) and (path.parent / HEADER).is_file()
        return cls.find(path.parent) if is_ours or path.match("*mp_rank_*_states.pt") else cls(path)

    @property
    def is_checkpoint(self) -> bool:
        if self.header:
            return self.header["format"] == CHECKPOINT_FORMAT
        return self.path.is_dir() and not (weights_in(self.path) and not holds_zero_files(self.path))

    @property
    def has_recipe(self) -> bool:
        return bool(self.header) and (self.path / RECIPE).is_file()

    @property
    def recipe(self) -> Path:
        if not self.has_recipe:
            raise UserError(f"{self.path}: has no recipe; `ds-ckpt import` gives published weights one")
        return self.path / RECIPE

    @property
    def assets(self) -> Path:
        return self.path / ASSETS

    def weights(self, checker: Checker = at_once) -> dict[str, StoredTensor]:
        if self.is_checkpoint:
            return ZeroCheckpoint(self.path, checker).weights
        if not (file := self.path if self.path.is_file() else weights_in(self.path)):
            raise UserError(f"{self.path}: its weights file is missing")
        if not (tensors := open_tensors(file)):
            raise UserError(f"{file}: holds no tensors by name")
        return tensors


def checkpoint_name(step: int) -> str:
    return f"step-{step:08d}"


def saved_checkpoints(folder: Path) -> list[Path]:
    """A run's checkpoints, oldest first. One gets this name only once it is whole."""
    return _numbered(folder, r"step-(\d+)")


def _numbered(folder: Path, pattern: str) -> list[Path]:
    matches = (re.fullmatch(pattern, path.name) for path in folder.glob("*/"))
    return [folder / name for _, name in sorted((int(match[1]), match[0]) for match in matches if match)]
