"""Decode the frames of an animated GIF, WebP, PNG or AVIF, or the pages of a TIFF, as those of a video."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
from PIL import Image

from data_tools.errors import BadSample
from data_tools.media import deep_pixels, pictures

_EXTENSIONS = {"GIF": "gif", "WEBP": "webp", "PNG": "png", "AVIF": "avif", "TIFF": "tif"}
# The names that such files may have. Most files with these names are stills.
EXTENSIONS = (*_EXTENSIONS.values(), "apng", "tiff")
_STARTS = (b"GIF8", b"\x89PNG", b"II*\0", b"MM\0*")


def may_be_one(head: bytes) -> bool:
    """Tell from a file's first bytes whether it is a picture in a format that can have several frames."""
    return head.startswith(_STARTS) or head[8:12] in (b"WEBP", b"avif", b"avis")


def extension_of(payload: bytes) -> str | None:
    """Return the true extension of a picture that has several frames, or None for any other file."""
    if may_be_one(payload):
        with suppress(BadSample), pictures.opened(payload) as image:
            extension = _EXTENSIONS.get(str(image.format))
            if not getattr(image, "is_animated", False):
                return None
            if extension != "tif":
                return extension
            size = image.size
            image.seek(1)
            return extension if image.size == size else None  # A smaller second page is a thumbnail.
    return None


class Animation:
    """A picture file with several frames, which `videos.Video` reads through this class."""

    def __init__(self, payload: bytes) -> None:
        self._payload = payload
        with pictures.opened(payload) as image:
            self.extension = _EXTENSIONS[str(image.format)]
            self.size = image.size
            self._count: int = getattr(image, "n_frames", 1)
        # Only a GIF's last byte shows that no frames are lost, as it does not count them.
        if self.extension == "gif" and not payload.rstrip(b"\0\r\n").endswith(b";"):
            raise BadSample(f"the animation is cut short, after {self._count} frames")

    def __len__(self) -> int:
        return self._count

    def frames(self, positions: Sequence[int]) -> list[np.ndarray]:
        """Decode the frames at these positions, each as uint8 [height, width, 3]."""
        wanted = sorted({position % self._count for position in positions})
        found = dict(zip(wanted, self._decode(wanted), strict=True))
        return [found[position % self._count] for position in positions]

    def all_frames(self) -> Iterator[np.ndarray]:
        """Yield every frame, with only one in memory at a time."""
        return self._decode(range(self._count))

    def check(self) -> None:
        """Raise BadSample unless every frame decodes."""
        for _ in self.all_frames():
            pass

    def _decode(self, positions: Sequence[int]) -> Iterator[np.ndarray]:
        """Yield the frames at rising positions. Each is drawn over those before it."""
        with pictures.opened(self._payload) as image:
            for position in positions:
                image.seek(position)
                pictures.check_size(image.size)
                yield _on_white(deep_pixels.eight_bit(image.copy(), image.copy))


def _on_white(frame: Image.Image) -> np.ndarray:
    """Return a frame as uint8 [height, width, 3], with its transparent pixels white, as a still's are."""
    white = Image.new("RGBA", frame.size, "white")
    return np.array(Image.alpha_composite(white, frame.convert("RGBA")).convert("RGB"))
