"""manifest.json: what a dataset holds. A folder without one is not a finished dataset."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from data_tools.errors import UserError
from data_tools.files import check_format, write_atomically

NAME = "manifest.json"
FORMAT = "ds-shard dataset"
VERSION = 1


@dataclass(frozen=True)
class StoredFile:
    name: str
    bytes: int
    sha256: str


@dataclass
class Manifest:
    samples: int = 0
    records: int = 0
    # Samples by kind, such as stills and clips. Each group is one run of index rows, in this order.
    groups: dict[str, int] = field(default_factory=dict)
    # How many samples have each field.
    fields: dict[str, int] = field(default_factory=dict)
    # Member names without their key, such as "frame000.jpg". The index refers to them by position.
    members: list[str] = field(default_factory=list)
    # Facts about the whole dataset, such as the names of its answers.
    attributes: dict[str, Any] = field(default_factory=dict)
    # What packing left out, by cause.
    skipped: dict[str, int] = field(default_factory=dict)
    shards: list[StoredFile] = field(default_factory=list)
    index: list[StoredFile] = field(default_factory=list)

    @property
    def fingerprint(self) -> str:
        """Identifies the content, wherever the folder is."""
        checksums = "".join(file.sha256 for file in self.shards + self.index)
        return hashlib.sha256(checksums.encode()).hexdigest()[:16]

    def write(self, folder: Path) -> None:
        content = {"format": FORMAT, "version": VERSION, **asdict(self)}
        write_atomically(folder / NAME, json.dumps(content, indent=1) + "\n")

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / NAME
        if not path.is_file():
            raise UserError(f"{folder}: {_why_not_a_dataset(folder)}")
        try:
            content = json.loads(path.read_bytes())
            check_format(content, FORMAT, VERSION, path)
            del content["format"], content["version"]
            for key in ("shards", "index"):
                content[key] = [StoredFile(**file) for file in content[key]]
            return cls(**content)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise UserError(f"{path}: damaged manifest: {error}") from None


def _why_not_a_dataset(folder: Path) -> str:
    if not folder.exists():
        return "no such dataset; make one with `ds-shard pack` or `ds-shard generate`"
    if inner := sorted(str(path.parent) for path in folder.glob(f"*/{NAME}")):
        return f"not a dataset, but it holds these: {', '.join(inner)}"
    return f"not a dataset (no {NAME}); pack it with `ds-shard pack`"
