"""Read and write video files of any length, one frame at a time."""

from collections.abc import Iterator
from contextlib import ExitStack
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from data_tools.errors import BadSample, placed
from data_tools.media import videos


class VideoReader:
    """An open video file. `rate` is its frames per second, if it says. Call `close` when done."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with ExitStack() as stack, placed(path):
            file = stack.enter_context(path.open("rb"))
            container, self._stream = videos.open_stream(file)
            self._container = stack.enter_context(container)
            self.rate: Fraction | None = self._stream.average_rate
            self.close = stack.pop_all().close

    def frames(self) -> Iterator[np.ndarray]:
        """Yield every frame upright, as uint8 [height, width, 3], at the size of the first."""
        size = {"width": self._stream.codec_context.width, "height": self._stream.codec_context.height}
        with placed(self._path), videos.decoding():
            for packet in self._container.demux(self._stream):
                if packet.is_corrupt:
                    raise BadSample("the video is cut short or damaged")
                yield from (
                    videos.upright(frame, frame.reformat(format="rgb24", **size)) for frame in packet.decode()
                )


class VideoWriter:
    """Writes an MP4 file with H.264 video, at `rate` frames per second."""

    def __init__(self, path: Path, rate: Fraction) -> None:
        import av

        self._container: Any = av.open(str(path.absolute()), "w", format="mp4")
        self._frame_of = av.VideoFrame.from_ndarray
        self._rate = rate.limit_denominator(1001)
        self._stream = None

    def add(self, pixels: np.ndarray) -> None:
        """Append a frame, uint8 [height, width, 3]. H.264 needs even sides, so an odd one is padded."""
        pixels = np.pad(pixels, ((0, pixels.shape[0] % 2), (0, pixels.shape[1] % 2), (0, 0)), "edge")
        if self._stream is None:
            size = {"width": pixels.shape[1], "height": pixels.shape[0]}
            self._stream = self._container.add_stream("h264", self._rate, pix_fmt="yuv420p", **size)
        self._container.mux(self._stream.encode(self._frame_of(pixels, format="rgb24")))

    def close(self) -> None:
        """Write the frames that the encoder still holds, and close the file."""
        if self._stream is not None:
            self._container.mux(self._stream.encode(None))
        self._container.close()
