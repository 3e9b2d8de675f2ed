"""List the moments in a lab's own table, where a row is a whole recording or one frame."""

from collections import defaultdict, deque
from itertools import count
from typing import Any

from data_tools.errors import BadSample, placed
from data_tools.media import animations, videos
from data_tools.packing import media_files
from data_tools.packing.ids_and_classes import class_name, id_text
from data_tools.sources.table.cells import column_name
from data_tools.sources.table.rows import check_renamed_columns, read_rows
from data_tools.sources.touch.moments import (
    CLIP_FRAMES,
    Frame,
    Index,
    Listed,
    Moment,
    each_row,
    still_and_clip,
)
from data_tools.util.sensors import sensor_name

# Each column's other names, in order of preference.
_COLUMNS = {
    "touch": ("touch", "tactile", "touch_frames", "touch frames", "frames", "media", "path", "video"),
    "sensor": ("sensor",),
    "item": ("item", "object"),
    "photo": ("photo", "photos", "vision"),
    "caption": ("caption", "text", "tokens"),
    "recording": ("recording",),
    "id": ("id",),
}


def moments(index: Index) -> Listed:
    """List a moment for each frame of each row."""
    table = _Table(index)
    yield from each_row(
        index.path, read_rows(index.path, table.columns["touch"], index.columns, "touch"), table.read
    )
    check_renamed_columns(index.path, map(column_name, index.renames.values()), table.seen)


class _Table:
    """Turn rows into moments, remembering enough to make clips of a recording that spans rows."""

    def __init__(self, index: Index) -> None:
        self.columns = _COLUMNS | {name: (column_name(column),) for name, column in index.renames.items()}
        self.seen: set[str] = set()
        self._index = index
        self._numbers = count()
        # The last frames of each recording that is spread over rows.
        self._recent: dict[str, deque[Frame]] = defaultdict(lambda: deque(maxlen=CLIP_FRAMES))

    def read(self, place: str, row: dict[str, Any]) -> Listed:
        """Yield the moments of one row. Its photos are spread evenly over its frames."""
        own, fields = self._parse(row)
        frames = _frames(self._index, own["touch"])
        photos = _frames(self._index, own.get("photo", []))
        item = class_name(own["item"])
        sensor = sensor_name(own["sensor"])
        name = id_text(own.get("id", own["touch"][0] if isinstance(own["touch"], list) else own["touch"]))
        if "recording" in own:
            recording = repr((item, sensor, id_text(own["recording"])))
            last = self._recent[recording]
        else:  # Lone images of one item are stored together.
            recording = name if len(frames) > 1 else ""
            last = deque(maxlen=CLIP_FRAMES)
        for position, frame in enumerate(frames):
            last.append(frame)
            yield Moment(
                id=f"{name}#{position}" if len(frames) > 1 else name,
                place=place,
                item=item,
                sensor=sensor,
                recording=recording,
                order=(next(self._numbers),),
                samples=still_and_clip(last),
                photo=photos[position * len(photos) // len(frames)] if photos else None,
                text=own.get("tokens"),
                fields=fields,
            )

    def _parse(self, row: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Split a row into the cells that this layout gives a meaning, and the rest, which become fields."""
        self.seen.update(row)
        fields = {name: value for name, value in row.items() if value not in ("", None, [])}
        own = dict[str, Any]()
        for name, columns in self.columns.items():
            column = next((column for column in columns if column in fields), None)
            if column:
                (own if name in _COLUMNS else fields)[name] = fields.pop(column)
        for name in ("touch", "sensor", "item"):
            if name not in own:
                raise BadSample(f"has no {name}; its columns are {list(row)}")
        if isinstance(own.get("caption"), dict | list):
            raise BadSample("a caption must be text, or the path of a token file")
        caption = str(own.get("caption", "")).strip()
        if caption.lower().endswith(".pt"):
            own["tokens"] = self._index.file(caption)
        elif caption:
            fields["caption"] = caption
        return own, fields


def _frames(index: Index, value: Any) -> list[Frame]:
    """Return the frames of an image, a video, a folder of images, or a list of those."""
    frames: list[Frame] = []
    paths = [path for name in media_files.path_list(value) for path, _ in media_files.find(index.file(name))]
    for path in paths:
        if media_files.has_extension(path, videos.EXTENSIONS) or (len(paths) == 1 and _is_animated(path)):
            with placed(path):
                frames += [(path, position) for position in range(len(videos.Video(media_files.read(path))))]
        else:
            frames.append((path, -1))
    return frames


def _is_animated(path: str) -> bool:
    """Tell whether a picture has several frames. Only a file whose name allows that is read."""
    may_be = media_files.has_extension(path, animations.EXTENSIONS)
    return may_be and animations.extension_of(media_files.read(path)) is not None
