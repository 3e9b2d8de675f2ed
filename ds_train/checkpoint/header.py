"""What ds-train adds to a checkpoint or export: a header with checksums, the recipe and the assets."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zlib_ng.zlib_ng import crc32

from data_tools.errors import UserError
from data_tools.files import check_format, naming, read_settings, write_atomically
from ds_train.checkpoint.checksums import Checksum, checksum_of

HEADER, RECIPE, ASSETS = "ds-train.json", "recipe.yaml", "assets"
# A run folder has a recipe and assets too, beside a header of its own.
RUN_HEADER = "run.json"
CHECKPOINT_FORMAT, EXPORT_FORMAT = "ds-train checkpoint", "ds-train export"
VERSIONS = {CHECKPOINT_FORMAT: 1, EXPORT_FORMAT: 1}


class DamagedHeader(UserError):
    """Unlike a header from a newer release, this is a reason to use an earlier checkpoint."""


def read_header(folder: Path) -> dict[str, Any]:
    path = folder / HEADER
    try:
        header = read_settings(path)
    except FileNotFoundError:
        raise DamagedHeader(f"{path}: missing") from None
    except UserError as error:
        raise DamagedHeader(f"{path}: damaged: {str(error).removeprefix(f'{path}: ')}") from None
    kind = header.get("format")
    if not isinstance(kind, str) or kind not in VERSIONS or not isinstance(header.get("version"), int):
        raise DamagedHeader(f"{path}: damaged: it has no format and version")
    check_format(header, kind, VERSIONS[kind], path)
    if "crc32" in header and header.pop("crc32") != _crc(header):
        raise DamagedHeader(f"{path}: damaged: it does not match its checksum")
    return header


def write_header(folder: Path, kind: str, facts: Mapping[str, Any], durable: bool = True) -> None:
    """Flushing even this small file waits for whatever else the disk has been given."""
    header = {**facts, "format": kind, "version": VERSIONS[kind]}
    text = json.dumps({**header, "crc32": _crc(header)}, indent=1) + "\n"
    if durable:
        write_atomically(folder / HEADER, text)
        return
    with naming(folder / HEADER):
        (folder / HEADER).write_text(text)


def _crc(header: Mapping[str, Any]) -> int:
    return crc32(json.dumps(header, sort_keys=True).encode())


def copy_description(source: Path, folder: Path) -> None:
    """With the recipe and assets, `folder` stands alone."""
    with naming(folder / RECIPE):
        shutil.copyfile(source / RECIPE, folder / RECIPE)
    copy_assets(source / ASSETS, folder / ASSETS)


def copy_assets(source: Path, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for path in sorted(source.rglob("*")):
        target = folder / path.relative_to(source)
        if path.is_dir():
            target.mkdir()
        else:
            with naming(target):
                shutil.copyfile(path, target)


def list_files(folder: Path, known: Mapping[str, Checksum]) -> dict[str, Checksum]:
    """`known` has the checksums of the large files, taken as they were written."""
    paths = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    others = {name: checksum_of(path) for name, path in paths.items() if name not in known}
    return dict(sorted({**known, **others}.items()))
