"""Convert records as they are packed: resize images, sample a video's frames, or decode as a check."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image

from data_tools.errors import UserError
from data_tools.media import labels, mask_frames, pictures
from data_tools.media.pictures import UPRIGHT, Size
from data_tools.media.videos import Video, evenly_spaced
from data_tools.shards.record import Encoded, Record

_FRAMES_AT_ONCE = 64


@dataclass(frozen=True)
class Conversion:
    """The `--resize`, `--frames`, `--quality` and `--decode` options."""

    # The most that an image's shorter side may be.
    resize: int | None = None
    frames: int | None = None
    quality: int = 95
    decode: bool = False

    @property
    def changes_sizes(self) -> bool:
        """Whether a converted record may take a different number of bytes."""
        return bool(self.resize or self.frames)

    def apply(self, record: Record) -> Record:
        """Return the converted record, with its masks, boxes and polygons resized to match."""
        if record.video:
            return self._convert_video(record, record.video[1])
        if self.decode:
            for _, payload in record.frames + record.masks + record.photos:
                pictures.decode(payload)
        if not self.resize or not record.frames:
            return record
        sizes = [pictures.header(payload).size for _, payload in record.frames]
        frames = list(map(self._shrink, record.frames))
        photos = list(map(self._shrink, record.photos))
        return self._with_labels_resized(replace(record, frames=frames, photos=photos), sizes)

    def _shrink(self, image: Encoded) -> Encoded:
        """Resize an image. One that is small enough already keeps its bytes."""
        extension, payload = image
        size = pictures.header(payload).size
        return image if self._size(size) == size else self._encode(pictures.decode(payload), extension)

    def _convert_video(self, record: Record, payload: bytes) -> Record:
        """Replace the video with evenly spaced JPEG frames, or keep it whole if no frames were asked for."""
        if not self.frames:
            if self.resize:
                raise UserError("a video that is kept whole cannot be resized; add --frames N")
            if self.decode:
                Video(payload).check()
            return record
        video = Video(payload)
        labelled = mask_frames.labelled_frames(record.fields, len(video), len(record.masks))
        candidates = labelled or range(len(video))  # Where only some frames have a mask, those are kept.
        chosen = evenly_spaced(len(candidates), self.frames)
        positions = [candidates[at] for at in chosen]
        frames, sizes = [], []
        for start in range(0, len(positions), _FRAMES_AT_ONCE):
            for pixels in video.frames(positions[start : start + _FRAMES_AT_ONCE]):
                frames.append(self._encode(pixels, "jpg"))
                sizes.append((pixels.shape[1], pixels.shape[0]))
        masks = [record.masks[at] for at in chosen] if record.masks else []
        fields = {name: value for name, value in record.fields.items() if name != mask_frames.FIELD}
        cut = replace(record, fields=fields, video=None, frames=frames, masks=masks)
        return self._with_labels_resized(cut, sizes)

    def _size(self, size: Size) -> Size:
        """Return the (width, height) that an image of this size is stored at. Nothing is enlarged."""
        scale = min(1, (self.resize or min(size)) / min(size))
        return round(size[0] * scale), round(size[1] * scale)

    def _encode(self, pixels: np.ndarray, extension: str) -> Encoded:
        image = Image.fromarray(pixels)
        resized = image.resize(self._size(image.size), Image.Resampling.LANCZOS)
        return pictures.encode(resized, extension, self.quality)

    def _with_labels_resized(self, record: Record, sizes: list[Size]) -> Record:
        """Resize a record's masks and instances, given each frame's original (width, height)."""
        labelled = mask_frames.labelled_frames(record.fields, len(sizes), len(record.masks))
        masks = [
            mask if self._size(size) == size else labels.transform_mask(mask[1], UPRIGHT, self._size(size))
            for mask, size in zip(record.masks, (sizes[frame] for frame in labelled), strict=True)
        ]
        old, new = sizes[0], self._size(sizes[0])
        fields, *annotations = (_resized(part, old, new) for part in (record.fields, *record.annotations))
        return replace(record, fields=fields, annotations=annotations, masks=masks)


def _resized(fields: dict[str, Any], old: Size, new: Size) -> dict[str, Any]:
    """Return `fields` with its width, height and instances scaled from size `old` to size `new`."""
    if new == old:
        return fields
    if "width" in fields and "height" in fields:
        fields = {**fields, "width": new[0], "height": new[1]}
    moved = [
        labels.transform_instance(instance, old, UPRIGHT, new) for instance in labels.instances_of(fields)
    ]
    return {**fields, "instances": moved} if moved else fields
