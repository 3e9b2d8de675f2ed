"""A lab's own table. A row is a recording, or one frame."""

from collections import defaultdict, deque
from itertools import count
from typing import Any

from data_tools.errors import BadSample, UserError, placed
from data_tools.media import videos
from data_tools.packing import media_files
from data_tools.packing.values import class_name, id_text
from data_tools.sources.table.rows import column_name, read_rows
from data_tools.sources.touch.moments import CLIP_FRAMES, Frame, Index, Listed, Moment, each_row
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
    table = _Table(index)
    yield from each_row(
        index.path, read_rows(index.path, table.columns["touch"], index.columns, "touch"), table.read
    )
    if unused := [column for (column,) in table.renames.values() if column not in table.seen]:
        raise UserError(f"{index.path}: has no column {unused[0]!r}, which --field names")


class _Table:
    def __init__(self, index: Index) -> None:
        self.renames = {name: (column_name(column),) for name, column in index.renames.items()}
        self.columns, self.seen = _COLUMNS | self.renames, set[str]()
        self._index, self._numbers = index, count()
        # The last frames of each recording that is spread over rows.
        self._recent: dict[str, deque[Frame]] = defaultdict(lambda: deque(maxlen=CLIP_FRAMES))

    def read(self, place: str, row: dict[str, Any]) -> Listed:
        own, fields = self._parse(row)
        frames, photos = _frames(self._index, own["touch"]), _frames(self._index, own.get("photo", []))
        item, sensor = class_name(own["item"]), sensor_name(own["sensor"])
        name = id_text(own.get("id", own["touch"][0] if isinstance(own["touch"], list) else own["touch"]))
        if "recording" in own:
            recording = repr((item, sensor, id_text(own["recording"])))
            last = self._recent[recording]
        else:  # Lone pictures of one item are stored together.
            recording, last = name if frames[1:] else "", deque(maxlen=CLIP_FRAMES)
        template = Moment(name, place, item, sensor, recording, (), [], text=own.get("tokens"), fields=fields)
        for at, frame in enumerate(frames):
            last.append(frame)
            yield template._replace(
                id=f"{name}#{at}" if frames[1:] else name,
                order=(next(self._numbers),),
                samples=[[frame], list(last)] if len(last) == CLIP_FRAMES else [[frame]],
                photo=photos[at * len(photos) // len(frames)] if photos else None,
            )

    def _parse(self, row: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The cells that this layout gives a meaning, and the rest."""
        self.seen.update(row)
        fields = {name: value for name, value in row.items() if value not in ("", None, [])}
        own = dict[str, Any]()
        for name, columns in self.columns.items():
            if column := next((one for one in columns if one in fields), None):
                (own if name in _COLUMNS else fields)[name] = fields.pop(column)
        if missing := [name for name in ("touch", "sensor", "item") if name not in own]:
            raise BadSample(f"has no {missing[0]}; its columns are {list(row)}")
        if isinstance(own.get("caption"), dict | list):
            raise BadSample("a caption must be text, or the path of a token file")
        if (caption := str(own.get("caption", "")).strip()).lower().endswith(".pt"):
            own["tokens"] = self._index.file(caption)
        elif caption:
            fields["caption"] = caption
        return own, fields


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
