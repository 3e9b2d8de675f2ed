"""Share the large files that do not change between a run's checkpoints, through hard links.

Each checkpoint still has every file in its own folder, so it can be copied or deleted alone. Nothing links to
the run's own `assets/`, where a user may edit a file in place.
"""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from data_tools.util.files import naming
from ds_train.checkpoint.header import ASSETS
from ds_train.tensors import checksums
from ds_train.tensors.checksums import Checksum

# Smaller assets are copied, so that damage to one leaves the other checkpoints whole.
MIN_LINKED_ASSET_BYTES = 16 << 20
# For checkpoints that share their frozen weights anyway, and whose own files may be only a few megabytes.
MIN_LINKED_ASSET_BYTES_BESIDE_FROZEN = 256 << 10


@dataclass(frozen=True)
class LinkSource:
    """Files of a sound checkpoint that the next one can link to.

    Attributes:
        files: Their checksums, by their paths within `checkpoint`.
        stamps: Their sizes and modification times when they were known to be sound.
    """

    checkpoint: Path
    files: Mapping[str, Checksum]
    stamps: list[tuple[int, int]] | None

    @classmethod
    def of(cls, checkpoint: Path, files: Mapping[str, Checksum]) -> "LinkSource":
        """Note the state of files that have just been written or checked."""
        return cls(checkpoint, files, _stamps(checkpoint, files))

    def is_untouched(self) -> bool:
        """Whether the files are all still there, and nothing has written to them since."""
        return self.stamps is not None and self.stamps == _stamps(self.checkpoint, self.files)

    def link_into(self, folder: Path) -> None:
        """Give the checkpoint in `folder` the same files."""
        for name in self.files:
            link_or_copy(self.checkpoint / name, folder / name)


def _stamps(checkpoint: Path, files: Mapping[str, Checksum]) -> list[tuple[int, int]] | None:
    """Return each file's size and modification time, or None if any is out of reach."""
    try:
        stats = [(checkpoint / name).stat() for name in files]
    except OSError:
        return None
    return [(stat.st_size, stat.st_mtime_ns) for stat in stats]


def link_or_copy(source: Path, target: Path) -> None:
    """Make `target` a hard link to `source`, or a copy where the file system allows no such link."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        target.hardlink_to(source.resolve())
    except OSError:
        with naming(target):
            shutil.copyfile(source, target)


def link_assets(run: Path, previous: Path, folder: Path, min_bytes: int) -> dict[str, Checksum]:
    """Link a new checkpoint to those large assets of the previous one that still match the run's.

    Args:
        run: The run's folder.
        previous: Its latest checkpoint.
        folder: The new checkpoint.
        min_bytes: Smaller assets are left to be copied.

    Returns:
        The checksums of the linked files, by their paths within the checkpoint.
    """
    linked = {}
    for path in sorted((run / ASSETS).rglob("*")):
        if not path.is_file() or path.stat().st_size < min_bytes:
            continue
        name = path.relative_to(run).as_posix()
        checksum = checksums.checksum_of(path)
        if not checksums.problem(previous / name, checksum):
            link_or_copy(previous / name, folder / name)
            linked[name] = checksum
    return linked
