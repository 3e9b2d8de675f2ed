"""COCO JSON files of instances, of captions, or of both."""

import logging
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from data_tools.errors import BadSample, UserError, placed
from data_tools.media import labels, pictures
from data_tools.packing import media_files
from data_tools.packing.media_files import Files
from data_tools.packing.values import class_name, id_text
from data_tools.shards.record import BAD_ROW, Entry, Record, Skip, Source
from data_tools.sources import options
from data_tools.util import progress
from data_tools.util.json_stream import sections
from data_tools.util.scratch import Groups

log = logging.getLogger(__name__)

# Boxes are rounded, and some tools draw them a little inside the outline.
_BOX_SLACK = 2.0
_PROBED_IMAGES = 50


def source(
    annotations: Annotated[
        list[Path], typer.Argument(help="JSON files about the same images, or a COCO folder.")
    ],
    images: Annotated[
        Path | None, typer.Option(help="The images' folder.", show_default="looked for nearby")
    ] = None,
    captions: Annotated[Path | None, typer.Option(help="One more JSON file, of captions.")] = None,
    split: Annotated[str | None, typer.Option(help="Which files of a COCO folder, such as val2017.")] = None,
    all_captions: options.AllCaptions = False,
    drawn_on: options.DrawnOn = None,
) -> Source[Files]:
    """COCO instances, as polygons or RLE, and captions. Images without annotations are kept."""
    files = [file for path in annotations for file in _json_files(path, split)] + (
        [captions] if captions else []
    )
    coco = Coco(all_captions, drawn_on)
    return Source(lambda _: coco.entries(files, images), load, coco.attributes, identify=media_files.identify)


class Coco:
    def __init__(self, all_captions: bool, drawn_on: labels.DrawnOn | None) -> None:
        self.attributes: dict[str, Any] = {}
        self._all_captions, self._drawn_on = all_captions, drawn_on
        self._by_image, self._kinds, self._names = Groups(), set[str](), list[str]()
        self._categories: dict[str, dict[str, Any]] = {}
        self._notes: Counter[str] = Counter()
        self._examples: dict[str, str] = {}

    def entries(self, files: list[Path], images: Path | None) -> Iterator[Entry[Files] | Skip]:
        for file in files:
            yield from self._read(file)
        if not self._names:
            raise UserError(f"{files[0]}: has no list of 'images', so it is not a COCO file")
        folder = images or _images_folder(files[0], self._names)
        self._number_categories()
        for items in self._by_image.drain():
            yield from self._image(items, folder)
        for note, count in self._notes.items():
            log.warning("%s %s, such as %s", f"{count:,}", note, self._examples[note])

    def _read(self, file: Path) -> Iterator[Skip]:
        with sections(file) as found:
            for section in found:
                key = {"images": "id", "annotations": "image_id", "categories": "id"}.get(section.name)
                for position, item in section.entries if key and section.is_list else ():
                    progress.show()
                    place = f"{file}, {section.name} row {position + 1}"
                    if not isinstance(item, dict) or item.get(key) is None:
                        yield Skip(BAD_ROW, f"{place}: expected an object with {key!r}")
                    elif section.name == "categories":
                        self._categories[id_text(item[key])] = {
                            "category": class_name(
                                item[key] if item.get("name") in (None, "") else item["name"]
                            )
                        }
                    else:
                        kind = "image" if key == "id" else "caption" if _is_caption(item) else "instance"
                        self._kinds.add(kind)
                        self._by_image.add(id_text(item[key]), (kind, str(file), place, item))
                        if kind == "image" and len(self._names) < _PROBED_IMAGES:
                            self._names.append(_file_name(item))

    def _number_categories(self) -> None:
        """Labels count from 0 in the order of the ids, which have gaps."""
        ordered = sorted(self._categories, key=lambda name: (len(name) if name.isdecimal() else 99, name))
        for label, name in enumerate(ordered):
            self._categories[name]["label"] = label
        if ordered and "instance" in self._kinds:
            self.attributes["classes"] = [self._categories[name]["category"] for name in ordered]

    def _image(self, items: list[Any], folder: Path) -> Iterator[Entry[Files] | Skip]:
        listed = [(file, place, item) for kind, file, place, item in items if kind == "image"]
        if not listed:
            for _, _, place, item in items:
                yield Skip(BAD_ROW, f"{place}: no image has the id {item['image_id']!r}")
            return
        (file, place, image), name = listed[0], id_text(listed[0][2]["id"])
        for other_file, other_place, other in listed[1:]:
            if other_file == file or _file_name(other) != _file_name(image):
                # Its annotations could be meant for either picture.
                yield Skip(BAD_ROW, f"{other_place}: the id {name!r} is already used by {place}")
                return
        fields = {**image, "id": name}
        try:
            if not _file_name(image):
                raise BadSample(f"{place}: has no 'file_name'")
            if "instance" in self._kinds or "caption" not in self._kinds:
                fields["instances"] = [
                    self._instance(at, item) for kind, _, at, item in items if kind == "instance"
                ]
        except BadSample as error:
            yield Skip(BAD_ROW, str(error))
            return
        texts = [str(item["caption"] or "").strip() for kind, _, _, item in items if kind == "caption"]
        captions = [{"caption": text} for text in texts if text]
        if "caption" in self._kinds and not captions:
            self._note("images have no caption, and are kept", place)
        samples = range(len(captions))[: None if self._all_captions else 1]
        path = str(folder / _file_name(image))
        yield media_files.entry(
            name, place, fields, [path], annotations=captions, samples=samples, drawn_on=self._drawn_on
        )

    def _instance(self, place: str, item: dict[str, Any]) -> labels.Instance:
        with placed(place):
            instance = labels.checked_instance(
                {key: value for key, value in item.items() if key != "image_id"}
            )
            category = id_text(item.get("category_id"))
            if self._categories and category not in self._categories:
                raise BadSample(f"no category has the id {item.get('category_id')!r}")
        if isinstance(rings := instance.get("segmentation"), list) and rings:
            tight, box = labels.box_around(np.concatenate(rings).reshape(-1, 2)), instance.get("bbox")
            if not (box and _holds(box, tight)):
                instance["bbox"] = tight
                if box:
                    self._note("boxes did not hold their polygons, and are recomputed", place)
        for key in instance.keys() & {"id", "category_id", "iscrowd"}:
            if re.fullmatch(r"0|[1-9]\d{0,18}", text := id_text(instance[key])):
                instance[key] = int(text)
        return instance | self._categories.get(category, {})

    def _note(self, note: str, place: str) -> None:
        self._notes[note] += 1
        self._examples.setdefault(note, place)


def load(files: Files) -> Record:
    record = media_files.load(files)
    if record.video:
        raise BadSample(f"{files.media[0]}: is a video, not a picture")
    header = pictures.header(record.frames[0][1])
    size = [record.fields.get(name) for name in ("width", "height")]
    for fields in (record.fields, *record.annotations):
        if fields.get("instances"):
            fields["instances"] = _upright(fields["instances"], size, header, files.drawn_on)
    record.fields["width"], record.fields["height"] = header.size
    return record


def _upright(
    instances: list[labels.Instance],
    size: list[Any],
    header: pictures.Header,
    drawn_on: labels.DrawnOn | None,
) -> list[labels.Instance]:
    outlines = (one.get("segmentation") for one in instances)
    sizes = {tuple(outline["size"][::-1]) for outline in outlines if isinstance(outline, dict)}
    if all(size):
        sizes.add(tuple(map(_side, size)))
    if len(sizes) > 1:
        raise BadSample(f"its size and those of its RLE masks differ: {sorted(sizes)}")
    if not any(turn := labels.turn_needed(header, next(iter(sizes), None), drawn_on)):
        return instances
    return [labels.moved_instance(one, header.stored_size, turn, header.size) for one in instances]


def _side(value: Any) -> int:
    if not (text := id_text(value)).isdecimal():
        raise BadSample(f"{text[:60]!r} is not a width or height")
    return int(text)


def _is_caption(item: dict[str, Any]) -> bool:
    return "caption" in item and not item.keys() & {"bbox", "segmentation", "keypoints"}


def _file_name(image: dict[str, Any]) -> str:
    return str(image.get("file_name") or "").strip()


def _holds(box: list[float], inner: list[float]) -> bool:
    margins = [inner[0] - box[0], inner[1] - box[1]]
    return min(*margins, box[2] - inner[2] - margins[0], box[3] - inner[3] - margins[1]) >= -_BOX_SLACK


def _json_files(path: Path, split: str | None) -> list[Path]:
    if not path.is_dir():
        if split:
            raise UserError(f"{path}: --split chooses files from a folder, and this is not one")
        return [path]
    found = [
        file
        for file in sorted([*path.glob("*"), *path.glob("[Aa]nnotations/*")])
        if file.suffix.lower() == ".json"
    ]
    found = [file for file in found if not media_files.is_hidden(file.name)]
    usual = [file for file in found if re.match("(instances|captions)_", file.name.lower())]
    splits = sorted({_split_of(file) for file in usual or found})
    chosen = [name for name in splits if not split or name == split.lower()]
    chosen = chosen or [name for name in splits if split and name.startswith(split.lower())]
    if len(chosen) != 1:
        raise UserError(
            f"{path}: name the JSON files, or pass --split with one of: {', '.join(splits) or '(none found)'}"
        )
    return [file for file in usual or found if _split_of(file) == chosen[0]]


def _split_of(file: Path) -> str:
    return file.stem.rpartition("_")[2].lower()


def _images_folder(file: Path, names: list[str]) -> Path:
    """Where COCO itself and the usual export tools put them."""
    here, split = file.absolute().parent, file.stem.rpartition("_")[2]
    for top in (file.parent, here.parent):
        for folder in (top / split, top / "images" / split, top / "images", top / "data", top):
            if any((folder / name).is_file() for name in names):
                return folder
    raise UserError(
        f"{file}: its images, such as {names[0]!r}, are not nearby; name their folder with --images"
    )
