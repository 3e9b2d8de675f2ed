"""Find the model that a path or URL means: a run, any DeepSpeed checkpoint, an export or a weights file."""

import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from data_tools.errors import UserError
from data_tools.storage.location import Location, locate
from data_tools.storage.remote import Url
from data_tools.util.files import text_lines
from data_tools.util.torch_files import Checker, at_once
from ds_train.checkpoint.header import ASSETS, CHECKPOINT_FORMAT, HEADER, RECIPE, read_header
from ds_train.checkpoint.holds import Hold
from ds_train.checkpoint.zero.files import holds_zero_files
from ds_train.checkpoint.zero.reader import ZeroCheckpoint
from ds_train.tensors.formats.weight_files import open_tensors, weights_in
from ds_train.tensors.stored import StoredTensor

CHECKPOINTS = "checkpoints"
LATEST = "latest"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
# The names that DeepSpeed and the transformers Trainer give.
_OTHERS_NAMES = r"(?:global_step|checkpoint-)(\d+)"
OUR_NAMES = r"step-(\d+)"
# A live run may prune its latest checkpoint between the listing and the opening.
_ATTEMPTS = 4


@dataclass(frozen=True)
class SavedModel:
    """A checkpoint, an export, a model folder or a weights file."""

    path: Path
    # Empty unless ds-train or ds-ckpt wrote it.
    header: dict[str, Any] = field(default_factory=dict)
    # Keeps a live run from pruning the checkpoint.
    hold: Hold | None = field(default=None, compare=False, repr=False)

    @classmethod
    def open(cls, folder: Path) -> "SavedModel":
        """Open exactly this checkpoint or export of ours, without protecting it from pruning."""
        return cls(folder, read_header(folder))

    @classmethod
    def find(cls, place: Location) -> "SavedModel":
        """Open the model that a path or URL leads to. Its run does not prune it while the result is in use.

        A folder of checkpoints means its latest. A file such as `latest` means the one that it names.
        A model at a URL is downloaded first, unless that has been done before.
        """
        path = as_location(place)
        if isinstance(path, Url):
            from ds_train.checkpoint.remote.downloads import (
                download_model,
                usual_cache,
            )  # Builds on this file.

            path = download_model(path, usual_cache())
        for _ in range(_ATTEMPTS - 1):
            with suppress(UserError, FileNotFoundError):
                return cls._find(path).held()
        return cls._find(path).held()

    def held(self) -> "SavedModel":
        """Return this model with a hold on it, if it is a checkpoint that a run could prune."""
        if not (self.header and self.is_checkpoint):
            return self
        if not self.has_recipe and self.path.is_dir():
            return self  # It is damaged, which `verify` will say.
        return replace(self, hold=Hold(self.path))

    @classmethod
    def _find(cls, path: Path) -> "SavedModel":
        """Find the model that a path means, trying the most specific reading first."""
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
        numbered = ours or _numbered(path, _OTHERS_NAMES)
        if numbered:
            return cls._find(numbered[-1])
        if weights_in(path):
            return cls(path)
        tags = [folder for folder in path.glob("*/") if holds_zero_files(folder)]
        if tags:
            raise UserError(f"{path}: has no `latest` file; name a checkpoint in it, such as {max(tags)}")
        raise UserError(f"{path}: not a checkpoint or export, nor a run that has saved one")

    @classmethod
    def _find_by_file(cls, path: Path) -> "SavedModel":
        """Follow a file that names a checkpoint or is part of a model, or else take it as weights."""
        if path.name == LATEST or (path.name.startswith("best-") and path.stat().st_size < 256):
            tag = next((line.strip() for _, line in text_lines(path)), "")
            if not tag or not (path.parent / tag).is_dir() or (path.parent / tag).samefile(path.parent):
                raise UserError(f"{path}: names the checkpoint {tag!r}, which is not beside it")
            return cls._find(path.parent / tag)
        is_ours = path == weights_in(path.parent) and (path.parent / HEADER).is_file()
        return cls._find(path.parent) if is_ours or path.match("*mp_rank_*_states.pt") else cls(path)

    @property
    def is_checkpoint(self) -> bool:
        """Whether this is a DeepSpeed checkpoint, and not only weights."""
        if self.header:
            return self.header["format"] == CHECKPOINT_FORMAT
        return self.path.is_dir() and (holds_zero_files(self.path) or not weights_in(self.path))

    @property
    def is_finished(self) -> bool:
        """Whether this checkpoint is its run's end: the last step or an early stop, with its evaluation."""
        state = self.header["state"]
        is_last = state["step"] == self.header.get("total_steps") or state.get("stopped_early")
        return bool(is_last) and not state.get("owes_evaluation")

    @property
    def has_recipe(self) -> bool:
        """Whether ds-train saved a recipe with the model."""
        return bool(self.header) and (self.path / RECIPE).is_file()

    @property
    def recipe(self) -> Path:
        """The path of the saved recipe. Raises UserError if there is none."""
        if self.header.get("adapter"):
            raise UserError(f"{self.path}: holds only adapters, for peft; name the run or its merged export")
        if not self.has_recipe:
            raise UserError(f"{self.path}: has no recipe; `ds-ckpt import` gives published weights one")
        return self.path / RECIPE

    @property
    def assets(self) -> Path:
        """The folder of files that the task needs besides weights, such as a tokenizer."""
        return self.path / ASSETS

    def weights(self, checker: Checker = at_once) -> dict[str, StoredTensor]:
        """Open the model's state dict. Tied weights are one tensor under several names."""
        if self.is_checkpoint:
            return ZeroCheckpoint(self.path, checker).weights
        if self.header.get("adapter"):
            return open_tensors(self.path / ADAPTER_WEIGHTS)
        file = self.path if self.path.is_file() else weights_in(self.path)
        if not file:
            raise UserError(f"{self.path}: its weights file is missing")
        tensors = open_tensors(file)
        if not tensors:
            raise UserError(f"{file}: holds no tensors by name")
        # An export for from_pretrained leaves out a wrapper's prefix, and the further names of a tensor.
        for alias, name in self.header.get("tied", {}).items():
            if name in tensors:
                tensors[alias] = tensors[name]
        prefix = self.header.get("prefix", "")
        return {prefix + name: tensor for name, tensor in tensors.items()}


def as_location(place: Location) -> Location:
    """Recognise a URL that has lost a slash by being passed as a `Path`, as commands' arguments are."""
    url = re.fullmatch(r"([A-Za-z][\w+.-]+):/(.*)", str(place))
    if isinstance(place, Url) or not url or place.exists():
        return place
    protocol, rest = url.groups()
    return locate(f"file:///{rest}" if protocol.lower() == "file" else f"{protocol}://{rest}")


def require_local(path: Path, remedy: str) -> None:
    """Raise UserError if a path is really a URL, for which a folder named `s3:` would otherwise be made."""
    location = as_location(path)
    if isinstance(location, Url):
        raise UserError(f"{location}: is a URL; {remedy}")


def checkpoint_name(step: int) -> str:
    """Return the name of the folder in which a run saves this step."""
    return f"step-{step:08d}"


def saved_checkpoints(folder: Path) -> list[Path]:
    """List the checkpoints in a run's `checkpoints/`, oldest first. All of them are whole."""
    return [path for path in _numbered(folder, OUR_NAMES) if not _is_pruned(path)]


def _is_pruned(folder: Path) -> bool:
    """Whether a checkpoint's folder has been pruned, so that only a user's own files are left in it."""
    has_description = (folder / HEADER).exists() or (folder / RECIPE).exists()
    return not (
        has_description or holds_zero_files(folder) or (folder / LATEST).exists() or weights_in(folder)
    )


def _numbered(folder: Path, pattern: str) -> list[Path]:
    """List the subfolders whose names match `pattern`, in the order of the number that it captures."""
    matches = (re.fullmatch(pattern, path.name) for path in folder.glob("*/"))
    return [folder / name for _, name in sorted((int(match[1]), match[0]) for match in matches if match)]
