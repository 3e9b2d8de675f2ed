"""Read a large table of an index a page at a time, so that memory and start-up do not grow with it."""

import io
import math
import os
import weakref
from collections.abc import Callable
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
from zlib_ng.zlib_ng import crc32

from data_tools.errors import UserError
from data_tools.shards.index import PAGE_ENTRIES
from data_tools.shards.index_table import Table, read_layout
from data_tools.storage.location import Location, size_of

# A page has 16 or 24 KiB. The system caches a local file, and a remote page costs a request.
MAX_LOCAL_PAGES = 64
MAX_REMOTE_PAGES = 4096
_MAX_HEADER_BYTES = 1024
_MAX_TRANSFERS = 5


class PagedTable:
    """The entries of a local or remote `.npy` file. Each page is checked against its checksum when read.

    Args:
        file: The file.
        size: Its size in bytes, from the manifest.
        dtypes: The types that its entries may have.
        checksums: The CRC-32 of each page. Any that follow are another table's.
        open_whole: Opens the same file as one array, for the few callers that need that.
    """

    def __init__(
        self,
        file: Location,
        size: int,
        dtypes: tuple[np.dtype, ...],
        checksums: np.ndarray,
        open_whole: Callable[[], Table],
    ) -> None:
        self._file = file
        self._open_whole = open_whole
        self.is_remote = not isinstance(file, Path)
        if isinstance(file, Path):
            self._descriptor = os.open(file, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)
        if size_of(file) != size:
            raise self._damaged()
        header = io.BytesIO(self._read_range(0, min(size, _MAX_HEADER_BYTES)))
        self.dtype, self._length, self._start = read_layout(header, size, dtypes, file)
        self.page_count = math.ceil(self._length / PAGE_ENTRIES)
        if len(checksums) < self.page_count:
            raise self._damaged()
        self._checksums = checksums
        kept_pages = MAX_REMOTE_PAGES if self.is_remote else MAX_LOCAL_PAGES
        self.page = lru_cache(kept_pages)(lambda page: self._read_pages(range(page, page + 1)))

    def __len__(self) -> int:
        return self._length

    def whole(self) -> np.ndarray:
        """Return all entries, as a read-only array. A remote table is downloaded for that."""
        return self._whole.whole()

    def pages(self, start: int, count: int) -> range:
        """Return the pages that hold up to `count` entries from `start` on."""
        return range(start // PAGE_ENTRIES, min(math.ceil((start + count) / PAGE_ENTRIES), self.page_count))

    def take(self, start: int, count: int) -> np.ndarray:
        """Return up to `count` entries from `start` on."""
        pages = self.pages(start, count)
        if not pages:
            return np.empty(0, self.dtype)
        if len(pages) == 1:
            entries = self.page(pages[0])
        elif len(pages) == 2:
            entries = np.frombuffer(b"".join(self.page(page).tobytes() for page in pages), self.dtype)
        else:
            entries = self._read_pages(pages)
        offset = start % PAGE_ENTRIES
        return entries[offset : offset + count]

    @cached_property
    def _whole(self) -> Table:
        return self._open_whole()

    def _read_pages(self, pages: range) -> np.ndarray:
        """Read a run of pages at once, and try again if a store sends wrong bytes."""
        page_bytes = PAGE_ENTRIES * self.dtype.itemsize
        start = self._start + pages.start * page_bytes
        stop = self._start + min(pages.stop * page_bytes, self._length * self.dtype.itemsize)
        expected = self._checksums[pages.start : pages.stop].tolist()
        for _ in range(_MAX_TRANSFERS if self.is_remote else 1):
            content = memoryview(self._read_range(start, stop))
            if [
                crc32(content[at : at + page_bytes]) for at in range(0, len(content), page_bytes)
            ] == expected:
                return np.frombuffer(content, self.dtype)
        raise self._damaged()

    def _read_range(self, start: int, stop: int) -> bytes:
        if isinstance(self._file, Path):
            return os.pread(self._descriptor, stop - start, start)
        return self._file.read_range(start, stop)

    def _damaged(self) -> UserError:
        return UserError(
            f"{self._file}: damaged index, or one that was changed while in use: "
            "it does not match its checksums; copy or pack the dataset again"
        )
