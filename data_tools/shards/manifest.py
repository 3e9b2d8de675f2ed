"""Read and write `manifest.json`, which says what a dataset holds and marks it as finished."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from data_tools.errors import UserError
from data_tools.shards.index import PAGES, ROWS
from data_tools.storage.checksums import StoredFile
from data_tools.storage.location import Location, read_whole
from data_tools.util.files import check_format

NAME = "manifest.json"
# The subfolder that holds the work of a command that has not finished.
UNFINISHED = ".unfinished"
FORMAT = "ds-shard dataset"
VERSION = 1
MAX_BYTES = 256 << 20
# The attribute of adopted tars with the checksum that their rows would have without key numbers.
ROWS_WITHOUT_KEYS = "rows_without_keys"


@dataclass
class Manifest:
    """A dataset's counts, files and attributes, as `manifest.json` stores them."""

    samples: int = 0
    records: int = 0
    # Samples by kind, such as stills and clips. Each group is one run of index rows, in this order.
    groups: dict[str, int] = field(default_factory=dict)
    # How many samples have each field.
    fields: dict[str, int] = field(default_factory=dict)
    # Member names without their key, such as "frame000.jpg". The index refers to them by position.
    members: list[str] = field(default_factory=list)
    # For tars that another tool wrote: which members give the frames and each field. See mapping.py.
    mapping: dict[str, str] | None = None
    # Facts about the whole dataset, such as the names of its classes.
    attributes: dict[str, Any] = field(default_factory=dict)
    # What was left out, by cause.
    skipped: dict[str, int] = field(default_factory=dict)
    # Whether the shards are someone else's, as they are for adopted tars and for subsets.
    borrows_shards: bool = False
    shards: list[StoredFile] = field(default_factory=list)
    index: list[StoredFile] = field(default_factory=list)

    @property
    def fingerprint(self) -> str:
        """A short hash that identifies the dataset's content, wherever its folder is."""
        # Page checksums and key numbers only speed things up, so the same samples keep their fingerprint.
        tables = {file.name: file.xxh128 for file in self.index if file.name != PAGES}
        if ROWS_WITHOUT_KEYS in self.attributes:
            tables[ROWS] = self.attributes[ROWS_WITHOUT_KEYS]
        checksums = "".join([*(file.xxh128 for file in self.shards), *tables.values()])
        mapping = json.dumps(self.mapping, sort_keys=True)
        return hashlib.sha256((checksums + mapping).encode()).hexdigest()[:16]

    def content(self) -> dict[str, Any]:
        """Return the manifest as plain values, with the format's name and version."""
        return {"format": FORMAT, "version": VERSION, **asdict(self)}

    def text(self) -> str:
        """Return the text of `manifest.json`."""
        return json.dumps(self.content(), indent=1) + "\n"

    @classmethod
    def parse(cls, content: Any, origin: object) -> "Manifest":
        """Build a manifest from what `content` returned. `origin` names the file in errors."""
        try:
            check_format(content, FORMAT, VERSION, origin)
            del content["format"], content["version"]
            for key in ("shards", "index"):
                content[key] = [StoredFile(**file) for file in content[key]]
            return cls(**content)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{origin}: damaged manifest: {error}") from None

    @classmethod
    def find(cls, folder: Location) -> "Manifest | None":
        """Read a folder's manifest, or return None if it has none."""
        path = folder / NAME
        try:
            content = json.loads(read_whole(path if isinstance(path, Path) else path.impatient(), MAX_BYTES))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path}: damaged manifest: {error}") from None
        return cls.parse(content, path)

    @classmethod
    def read(cls, folder: Location) -> "Manifest":
        """Read a folder's manifest, or raise a UserError that says why the folder is not a dataset."""
        found = cls.find(folder)
        if found is None:
            raise UserError(f"{folder}: {_why_not_a_dataset(folder)}")
        return found


def _why_not_a_dataset(folder: Location) -> str:
    """Explain what a folder without a manifest holds, and what to do about it."""
    if not isinstance(folder, Path):
        return f"no finished dataset is there (no {NAME})"
    if not folder.exists():
        return "no such dataset; make one with `ds-shard pack` or `ds-shard generate`"
    if (folder / UNFINISHED).exists() or any(folder.glob(f"*/{UNFINISHED}")):
        return "this dataset is unfinished; run the command that began it again, and it will continue"
    inner = sorted(str(path.parent) for path in folder.glob(f"*/{NAME}"))
    if inner:
        return f"not a dataset, but it holds these: {', '.join(inner)}"
    if folder.suffix == ".tar" or any(folder.glob("*.tar")):
        return f"not a dataset (no {NAME}); adopt WebDataset tars with `ds-shard index`"
    return f"not a dataset (no {NAME}); pack it with `ds-shard pack`"
