"""A lab's own table. A row is a recording, or one frame."""

from collections import defaultdict, deque
from itertools import count
from typing import Any

from data_tools.errors import BadSample, UserError, placed
from data_tools.media import videos
from data_tools.sensors import sensor_name
from data_tools.sources import media_files
from data_tools.sources.table.rows import column_name, read_rows
from data_tools.sources.touch.moments import CLIP_FRAMES, Frame, Index, Listed, Moment, each_row
from data_tools.sources.values import class_name, id_text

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
    renames = {name: (column_name(column),) for name, column in index.renames.items()}
    columns, numbers = _COLUMNS | renames, count()
    # The last frames of each recording that is spread over rows.
    recent: dict[str, deque[Frame]] = defaultdict(lambda: deque(maxlen=CLIP_FRAMES))

    def read(place: str, row: dict[str, Any]) -> Listed:
        if absent := [
            column for (column,) in renames.values() if column not in row and index.path.suffix != ".jsonl"
        ]:
            raise UserError(f"{index.path}: has no column {absent[0]!r}, which --field names")
        fields = {name: value for name, value in row.items() if value not in ("", None, [])}
        own = {
            name: next((fields.pop(one) for one in names if one in fields), None)
            for name, names in columns.items()
        }
        fields |= {name: own[name] for name in renames.keys() - _COLUMNS.keys() if own[name] is not None}
        if missing := [name for name in ("touch", "sensor", "item") if own[name] is None]:
            raise BadSample(f"has no {missing[0]}; its columns are {list(row)}")
        frames, photos = _frames(index, own["touch"]), _frames(index, own["photo"] or [])
        item, sensor, text = class_name(own["item"]), sensor_name(own["sensor"]), None
        if isinstance(caption := own["caption"], dict | list):
            raise BadSample("a caption must be text, or the path of a token file")
        if str(caption).lower().endswith(".pt"):
            text = index.file(str(caption))
        elif caption is not None:
            fields["caption"] = str(caption).strip()

        name = id_text(own["id"] or (own["touch"][0] if isinstance(own["touch"], list) else own["touch"]))
        is_spread = own["recording"] is not None
        recording = (
            repr((item, sensor, id_text(own["recording"]))) if is_spread else name if frames[1:] else ""
        )
        last = recent[recording] if is_spread else deque(maxlen=CLIP_FRAMES)
        for at, frame in enumerate(frames):
            last.append(frame)
            samples = [[frame], *([list(last)] if len(last) == CLIP_FRAMES else [])]
            photo = photos[at * len(photos) // len(frames)] if photos else None
            own_name = f"{name}#{at}" if frames[1:] else name
            yield Moment(
                own_name, place, item, sensor, recording, (next(numbers),), samples, photo, text, fields
            )

    return each_row(index.path, read_rows(index.path, columns["touch"], index.columns, "touch"), read)


def _frames(index: Index, value: Any) -> list[Frame]:
    """Of a picture, a video, a folder of pictures, or a list of those."""
    names = value if isinstance(value, list) else [value]
    if not all(isinstance(name, str) and name.strip() for name in names):
        raise BadSample(f"expected a path or a list of paths, not {str(value)[:60]}")
    frames: list[Frame] = []
    for path, _ in (found for name in names for found in media_files.find(index.file(name.strip()))):
        if media_files.has_extension(path, videos.EXTENSIONS):
            with placed(path):
                frames += [(path, at) for at in range(len(videos.Video(media_files.read(path))))]
        else:
            frames.append((path, -1))
    return frames
