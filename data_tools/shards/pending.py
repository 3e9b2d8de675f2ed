"""Read a dataset that is complete, but whose files have not all been moved into place.

Many files cannot be replaced in one step. So the writer first *commits*: it puts the new manifest into
`.unfinished/pending.json`. From then on that manifest is the valid one, and each of its files is either still
in `.unfinished` or already in place. The splits of one command commit together: their pending files name one
marker file in the folder above them, and become valid once that exists.
"""

import json
from dataclasses import dataclass
from pathlib import Path

from data_tools.errors import UserError
from data_tools.shards.manifest import MAX_BYTES, UNFINISHED, Manifest
from data_tools.storage.location import Location, read_whole
from data_tools.storage.remote import WEB

PENDING = "pending.json"


@dataclass(frozen=True)
class Pending:
    """The content of `pending.json`: a new manifest, and the marker file that commits it."""

    manifest: Manifest
    # Relative to the dataset's folder. Empty for a dataset that is written alone.
    marker: str

    def text(self) -> str:
        """Return the text of `pending.json`."""
        return json.dumps({"marker": self.marker, "manifest": self.manifest.content()})

    def is_committed(self, folder: Location) -> bool:
        """Return whether this manifest has replaced the old one of the dataset in `folder`."""
        return not self.marker or (folder / self.marker).is_file()

    @classmethod
    def find(cls, folder: Location) -> "Pending | None":
        """Read a dataset's pending manifest, or return None if it has none."""
        path = folder / UNFINISHED / PENDING
        try:
            content = json.loads(read_whole(path, MAX_BYTES))
            return cls(Manifest.parse(content["manifest"], path), str(content["marker"]))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise UserError(f"{path}: damaged manifest: {error}") from None


@dataclass(frozen=True)
class Current:
    """The valid version of a dataset: its committed pending manifest, or else the one in place."""

    folder: Location
    manifest: Manifest
    is_pending: bool

    @classmethod
    def read(cls, folder: Location) -> "Current":
        """Read the valid manifest of the dataset in `folder`."""
        in_place = Manifest.find(folder)
        pending = _pending_for_reader(folder)
        if pending and pending.is_committed(folder):
            return cls(folder, pending.manifest, is_pending=True)
        return cls(folder, in_place or Manifest.read(folder), is_pending=False)

    def folder_of(self, name: str) -> Location:
        """Return the folder that now holds a file that the manifest lists."""
        work = self.folder / UNFINISHED
        is_staged = self.is_pending and "/" not in name and (work / name).is_file()
        return work if is_staged else self.folder


def _pending_for_reader(folder: Location) -> Pending | None:
    """Read the pending manifest, or return None if there is none or it cannot be read.

    A reader may lack the permission to look. Half-moved files then fail their checksums, which is safe.
    """
    if not isinstance(folder, Path):
        if folder.protocol in WEB:
            return None
        folder = folder.impatient()
    try:
        return Pending.find(folder)
    except (UserError, PermissionError):
        return None
