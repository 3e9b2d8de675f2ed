"""Put finished datasets in place, all or nothing. `data_tools.shards.pending` says how readers see it."""

import os
import re
import uuid
from collections.abc import Sequence
from pathlib import Path

from data_tools.shards import index, manifest
from data_tools.shards.manifest import UNFINISHED, Manifest
from data_tools.shards.pending import PENDING, Pending
from data_tools.storage.location import Location, names_in
from data_tools.util.files import sync, write_atomically

SKIPPED = "skipped.jsonl"
_SHARD = re.compile(r"shard-\d{6,}\.tar")
_MARKER = re.compile(r"\.committed-[0-9a-f]{32}")


def own_files(dataset: Manifest | None) -> set[str]:
    """Return the files that were written with a manifest. No other file is ever replaced or removed."""
    if dataset is None:
        return set()
    names = {index.ROWS, index.MEMBERS}
    if any(file.name == index.PAGES for file in dataset.index):
        names.add(index.PAGES)
    if dataset.skipped:
        names.add(SKIPPED)
    if not dataset.borrows_shards:
        names.update(file.name for file in dataset.shards if _SHARD.fullmatch(file.name))
    return names


def replace_together(datasets: Sequence[tuple[Location, Manifest]]) -> None:
    """Commit these manifests in one step, then move their files into place.

    One dataset is committed by its pending file. Several, which must be in sibling folders, are committed
    together by one marker file beside them.
    """
    parent = datasets[0][0].parent
    marker = parent / f".committed-{uuid.uuid4().hex}" if len(datasets) > 1 else None
    for folder, new_manifest in datasets:
        pending = Pending(new_manifest, _path_from(folder, marker) if marker else "")
        _write_whole(folder / UNFINISHED / PENDING, pending.text())
    if marker:
        marker.write_bytes(b"")
        _sync(parent)
    for folder, new_manifest in datasets:
        _install(folder, new_manifest)
    if marker:
        marker.unlink()


def recover(folder: Location) -> None:
    """Finish a replacement that a killed command had committed, or forget one that it had not."""
    pending = Pending.find(folder)
    if pending and pending.is_committed(folder):
        _install(folder, pending.manifest)
    elif pending:
        (folder / UNFINISHED / PENDING).unlink()


def remove_spent_markers(parent: Location) -> None:
    """Remove the markers in a folder of splits that no split waits on any longer."""
    names = names_in(parent)
    for marker in filter(_MARKER.fullmatch, names):
        splits = (Pending.find(parent / name) for name in names if not name.startswith("."))
        if not any(pending and pending.marker.endswith(marker) for pending in splits):
            (parent / marker).unlink()


def _install(folder: Location, new_manifest: Manifest) -> None:
    """Move a committed dataset's files into place, and remove those of the old one.

    This can be repeated after a kill at any point. The old manifest goes last, as it lists what to remove.
    """
    work = folder / UNFINISHED
    kept = own_files(new_manifest)
    for name in sorted((own_files(Manifest.find(folder)) - kept).intersection(names_in(folder))):
        (folder / name).unlink()
    for name in sorted(kept.intersection(names_in(work))):
        (work / name).replace(folder / name)  # type: ignore[arg-type]
    _sync(folder)
    _write_whole(folder / manifest.NAME, new_manifest.text())
    (work / PENDING).unlink()
    _sync(work)


def _path_from(folder: Location, marker: Location) -> str:
    """Return the marker's path, relative to a split's folder."""
    if isinstance(folder, Path) and isinstance(marker, Path):
        return os.path.relpath(marker.resolve(), folder.resolve())  # A split may be a link to another disk.
    return f"../{marker.name}"


def _write_whole(path: Location, text: str) -> None:
    """Write a file that appears whole or not at all, as any upload to an object store does."""
    if isinstance(path, Path):
        write_atomically(path, text)
    else:
        path.write_bytes(text.encode())


def _sync(folder: Location) -> None:
    if isinstance(folder, Path):
        sync(folder)
