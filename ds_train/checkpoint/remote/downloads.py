"""Find the model that a URL means, and download it once."""

import fcntl
import hashlib
import logging
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from data_tools.errors import UserError
from data_tools.storage.location import Location, read_whole
from data_tools.storage.remote import WEB, Url
from ds_train.checkpoint.header import HEADER
from ds_train.checkpoint.holds import excluding_readers
from ds_train.checkpoint.remote.checkpoint import RemoteCheckpoint
from ds_train.checkpoint.remote.files import RemotePath, download, in_parallel
from ds_train.checkpoint.remote.run_copy import whole_checkpoints
from ds_train.checkpoint.saved import CHECKPOINTS, LATEST, OUR_NAMES
from ds_train.util.units import bytes_text

log = logging.getLogger(__name__)

_WEIGHT_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")
# A live run may prune its latest checkpoint during the download.
_ATTEMPTS = 3


def usual_cache() -> Path:
    """Return the folder that keeps the models which commands have downloaded."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ds-train" / "models"


def download_model(url: Url, cache: Path, on_progress: Callable[[], None] = lambda: None) -> Path:
    """Return a local copy of the run's latest checkpoint, the checkpoint, export or weights at a URL.

    A copy is used again for as long as the store's files are unchanged. A new one replaces the earlier
    copies from the same run or URL that nobody is reading.

    Args:
        cache: The folder that keeps the copies.
        on_progress: Is called every few megabytes.
    """
    place = RemotePath.of(url)
    for _ in range(_ATTEMPTS - 1):
        with suppress(FileNotFoundError):
            return _download(place, cache, on_progress)
    try:
        return _download(place, cache, on_progress)
    except FileNotFoundError as error:
        raise UserError(f"{error.filename}: missing") from None


@contextmanager
def fresh_copy(place: Location) -> Iterator[Path]:
    """Download a model for the length of a block, even if it is cached. A local path is given as it is.

    Damage in a store need not change a file's size or time, so a cached copy says nothing of it.
    """
    if not isinstance(place, Url):
        yield place
        return
    usual_cache().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="verify-", dir=usual_cache()) as scratch:
        yield download_model(place, Path(scratch))


def _download(url: RemotePath, cache: Path, on_progress: Callable[[], None]) -> Path:
    """Make one try at `download_model`."""
    folder, names = _find(RemotePath.of(url.impatient()))
    folder = RemotePath.of(folder, url.options)
    ours = RemoteCheckpoint.open(folder) if names == [HEADER] else None
    names = [*names, *(ours.files if ours else ())]
    stamps = dict(zip(names, in_parallel(lambda name: _stamp(folder / name), names, threads=16), strict=True))
    is_one_file = names == [url.name]
    source = url if is_one_file else folder

    family = cache / _digest(source.parent if re.fullmatch(OUR_NAMES, source.name) else source)
    copy = family / _digest(source, stamps, ours and ours.header_bytes)
    name = folder.name.lstrip(".") or "model"
    with _locked(family):
        if not copy.is_dir():
            sizes = {file: int(stamp.get("size") or 0) for file, stamp in stamps.items()}
            log.info("downloading %s (%s) to %s", source, bytes_text(sum(sizes.values())), copy / name)
            _delete_unused(family)
            scratch = family / ".partial"
            try:
                if ours:
                    ours.download(scratch / name, on_progress)
                else:
                    download(folder, sizes, scratch / name, on_progress)
                scratch.rename(copy)
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
    return copy / name / url.name if is_one_file else copy / name


def _find(url: RemotePath) -> tuple[RemotePath, list[str]]:
    """Return the folder of the model that a URL means, and its files: only the header, if it has ours."""
    if url.name.lower().endswith(_WEIGHT_SUFFIXES) and url.is_file():
        return url / "..", [url.name]
    if (url.name == LATEST or url.name.startswith("best-")) and url.is_file():
        return _find(_named_by(url))
    if (url / HEADER).is_file():
        return url, [HEADER]
    can_list = url.protocol not in WEB
    for checkpoints in (url / CHECKPOINTS, url):
        latest = next(whole_checkpoints(checkpoints), None) if can_list else None
        if latest:
            return latest.folder, [HEADER]
        if (checkpoints / LATEST).is_file():
            return _find(_named_by(checkpoints / LATEST))
    names = url.names() if can_list else []
    is_ours = bool(re.fullmatch(OUR_NAMES, url.name))  # Then it is only partly uploaded.
    if not is_ours and any(name.endswith(_WEIGHT_SUFFIXES) for name in names):  # Another program's.
        return url, [name for name in names if (url / name).is_file()]
    raise UserError(f"{url}: no checkpoint or export is there, nor a run that has uploaded one")


def _named_by(pointer: RemotePath) -> RemotePath:
    """Return the checkpoint that a file such as `latest` names."""
    tag = read_whole(pointer, 1 << 20).decode("utf-8-sig", errors="replace").strip()
    if not re.fullmatch(r"\w[\w.-]*", tag) or tag == LATEST or tag.startswith("best-"):
        raise UserError(f"{pointer}: does not hold the name of a checkpoint beside it")
    return pointer / ".." / tag


def _stamp(file: RemotePath) -> dict[str, str]:
    """Return what changes with a file's content, or nothing for a missing file, which a download names."""
    with suppress(FileNotFoundError):
        return file.stamp()
    return {}


def _digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Create a folder, and keep other processes out of it, such as this machine's other ranks."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("a") as lock:
        with suppress(OSError):  # Some cluster file systems have no locks.
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _delete_unused(family: Path) -> None:
    """Delete the copies in a folder that no process holds, and what a killed download has left."""
    for model in list(family.glob("*/[!.]*/")):
        with excluding_readers(model, time.time()) as is_unused:
            if is_unused:
                shutil.rmtree(model.parent, ignore_errors=True)
