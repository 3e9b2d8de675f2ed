"""Checkpoint and export folders. Both hold a header, the recipe, the engine's assets and weights."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from data_tools.errors import UserError
from data_tools.files import check_format, read_settings
from ds_train.checkpoint.tensor_files import open_tensors
from ds_train.checkpoint.zero_reader import ZeroCheckpoint
from ds_train.tensors import StoredTensor

HEADER, RECIPE, ASSETS, WEIGHTS = "ds-train.json", "recipe.yaml", "assets", "model.safetensors"
CHECKPOINTS, LATEST = "checkpoints", "latest"
CHECKPOINT_FORMAT, EXPORT_FORMAT = "ds-train checkpoint", "ds-train export"
VERSIONS = {CHECKPOINT_FORMAT: 1, EXPORT_FORMAT: 1}


@dataclass(frozen=True)
class SavedModel:
    path: Path
    header: dict[str, Any]

    @classmethod
    def open(cls, folder: Path) -> "SavedModel":
        header = read_settings(folder / HEADER)
        kind = EXPORT_FORMAT if header.get("format") == EXPORT_FORMAT else CHECKPOINT_FORMAT
        check_format(header, kind, VERSIONS[kind], folder / HEADER)
        return cls(folder, header)

    @classmethod
    def find(cls, path: Path) -> "SavedModel":
        """`path` is an export, a checkpoint, or a run, which means its latest checkpoint."""
        if not path.exists():
            raise UserError(f"{path}: no such run, checkpoint or export")
        folder = path.parent if path.name == WEIGHTS else path
        if (folder / HEADER).is_file():
            return cls.open(folder)
        if found := latest_checkpoint(folder / CHECKPOINTS) or latest_checkpoint(folder):
            return found
        raise UserError(f"{path}: not a ds-train export or checkpoint, nor a run that has saved one")

    @property
    def recipe(self) -> Path:
        return self.path / RECIPE

    @property
    def assets(self) -> Path:
        return self.path / ASSETS

    def weights(self) -> dict[str, StoredTensor]:
        if self.header["format"] == EXPORT_FORMAT:
            return open_tensors(self.path / WEIGHTS)
        return ZeroCheckpoint(self.path).weights


def describe_model(folder: Path, source: Path, kind: str, **facts: Any) -> None:
    """Write the header, and copy the recipe and assets from `source`, so that `folder` stands alone."""
    shutil.copyfile(source / RECIPE, folder / RECIPE)
    shutil.copytree(source / ASSETS, folder / ASSETS)
    header = {"format": kind, "version": VERSIONS[kind], **facts}
    (folder / HEADER).write_text(json.dumps(header, indent=1) + "\n")


def checkpoint_name(step: int) -> str:
    return f"step-{step:08d}"


def saved_checkpoints(folder: Path) -> list[Path]:
    """Oldest first. A checkpoint gets this name only once it is whole."""
    numbered = [path for path in folder.glob("step-*") if path.name.removeprefix("step-").isdecimal()]
    return sorted(numbered, key=lambda path: int(path.name.removeprefix("step-")))


def latest_checkpoint(folder: Path) -> SavedModel | None:
    found = saved_checkpoints(folder)
    return SavedModel.open(found[-1]) if found else None
