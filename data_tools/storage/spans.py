"""The stretches of a shard that hold a sample."""

from collections.abc import Iterable
from tarfile import BLOCKSIZE
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

# Where a member's bytes are: shard, offset, size, and their CRC-32.
Place = tuple[int, int, int, int]
# Shard, first byte and content.
Stretch = tuple[int, int, bytes]

# Room for the extra header of a member with a long name.
_MAX_GAP = 3 * BLOCKSIZE


class Span(NamedTuple):
    """Whole tar entries, from a header to the end of some padding, so that neighbours touch."""

    shard: int
    start: int
    stop: int
    places: tuple[Place, ...]

    def is_sound(self, content: bytes) -> bool:
        view = memoryview(content)
        return len(content) == self.stop - self.start and all(
            crc32(view[offset - self.start :][:size]) == crc for _, offset, size, crc in self.places
        )


def spans_of(places: Iterable[Place]) -> list[Span]:
    spans: list[Span] = []
    for place in sorted(places):
        shard, offset, size, _ = place
        start, stop = offset - BLOCKSIZE, offset + size + -size % BLOCKSIZE
        if spans and spans[-1].shard == shard and start - spans[-1].stop <= _MAX_GAP:
            spans[-1] = Span(shard, spans[-1].start, stop, (*spans[-1].places, place))
        else:
            spans.append(Span(shard, start, stop, (place,)))
    return spans
