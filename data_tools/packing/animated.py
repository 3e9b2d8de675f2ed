"""Decide whether animated pictures are clips, in a source that does not say what its files are.

A folder of GIFs is a video dataset. A few GIFs among photos from the web are pictures like the rest.
"""

import logging
from bisect import insort
from contextlib import suppress

import xxhash

from data_tools.errors import BadSample
from data_tools.media import animations, videos
from data_tools.packing import media_files
from data_tools.packing.media_files import File, has_extension
from data_tools.storage.remote import Url
from data_tools.util.scratch import raw

log = logging.getLogger(__name__)

_FILES_READ = 32


class Survey:
    """A small sample of a source's files, which does not depend on the order in which they are noted."""

    def __init__(self) -> None:
        self._chosen: list[tuple[int, File | Url]] = []
        self._has_video = False

    def note(self, name: str, file: File | Url) -> None:
        """Offer a file for the sample. `name` is the id of its record."""
        self._has_video = self._has_video or has_extension(str(file), videos.EXTENSIONS)
        rank = xxhash.xxh3_64_intdigest(raw(name))
        if len(self._chosen) < _FILES_READ or rank < self._chosen[-1][0]:
            insort(self._chosen, (rank, file), key=lambda pair: pair[0])
            del self._chosen[_FILES_READ:]

    def animations_are_clips(self) -> bool:
        """Tell whether the source has a video, or at least half of the sample have several frames."""
        if self._has_video:
            return True
        moving = [file for _, file in self._chosen if _moves(file)]
        if 2 * len(moving) >= len(self._chosen):
            return True
        for file in moving:
            if has_extension(str(file), animations.EXTENSIONS):
                log.warning(
                    "most files are stills, so only the first frame of animations like %s is read", file
                )
                break
        return False


def _moves(file: File | Url) -> bool:
    """Tell whether a file has several frames. One that cannot be read is reported when it is packed."""
    if isinstance(file, Url):
        return has_extension(file.name, (*videos.EXTENSIONS, "gif"))
    with suppress(BadSample):
        files: list[File] = [path for path, _ in media_files.find(file)] if isinstance(file, str) else [file]
        name = str(files[0])
        if len(files) > 1 or has_extension(name, videos.EXTENSIONS):
            return True
        if has_extension(name, animations.EXTENSIONS) or not has_extension(name):
            return bool(videos.extension_of(media_files.read(files[0])))
    return False
