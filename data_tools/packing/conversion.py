"""What packing does to a record when asked: store frames in place of a video, resize, decode as a check."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image

from data_tools.errors import UserError
from data_tools.media import labels, pictures
from data_tools.media.pictures import UPRIGHT, Size
from data_tools.media.videos import Video, evenly_spaced
from data_tools.shards.record import Encoded, Record

_FRAMES_AT_ONCE = 64


@dataclass(frozen=True)
class Conversion:
    # The most that a picture's shorter side may be.
    resize: int | None = None
    frames: int | None = None
    quality: int = 95
    decode: bool = False

    @property
    def changes_sizes(self) -> bool:
        return bool(self.resize or self.frames)

    def apply(self, record: Record) -> Record:
        if record.video:
            return self._video(record, record.video[1])
        if self.decode:
            for _, payload in record.frames + record.masks + record.photos:
                pictures.decode(payload)
        if not self.resize or not record.frames:
            return record
        sizes = [pictures.header(payload).size for _, payload in record.frames]
        frames, photos = (list(map(self._shrunk, files)) for files in (record.frames, record.photos))
        return self._with_labels_resized(replace(record, frames=frames, photos=photos), sizes)

    def _shrunk(self, picture: Encoded) -> Encoded:
        size = pictures.header(picture[1]).size
        return picture if self._size(size) == size else self._encode(pictures.decode(picture[1]), picture[0])

    def _video(self, record: Record, payload: bytes) -> Record:
        if not self.frames:
            if self.resize:
                raise UserError("a video that is kept whole cannot be resized; add --frames N")
            if self.decode:
                Video(payload).check()
            return record
        video = Video(payload)
        positions, frames, sizes = evenly_spaced(len(video), self.frames), [], []
        for start in range(0, len(positions), _FRAMES_AT_ONCE):
            for pixels in video.frames(positions[start : start + _FRAMES_AT_ONCE]):
                frames.append(self._encode(pixels, "jpg"))
                sizes.append((pixels.shape[1], pixels.shape[0]))
        masks = [record.masks[position] for position in positions] if record.masks else []
        return self._with_labels_resized(replace(record, video=None, frames=frames, masks=masks), sizes)

    def _size(self, size: Size) -> Size:
        scale = min(1, (self.resize or min(size)) / min(size))
        return round(size[0] * scale), round(size[1] * scale)

    def _encode(self, pixels: np.ndarray, extension: str) -> Encoded:
        image = Image.fromarray(pixels)
        resized = image.resize(self._size(image.size), Image.Resampling.LANCZOS)
        return pictures.encode(resized, extension, self.quality)

    def _with_labels_resized(self, record: Record, sizes: list[Size]) -> Record:
        masks = [
            mask if self._size(size) == size else labels.moved_mask(mask[1], UPRIGHT, self._size(size))
            for mask, size in zip(record.masks, sizes, strict=False)
        ]
        old, new = sizes[0], self._size(sizes[0])
        fields, *annotations = (_resized(one, old, new) for one in (record.fields, *record.annotations))
        return replace(record, fields=fields, annotations=annotations, masks=masks)


def _resized(fields: dict[str, Any], old: Size, new: Size) -> dict[str, Any]:
    if new != old and "width" in fields and "height" in fields:
        fields = {**fields, "width": new[0], "height": new[1]}
    if new != old and (instances := labels.instances_of(fields)):
        fields = {**fields, "instances": [labels.moved_instance(one, old, UPRIGHT, new) for one in instances]}
    return fields
