"""Store moments in short runs, called segments, so that overlapping clips share their frames."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from data_tools.errors import BadSample, at_place, placed
from data_tools.media import pictures
from data_tools.media.videos import Video
from data_tools.packing import media_files
from data_tools.shards.index import tag_of
from data_tools.shards.record import BAD_ROW, Encoded, Entry, Record, Skip, Window, stored_size
from data_tools.sources.table.classes import Labels
from data_tools.sources.touch.moments import Frame, Listed, Moment
from data_tools.sources.touch.token_files import text_fields
from data_tools.util import progress
from data_tools.util.scratch import Groups

# Longer runs would repeat fewer frames, but put more near-duplicates into a batch.
MOMENTS = 16
_VIDEO_FRAME_BYTES = 30_000


class Segment(NamedTuple):
    """The ticket of one record: up to `MOMENTS` moments of a recording."""

    moments: list[Moment]
    # Sizes and times, so that a changed file makes a different ticket.
    stamps: list[tuple[int, int]]


def entries(
    listed: Listed, origin: Path, classes: Path | None, attributes: dict[str, Any]
) -> Iterator[Entry[Segment] | Skip]:
    """Group moments by recording, and list each recording's segments.

    Args:
        listed: The moments, in any order, and what the layout left out.
        origin: The index file, for messages.
        classes: A file or dataset that gives the classes' order.
        attributes: The dataset's attributes, to which its `sensors` and `classes` are added.
    """
    recordings = Groups()
    labels = Labels(origin)
    sensors = set()
    for moment in listed:
        progress.show()
        if isinstance(moment, Skip):
            yield moment
            continue
        fields = dict(moment.fields)
        labels.note(fields)
        sensors.add(moment.sensor)
        key = repr((moment.split, moment.item, moment.sensor, moment.recording))
        recordings.add(key, tuple(moment._replace(fields=fields)))
    attributes.update(sensors=sorted(sensors), **labels.settle(classes))
    for rows in recordings.drain():
        yield from _recording(sorted(map(Moment._make, rows), key=lambda moment: moment.order), labels)


def _recording(moments: Sequence[Moment], labels: Labels) -> Iterator[Entry[Segment] | Skip]:
    """Check the files of one recording's sorted moments, and cut the usable moments into segments."""
    find = cache(lambda path: media_files.find(path)[0])
    usable = []
    places: dict[str, str] = {}

    def located(frame: Frame) -> Frame:
        return find(frame[0])[0], frame[1]

    for moment in moments:
        try:
            if moment.id in places:
                raise BadSample(f"{moment.id[:200]!r} is already listed by {places[moment.id]}")
            places[moment.id] = moment.place
            usable.append(
                moment._replace(
                    samples=[list(map(located, frames)) for frames in moment.samples],
                    photo=moment.photo and located(moment.photo),
                    text=moment.text and find(moment.text)[0],
                    fields=labels.apply(dict(moment.fields)),
                )
            )
        except BadSample as error:
            yield Skip(BAD_ROW, at_place(moment.place, error))
    for start in range(0, len(usable), MOMENTS):
        run = usable[start : start + MOMENTS]
        first = run[0]
        files = [frame for part in _pictures_of(run) for frame in part]
        paths = [*(path for path, _ in files), *(moment.text for moment in run if moment.text)]
        sizes = (find(path)[1][0] if position < 0 else _VIDEO_FRAME_BYTES for path, position in files)
        fields = {**first.fields, "item": first.item, "sensor": first.sensor}
        size = stored_size(sizes, [moment.fields for moment in run])
        ticket = Segment(run, [find(path)[1] for path in paths])
        name = f"{first.item}/{first.sensor}/{first.id}"
        other_fields = [moment.fields for moment in run[1:]]
        yield Entry(name, first.place, ticket, size, fields, first.split, other_fields, paths)


def _pictures_of(moments: Sequence[Moment]) -> tuple[list[Frame], list[Frame]]:
    """Return the moments' distinct frames in time order, and their distinct photos."""
    frames: list[Frame] = []
    for moment in moments:
        position = len(frames)
        for frame in reversed(moment.samples[-1]):  # A clip may reach back past frames that came before it.
            if frame not in frames:
                frames.insert(position, frame)
            position = frames.index(frame)
    return frames, list(dict.fromkeys(moment.photo for moment in moments if moment.photo))


def identify(segment: Segment) -> Iterator[bytes]:
    """Yield a fingerprint of each frame's and photo's file, so that a split can keep copies together."""
    frames, photos = _pictures_of(segment.moments)
    for (path, _), stamp in zip(frames + photos, segment.stamps, strict=False):  # Texts' stamps follow.
        yield media_files.fingerprint(path, stamp)


def load(segment: Segment) -> Record:
    """Read a segment's frames, photos and captions, and return its record."""
    frames, photos = _pictures_of(segment.moments)
    texts = {path: text_fields(path) for path in {moment.text for moment in segment.moments} if path}
    moments = [
        moment._replace(fields={**moment.fields, **texts.get(moment.text or "", {})})
        for moment in segment.moments
    ]
    return record_of(moments, list(_encoded(frames)), list(_encoded(photos)))


def record_of(moments: Sequence[Moment], frame_files: list[Encoded], photo_files: list[Encoded]) -> Record:
    """Build the record of some moments, with an annotation for each and a window for each sample.

    Args:
        moments: Moments of one recording, in order.
        frame_files: Their distinct frames, encoded, in time order.
        photo_files: Their distinct photos, encoded, in order of first use.
    """
    frames, photos = _pictures_of(moments)
    first = moments[0]
    annotations, windows = [], []
    for number, moment in enumerate(moments):
        photo = photos.index(moment.photo) if moment.photo else None
        windows += [Window(number, list(map(frames.index, sample)), photo) for sample in moment.samples]
        places = {"window": windows[-1].frames, **({} if photo is None else {"photo": photo})}
        annotations.append({**moment.fields, "id": moment.id, **places})
    fields = {"id": first.id, "item": first.item, "sensor": first.sensor}
    tags = (tag_of(first.item), tag_of(first.sensor))
    return Record(fields, frame_files, annotations, photos=photo_files, windows=windows, tags=tags)


def _encoded(frames: Sequence[Frame]) -> Iterator[Encoded]:
    """Yield each frame's file: an image as it is, and a frame of a video as a JPEG."""
    for path, group in groupby(frames, lambda frame: frame[0]):
        positions = [position for _, position in group]
        payload = media_files.read(path)
        with placed(path):
            if positions[0] < 0:
                yield pictures.checked(payload)
            else:
                yield from (
                    pictures.encode(Image.fromarray(pixels), "jpg")
                    for pixels in Video(payload).frames(positions)
                )
