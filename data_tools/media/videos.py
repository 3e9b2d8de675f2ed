"""Decode chosen frames of an encoded video, starting at the keyframe before each."""

import io
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby, islice
from typing import IO, Any

import numpy as np

from data_tools.errors import BadSample
from data_tools.media import animations
from data_tools.media.pictures import Size, check_size

EXTENSIONS = (
    *("mp4", "mov", "m4v", "webm", "mkv", "avi"),
    *("3gp", "mpg", "mpeg", "mts", "m2ts", "flv", "wmv", "ogv"),
)
# FFmpeg is told the container, so that no file can pass for a playlist, which would open others.
_DEMUXERS = {
    **{"mp4": "mp4", "mov": "mp4", "webm": "matroska", "mkv": "matroska", "avi": "avi"},
    **{"mpg": "mpeg", "mts": "mpegts", "flv": "flv", "wmv": "asf", "ogv": "ogg"},
}
_STARTS = {b"\0\0\x01\xba": "mpg", b"FLV\x01": "flv", b"\x30\x26\xb2\x75": "wmv", b"OggS": "ogv"}
_STILL_BRANDS = (b"heic", b"heix", b"mif1", b"avif", b"avis")
# How many of a file's first bytes tell its container.
HEAD_BYTES = 1024


def extension_of(payload: bytes) -> str | None:
    """Return the true extension of a video or an animated picture, or None for any other file."""
    return container_of(payload) or animations.extension_of(payload)


def container_of(head: bytes) -> str | None:
    """Return a video's true extension from its first bytes, or None if it is not a known video."""
    if head[4:8] == b"ftyp" and head[8:12] not in _STILL_BRANDS:
        return "mov" if head[8:10] == b"qt" else "mp4"
    if head[4:8] in (b"moov", b"mdat", b"wide"):
        return "mov"
    if head.startswith(b"\x1a\x45\xdf\xa3"):
        return "webm" if b"webm" in head[:64] else "mkv"
    if head.startswith(b"RIFF") and head[8:12] == b"AVI ":
        return "avi"
    # A transport stream's packets start with "G", the first with "G@". Camcorders put 4 bytes before each.
    for start, step in ((0, 188), (4, 192)):
        if head.startswith(b"G@", start) and head[start : 5 * step : step] == b"GGGGG":
            return "mts"
    return _STARTS.get(head[:4])


def checked(payload: bytes) -> tuple[str, bytes]:
    """Return a video's true extension and its bytes, after checking its container without decoding."""
    return Video(payload).extension, payload


def evenly_spaced(length: int, count: int) -> list[int]:
    """Return the middle positions of `count` equal parts of `length`, or all if there are fewer."""
    count = min(count, length)
    return [(2 * part + 1) * length // (2 * count) for part in range(count)]


@contextmanager
def decoding() -> Iterator[Any]:
    """Yield the PyAV module, and turn its errors inside the block into BadSample."""
    import av  # Only when there is a video: it takes longer to import than the rest of ds-shard.

    try:
        yield av
    except av.FFmpegError as error:
        raise BadSample(f"the video does not decode: {error.strerror}") from None


def open_stream(file: IO[bytes]) -> tuple[Any, Any]:
    """Open a video, and return PyAV's container and its video stream."""
    extension = container_of(file.read(HEAD_BYTES))
    if extension is None:
        raise BadSample("not an MP4, MOV, WebM, MKV, AVI, MPEG, FLV, WMV or Ogg video")
    file.seek(0)
    with decoding() as av:
        container = av.open(file, "r", format=_DEMUXERS[extension], metadata_errors="ignore")
        stream = container.streams.best("video")
    if stream is None or stream.codec_context is None:
        raise BadSample("the file has no video stream that can be decoded")
    check_size((stream.codec_context.width, stream.codec_context.height))
    return container, stream


def upright(frame: Any, rgb: Any) -> np.ndarray:
    """Return `rgb`, a converted PyAV frame, as uint8 [height, width, 3] with `frame`'s rotation applied."""
    return np.rot90(rgb.to_ndarray(), round(frame.rotation / 90)).copy()


class Video:
    """An encoded video or animated picture in memory, whose frames can be decoded in any order.

    Frames are numbered in the order in which they are shown, whatever their timing. `len` gives their number,
    and `size` their stored width and height.
    """

    def __init__(self, payload: bytes) -> None:
        self._decoder = animations.Animation(payload) if animations.may_be_one(payload) else _Packets(payload)
        self.extension = self._decoder.extension
        self.size = self._decoder.size

    def __len__(self) -> int:
        return len(self._decoder)

    def frames(self, positions: Sequence[int]) -> list[np.ndarray]:
        """Decode the frames at these positions, each upright as uint8 [height, width, 3]."""
        return self._decoder.frames(positions)

    def check(self) -> None:
        """Raise BadSample unless every frame decodes."""
        self._decoder.check()


class _Packets:
    """The packets of a video file, which FFmpeg decodes."""

    def __init__(self, payload: bytes) -> None:
        self._container, stream = open_stream(io.BytesIO(payload))
        self.extension = str(container_of(payload))
        demuxer = _DEMUXERS[self.extension]
        with decoding() as av:
            self._codec = stream.codec_context
            self._reformatter = av.video.reformatter.VideoReformatter()
            self.size: Size = (self._codec.width, self._codec.height)
            self._codec.thread_count = 1
            self._packets = [packet for packet in self._container.demux(stream) if packet.size]
        is_cut = demuxer == "mp4" and len(self._packets) < len(stream.index_entries)
        if is_cut or any(packet.is_corrupt for packet in self._packets):
            raise BadSample(f"the video is cut short or damaged, after {len(self._packets)} frames")
        self._times = [packet.pts for packet in self._packets if not packet.is_discard]
        if not self._times:
            raise BadSample("the video has no frames")
        # AVI does not say when reordered frames are shown, so they can only be counted from the start.
        self._can_seek = (
            demuxer in ("mp4", "matroska", "avi")
            and None not in self._times
            and len(set(self._times)) == len(self._times)
            and not (demuxer == "avi" and self._codec.has_b_frames)
        )

    def __len__(self) -> int:
        return len(self._times)

    def frames(self, positions: Sequence[int]) -> list[np.ndarray]:
        """Decode the frames at these positions, each upright as uint8 [height, width, 3]."""
        wanted = sorted(set(positions))
        with decoding():
            decoded = (
                self._decode_from_keyframes(wanted) if self._can_seek else self._decode_from_start(wanted)
            )
            found = {
                position: upright(frame, self._reformatter.reformat(frame, format="rgb24"))
                for position, frame in decoded
            }
        if len(found) < len(wanted):
            raise BadSample(f"frame {min(set(wanted) - set(found))} of the video does not decode")
        return [found[position] for position in positions]

    def check(self) -> None:
        """Raise BadSample unless every frame decodes."""
        with decoding():
            decoded = sum(1 for _ in self._decode(self._packets))
        if decoded < len(self):
            raise BadSample(f"only {decoded} of the video's {len(self)} frames decode")

    def _decode_from_keyframes(self, wanted: list[int]) -> Iterator[tuple[int, Any]]:
        """Yield each wanted position with its frame, decoding from the keyframe before it."""
        times = sorted(self._times)
        keyframes = sorted(
            (packet.pts, index) for index, packet in enumerate(self._packets) if packet.is_keyframe
        )

        def start_of(position: int) -> int:
            """Return the index of the packet at which decoding must start to reach this frame."""
            before = bisect_right(keyframes, (times[position], len(self._packets)))
            return keyframes[before - 1][1] if before else 0

        for start, group in groupby(wanted, start_of):
            remaining = {times[position]: position for position in group}
            for frame in self._decode(self._packets[start:], remaining):
                if frame.pts in remaining:
                    yield remaining.pop(frame.pts), frame
                    if not remaining:
                        break

    def _decode_from_start(self, wanted: list[int]) -> Iterator[tuple[int, Any]]:
        """Yield each wanted position with its frame, counting frames from the first."""
        frames = enumerate(islice(self._decode(self._packets), max(wanted, default=-1) + 1))
        return ((position, frame) for position, frame in frames if position in wanted)

    def _decode(self, packets: Iterable[Any], wanted: dict[int, int] | None = None) -> Iterator[Any]:
        """Decode packets into frames. Those whose times are not in `wanted` may be left out."""
        self._codec.flush_buffers()
        # H.264 reliably marks the frames that no other frame depends on, so only there are any skipped.
        may_skip = wanted is not None and self._codec.name == "h264"
        for packet in packets:
            self._codec.skip_frame = "NONREF" if may_skip and packet.pts not in (wanted or ()) else "DEFAULT"
            yield from self._codec.decode(packet)
        yield from self._codec.decode(None)
