"""Work out which byte ranges of a shard hold a sample."""

from collections.abc import Iterable
from tarfile import BLOCKSIZE
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

# Where a member's bytes are: shard, offset, size, and their CRC-32.
Place = tuple[int, int, int, int]
# A range that has been fetched: its shard, the offset of its first byte, and its content.
Stretch = tuple[int, int, bytes]

# Room for the extra header of a member with a long name.
_MAX_GAP = 3 * BLOCKSIZE


class Span(NamedTuple):
    """A byte range of a shard, with the members in it.

    It covers whole tar entries, from a header to the end of the padding, so that neighbouring spans touch.
    """

    shard: int
    start: int
    stop: int
    places: tuple[Place, ...]

    @property
    def size(self) -> int:
        """The span's length in bytes."""
        return self.stop - self.start

    def matches_checksums(self, content: bytes) -> bool:
        """Return whether `content` has this span's length, and every member in it is intact."""
        view = memoryview(content)
        return len(content) == self.size and all(
            crc32(view[offset - self.start :][:size]) == crc for _, offset, size, crc in self.places
        )


def spans_of(places: Iterable[Place]) -> list[Span]:
    """Return the spans that cover these members, with neighbouring members joined into one."""
    spans: list[Span] = []
    for place in sorted(places):
        shard, offset, size, _ = place
        start = offset - BLOCKSIZE
        stop = offset + size + (-size % BLOCKSIZE)  # Tar pads each member to a whole block.
        if spans and spans[-1].shard == shard and start - spans[-1].stop <= _MAX_GAP:
            spans[-1] = Span(shard, spans[-1].start, stop, (*spans[-1].places, place))
        else:
            spans.append(Span(shard, start, stop, (place,)))
    return spans
