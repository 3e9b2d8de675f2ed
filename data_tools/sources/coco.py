"""Read COCO JSON files of instances, of captions, or of both."""

import logging
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from data_tools.errors import BadSample, UserError, placed
from data_tools.media import labels, pictures
from data_tools.packing import media_files
from data_tools.packing.ids_and_classes import Classes, class_name, id_text, usual_spellings
from data_tools.packing.media_files import Files
from data_tools.shards.record import BAD_ROW, Entry, Record, Skip, Source
from data_tools.sources import options
from data_tools.util import progress
from data_tools.util.json_stream import sections
from data_tools.util.scratch import Groups

log = logging.getLogger(__name__)

# Boxes are rounded, and some tools draw them a little inside the outline.
_BOX_SLACK = 2.0
_PROBED_IMAGES = 50
# The key that each section's objects must have.
_ID_KEYS = {"images": "id", "annotations": "image_id", "categories": "id"}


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
    classes: options.Classes = None,
    drawn_on: options.DrawnOn = None,
) -> Source[Files]:
    """COCO instances, as polygons or RLE, and captions. Images without annotations are kept."""
    files = [file for path in annotations for file in _json_files(path, split)]
    if captions:
        files.append(captions)
    coco = Coco(all_captions=all_captions, drawn_on=drawn_on, classes=classes)
    return Source(lambda _: coco.entries(files, images), load, coco.attributes, identify=media_files.identify)


@dataclass(kw_only=True)
class Coco:
    """Join COCO's images to their annotations, on disk, and list each image as a record."""

    all_captions: bool
    drawn_on: labels.DrawnOn | None
    # A file or dataset that lists the classes in the order of their labels.
    classes: Path | None = None

    def __post_init__(self) -> None:
        self.attributes: dict[str, Any] = {}
        self._by_image = Groups()
        # Which of "image", "caption" and "instance" the files hold.
        self._kinds: set[str] = set()
        # The first few file names, by which the images' folder is found.
        self._names: list[str] = []
        self._categories: dict[str, dict[str, Any]] = {}
        # How often each warning applies, and the first place where it did.
        self._notes: Counter[str] = Counter()
        self._examples: dict[str, str] = {}

    def entries(self, files: list[Path], images: Path | None) -> Iterator[Entry[Files] | Skip]:
        """List the images of these files. Without `images`, their folder is looked for nearby."""
        for file in files:
            yield from self._read(file)
        if not self._names:
            raise UserError(f"{files[0]}: has no list of 'images', so it is not a COCO file")
        folder = images or _images_folder(files[0], self._names)
        self._number_categories(files[0])
        for items in self._by_image.drain():
            try:
                yield from self._image(items, folder)
            except BadSample as error:
                yield Skip(BAD_ROW, str(error))
        for note, count in self._notes.items():
            log.warning("%s %s, such as %s", f"{count:,}", note, self._examples[note])

    def _read(self, file: Path) -> Iterator[Skip]:
        """Stream one JSON file into the tables, and yield its malformed rows."""
        with sections(file) as found:
            for section in found:
                key = _ID_KEYS.get(section.name)
                for position, item in section.entries if key and section.is_list else ():
                    progress.show()
                    place = f"{file}, {section.name} row {position + 1}"
                    if not isinstance(item, dict) or item.get(key) is None:
                        yield Skip(BAD_ROW, f"{place}: expected an object with {key!r}")
                    elif section.name == "categories":
                        name = item[key] if item.get("name") in (None, "") else item["name"]
                        self._categories[id_text(item[key])] = {"category": class_name(name)}
                    else:
                        kind = "image" if section.name == "images" else _annotation_kind(item)
                        self._kinds.add(kind)
                        self._by_image.add(id_text(item[key]), (kind, str(file), place, item))
                        if kind == "image" and len(self._names) < _PROBED_IMAGES:
                            self._names.append(_file_name(item))

    def _number_categories(self, file: Path) -> None:
        """Give the categories labels that count from 0, in the order of their ids, which may have gaps.

        Those whose names differ only in letter case are one class. Those with the very same name stay apart.
        """
        ids = sorted(self._categories, key=lambda name: (len(name) if name.isdecimal() else 99, name))
        categories = [self._categories[name] for name in ids]
        names = [category["category"] for category in categories]
        if self.classes:
            classes = Classes.choose(names, self.classes, file)
        else:
            usual = usual_spellings(Counter(names), file)
            classes = Classes([name for name in names if usual[name] == name])
        for position, category in enumerate(categories):
            name = classes.spelling(category["category"])
            category.update(category=name, label=position if classes.names == names else classes.label(name))
        if "instance" in self._kinds:
            self.attributes.update(classes.attributes())

    def _image(self, items: list[Any], folder: Path) -> Iterator[Entry[Files] | Skip]:
        """List one image, given the (kind, file, place, object) of every row that has its id."""
        listed = [(file, place, item) for kind, file, place, item in items if kind == "image"]
        if not listed:
            for _, _, place, item in items:
                yield Skip(BAD_ROW, f"{place}: no image has the id {item['image_id']!r}")
            return
        file, place, image = listed[0]
        name = id_text(image["id"])
        for other_file, other_place, other in listed[1:]:
            if other_file == file or _file_name(other) != _file_name(image):
                # Its annotations could be meant for either image.
                raise BadSample(f"{other_place}: the id {name!r} is already used by {place}")
        if not _file_name(image):
            raise BadSample(f"{place}: has no 'file_name'")
        fields = {**image, "id": name}
        if "instance" in self._kinds or "caption" not in self._kinds:
            fields["instances"] = [
                self._instance(row, item) for kind, _, row, item in items if kind == "instance"
            ]
        texts = [str(item["caption"] or "").strip() for kind, _, _, item in items if kind == "caption"]
        captions = [{"caption": text} for text in texts if text]
        if "caption" in self._kinds and not captions:
            self._note("images have no caption, and are kept", place)
        samples = range(len(captions))[: None if self.all_captions else 1]
        path = str(folder / _file_name(image))
        yield media_files.entry(
            name, place, fields, [path], annotations=captions, samples=samples, drawn_on=self.drawn_on
        )

    def _instance(self, place: str, item: dict[str, Any]) -> labels.Instance:
        """Check one annotation, make its box hold its polygons, and add its category's name and label."""
        with placed(place):
            instance = labels.checked_instance(
                {key: value for key, value in item.items() if key != "image_id"}
            )
            category = id_text(item.get("category_id"))
            if self._categories and category not in self._categories:
                raise BadSample(f"no category has the id {item.get('category_id')!r}")
            if self._categories and self._categories[category]["label"] is None:
                raise BadSample(
                    f"the class {self._categories[category]['category']!r} is not among --classes"
                )
        rings = instance.get("segmentation")
        if isinstance(rings, list) and rings:
            tight = labels.box_around(np.concatenate(rings).reshape(-1, 2))
            if not instance.get("bbox"):
                instance["bbox"] = tight
            elif not _holds(instance["bbox"], tight):
                instance["bbox"] = tight
                self._note("boxes did not hold their polygons, and are recomputed", place)
        for key in instance.keys() & {"id", "category_id", "iscrowd"}:
            if re.fullmatch(r"0|[1-9]\d{0,18}", id_text(instance[key])):
                instance[key] = int(id_text(instance[key]))
        return instance | self._categories.get(category, {})

    def _note(self, note: str, place: str) -> None:
        self._notes[note] += 1
        self._examples.setdefault(note, place)


def load(files: Files) -> Record:
    """Load one image, with its size and its instances as they are once any EXIF rotation is applied."""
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
    """Turn instances to match the upright image, given the (width, height) that the JSON states."""
    outlines = (instance.get("segmentation") for instance in instances)
    sizes = {tuple(outline["size"][::-1]) for outline in outlines if isinstance(outline, dict)}
    if all(size):
        sizes.add(tuple(map(_side, size)))
    if len(sizes) > 1:
        raise BadSample(f"its size and those of its RLE masks differ: {sorted(sizes)}")
    turn = labels.turn_needed(header, next(iter(sizes), None), drawn_on)
    if not any(turn):
        return instances
    return [
        labels.transform_instance(instance, header.stored_size, turn, header.size) for instance in instances
    ]


def _side(value: Any) -> int:
    text = id_text(value)
    if not text.isdecimal():
        raise BadSample(f"{text[:60]!r} is not a width or height")
    return int(text)


def _annotation_kind(item: dict[str, Any]) -> str:
    is_caption = "caption" in item and not item.keys() & {"bbox", "segmentation", "keypoints"}
    return "caption" if is_caption else "instance"


def _file_name(image: dict[str, Any]) -> str:
    return str(image.get("file_name") or "").strip()


def _holds(box: list[float], inner: list[float]) -> bool:
    """Tell whether one COCO box contains another, give or take `_BOX_SLACK` pixels."""
    left, top = inner[0] - box[0], inner[1] - box[1]
    return min(left, top, box[2] - inner[2] - left, box[3] - inner[3] - top) >= -_BOX_SLACK


def _json_files(path: Path, split: str | None) -> list[Path]:
    """Return a JSON file itself, or those of one split in a COCO folder."""
    if not path.is_dir():
        if split:
            raise UserError(f"{path}: --split chooses files from a folder, and this is not one")
        return [path]
    nearby = sorted([*path.glob("*"), *path.glob("[Aa]nnotations/*")])
    found = [
        file for file in nearby if file.suffix.lower() == ".json" and not media_files.is_hidden(file.name)
    ]
    found = [file for file in found if re.match("(instances|captions)_", file.name.lower())] or found
    splits = sorted({_split_of(file) for file in found})
    chosen = [name for name in splits if not split or name == split.lower()]
    chosen = chosen or [name for name in splits if split and name.startswith(split.lower())]
    if len(chosen) != 1:
        raise UserError(
            f"{path}: name the JSON files, or pass --split with one of: {', '.join(splits) or '(none found)'}"
        )
    return [file for file in found if _split_of(file) == chosen[0]]


def _split_of(file: Path) -> str:
    return file.stem.rpartition("_")[2].lower()


def _images_folder(file: Path, names: list[str]) -> Path:
    """Find the images' folder, in the places where COCO and the usual export tools put it."""
    split = file.stem.rpartition("_")[2]
    for top in (file.parent, file.absolute().parent.parent):
        for folder in (top / split, top / "images" / split, top / "images", top / "data", top):
            if any((folder / name).is_file() for name in names):
                return folder
    raise UserError(
        f"{file}: its images, such as {names[0]!r}, are not nearby; name their folder with --images"
    )
