"""Read a file that lists one thing on each line, such as ids or class names."""

from collections.abc import Iterator
from pathlib import Path

from data_tools.files import text_lines, too_large

MAX_ENTRY_LENGTH = 64 << 10
MAX_IDS_BYTES = 512 << 20
MAX_CLASSES_BYTES = 64 << 20


def read_list(path: Path, limit: int) -> Iterator[tuple[int, str]]:
    """Each entry with its line number, from a file of at most `limit` bytes."""
    size = 0
    if path.stat().st_size > limit:
        raise too_large(path, limit)
    for number, line in text_lines(path, MAX_ENTRY_LENGTH):
        size += len(line) + 1
        if size > limit:  # A pipe has no size.
            raise too_large(path, limit)
        yield number, line.strip()
