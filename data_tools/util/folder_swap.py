"""Replace the files that a command wrote in a folder, all at once, and keep everything else in it."""

import ctypes
import filecmp
import os
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from data_tools.errors import UserError
from data_tools.util.work_folder import holding

# Constants of Linux's renameat2.
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2

# Given a folder, the relative paths of the files that the command wrote there, or None if it wrote none.
WrittenIn = Callable[[Path], Collection[str] | None]


@contextmanager
def replacing_folder(
    out: Path, written_in: WrittenIn, overwrite: bool, flush_new: bool = True
) -> Iterator[Path]:
    """Yield an empty folder, which takes the place of `out` if the block succeeds.

    The user's own files are linked into it first, so they are in `out` at every moment. What a killed
    command left is cleared.

    Args:
        out: A new or empty folder, or with `overwrite`, an earlier output.
        written_in: Tells an earlier output's files from the user's.
        overwrite: Whether an earlier output may be replaced.
        flush_new: Whether to wait for the disk even when nothing is replaced.
    """
    real = out.resolve()
    work = real.with_name(f".{real.name}.unfinished")
    new = work / "new"
    set_aside = work / "old"
    # A killed first try leaves this mark. Its output may be in place already, and may be written again.
    fresh_mark = work / "fresh"

    def is_set_aside() -> bool:
        """Return whether a swap stopped halfway, with the old output moved away and no new one in place."""
        return set_aside.exists() and new.exists()

    with holding(work, out, is_set_aside):
        if is_set_aside():
            set_aside.rename(real)
        for leftover in (set_aside, new):
            shutil.rmtree(leftover, ignore_errors=True)
        if _earlier_output(out, written_in, may_exist=overwrite or fresh_mark.exists()) is None:
            fresh_mark.touch()
        new.mkdir()
        yield new
        earlier = _earlier_output(out, written_in, may_exist=True)
        if earlier is not None and not overwrite:
            if not _are_equal(real, new, written_in):
                raise _already_exists(out)
        elif earlier is None:
            if flush_new:
                _flush(new)
            new.rename(real)
        else:
            _link_other_files(real, new, set(earlier))
            _flush(new)
            _swap(new, real, set_aside)
        for leftover in (set_aside, new):
            shutil.rmtree(leftover, ignore_errors=True)


def _earlier_output(out: Path, written_in: WrittenIn, *, may_exist: bool) -> Collection[str] | None:
    """Return the files to replace, or None for a new or empty folder. Refuse any other folder."""
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return None
    earlier = written_in(out) if out.is_dir() else None
    if earlier is None:
        raise UserError(f"{out}: already exists and holds other files; name a new folder")
    if not may_exist:
        raise _already_exists(out)
    return earlier


def _already_exists(out: Path) -> UserError:
    """Build the error for an earlier output that may not be replaced."""
    return UserError(f"{out}: already exists; name a new folder, or pass --overwrite")


def _are_equal(old: Path, new: Path, written_in: WrittenIn) -> bool:
    """Return whether two outputs have the same files with the same content."""
    names = set(written_in(new) or ())
    same, _, _ = filecmp.cmpfiles(old, new, names, shallow=False)
    return set(same) == names == set(written_in(old) or ())


def _link_other_files(old: Path, new: Path, earlier: set[str]) -> None:
    """Link the user's own files and folders from `old` into `new`. `earlier` names the others."""
    earlier_folders = {folder for name in earlier for folder in Path(name).parents}
    unvisited = [Path()]
    folders = [Path()]
    while unvisited:
        folder = unvisited.pop()
        for child in list(os.scandir(old / folder)):
            name = folder / child.name
            if child.is_dir(follow_symlinks=False):
                if os.path.ismount(child):
                    raise UserError(f"{child.path}: is a mount point, so {old} cannot be replaced")
                unvisited.append(name)
                folders.append(name)
                if name not in earlier_folders:
                    _carry_over(old, new, name, is_folder=True)
            elif name.as_posix() not in earlier or child.is_symlink():
                _carry_over(old, new, name, is_folder=False)
    for folder in reversed(folders):
        if (new / folder).is_dir():
            shutil.copymode(old / folder, new / folder)


def _carry_over(old: Path, new: Path, name: Path, *, is_folder: bool) -> None:
    """Put one of the user's files, or an empty copy of a folder, at the same place in `new`."""
    target = new / name
    try:
        (target if is_folder else target.parent).mkdir(parents=True, exist_ok=True)
        if not is_folder:
            _link_or_copy(old / name, target)
    except (FileExistsError, NotADirectoryError):
        raise UserError(f"{old / name}: is yours, and in the way of the new output; move it") from None


def _link_or_copy(source: Path, target: Path) -> None:
    """Make a hard link to a file, or else a copy. Never replace `target`."""
    if os.path.lexists(target):
        raise FileExistsError
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:  # Some file systems have no hard links.
        shutil.copy2(source, target, follow_symlinks=False)


def _flush(folder: Path) -> None:
    """Write a folder's file system to disk. For many small files, that is far quicker than syncing each."""
    sync_file_system = getattr(ctypes.CDLL(None), "syncfs", None)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        if sync_file_system:
            sync_file_system(descriptor)
    finally:
        os.close(descriptor)


def _swap(new: Path, out: Path, set_aside: Path) -> None:
    """Put `new` in place, in one step if the file system can. If not, a kill halfway is undone next time."""
    if _exchange(new, out):
        return
    out.rename(set_aside)
    try:
        new.rename(out)
    finally:
        if not out.exists():
            set_aside.rename(out)


def _exchange(first: Path, second: Path) -> bool:
    """Exchange two paths atomically, and return whether the system could do so."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return bool(rename and rename(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0)
