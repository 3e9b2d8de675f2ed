"""Read and write what ds-train adds to a checkpoint or export: its header, recipe and assets.

The header, `ds-train.json`, has the run's state and a checksum of every other file.
"""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zlib_ng.zlib_ng import crc32

from data_tools.errors import UserError
from data_tools.util.files import check_format, naming, read_text, write_atomically
from ds_train.checkpoint.saved_secrets import clean_header, copy_recipe
from ds_train.checkpoint.zero.frozen import frozen_file
from ds_train.tensors.checksums import Checksum, checksum_of

HEADER = "ds-train.json"
RECIPE = "recipe.yaml"
ASSETS = "assets"
# A run folder has a recipe and assets too, beside a header of its own.
RUN_HEADER = "run.json"
LOCK_FOLDER = ".lock"
CHECKPOINT_FORMAT = "ds-train checkpoint"
EXPORT_FORMAT = "ds-train export"
# The newest version of each format. Version 2 of a checkpoint has frozen parameters in `frozen/`.
VERSIONS = {CHECKPOINT_FORMAT: 2, EXPORT_FORMAT: 1}
# The first release listed every bad sample in the header, at 35 bytes each.
MAX_HEADER_BYTES = 512 << 20


class DamagedHeader(UserError):
    """A header is missing or damaged, so a run may fall back on an earlier checkpoint.

    A header from a newer release is no reason to do that, and raises a plain UserError.
    """


def read_header(folder: Path) -> dict[str, Any]:
    """Read and check the header of a checkpoint or export.

    Raises:
        DamagedHeader: It is missing, or is not what was written.
        UserError: A newer release wrote it.
    """
    path = folder / HEADER
    try:
        header = read_record(path)
    except FileNotFoundError:
        raise DamagedHeader(f"{path}: missing") from None
    except UserError as error:
        raise DamagedHeader(f"{path}: damaged: {str(error).removeprefix(f'{path}: ')}") from None
    format_name = header.get("format")
    if (
        not isinstance(format_name, str)
        or format_name not in VERSIONS
        or not isinstance(header.get("version"), int)
    ):
        raise DamagedHeader(f"{path}: damaged: it has no format and version")
    check_format(header, format_name, VERSIONS[format_name], path)
    if "crc32" in header and header.pop("crc32") != _crc(header):
        raise DamagedHeader(f"{path}: damaged: it does not match its checksum")
    return clean_header(header, folder / RECIPE)


def read_record(path: Path) -> dict[str, Any]:
    """Read a JSON file of ours that grows with its run, and so may outgrow the limits on settings."""
    try:
        record = json.loads(read_text(path, MAX_HEADER_BYTES))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: invalid JSON: {error}") from None
    if not isinstance(record, dict):
        raise UserError(f"{path}: expected keys and values at the top level")
    return record


def write_header(folder: Path, format_name: str, facts: Mapping[str, Any], *, durable: bool = True) -> None:
    """Write a header, or raise UserError and write nothing if it is too large to be read.

    Args:
        folder: The checkpoint or export.
        format_name: CHECKPOINT_FORMAT or EXPORT_FORMAT.
        facts: Values that JSON can hold.
        durable: Whether to flush it, which waits for whatever else the disk has been given.
    """
    # Whatever an older release can read keeps its version.
    version = 2 if frozen_file(0) in facts.get("files", ()) else 1
    # The checksum is of what a reader will see: JSON turns every key into text, which sorts differently.
    header = json.loads(json.dumps({**facts, "format": format_name, "version": version}))
    text = json.dumps({**header, "crc32": _crc(header)}, indent=1) + "\n"
    if len(text) > MAX_HEADER_BYTES:
        raise UserError(
            f"{folder / HEADER}: would exceed the {MAX_HEADER_BYTES >> 20} MiB limit for a header"
        )
    if durable:
        write_atomically(folder / HEADER, text)
        return
    with naming(folder / HEADER):
        (folder / HEADER).write_text(text)


def _crc(header: Mapping[str, Any]) -> int:
    return crc32(json.dumps(header, sort_keys=True).encode())


def copy_description(source: Path, folder: Path) -> None:
    """Copy the recipe and the assets, with which `folder` stands alone."""
    copy_recipe(source / RECIPE, folder / RECIPE)
    copy_assets(source / ASSETS, folder / ASSETS)


def copy_assets(source: Path, folder: Path) -> None:
    """Copy the contents of the folder `source` into `folder`, without their permissions.

    A file that `folder` already has is left alone, as it may be a link to another checkpoint's.
    """
    folder.mkdir(exist_ok=True)
    for path in sorted(source.rglob("*")):
        target = folder / path.relative_to(source)
        if path.is_dir():
            target.mkdir(exist_ok=True)
        elif not target.exists():
            with naming(target):
                shutil.copyfile(path, target)


def list_files(folder: Path, known: Mapping[str, Checksum]) -> dict[str, Checksum]:
    """Return the checksum of every file below a folder, by its relative path.

    Args:
        folder: The checkpoint or export.
        known: The checksums of files that need not be read again, as they were taken during writing.
    """
    paths = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    others = {name: checksum_of(path) for name, path in paths.items() if name not in known}
    return dict(sorted({**known, **others}.items()))


def own_files(folder: Path) -> list[Path]:
    """List what was written for a checkpoint or export and is still there, with the header last.

    Only paths that are met in the folder are returned, so a header cannot name a file outside it.
    """
    listed = read_header(folder).get("files", {})
    found = (path for path in sorted(folder.rglob("*")) if path.relative_to(folder).as_posix() in listed)
    return [*(path for path in found if path.is_file()), folder / HEADER]
