"""Read a folder of images or videos, with a sub-folder for each class, and any metadata that it holds."""

import os
import pickle
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from data_tools.errors import UserError
from data_tools.media.labels import DrawnOn
from data_tools.packing import media_files
from data_tools.packing.animated import Survey
from data_tools.packing.ids_and_classes import Classes, case_clash, class_name, folded
from data_tools.packing.media_files import Files
from data_tools.shards.record import BAD_ROW, Entry, Resources, Skip, Source
from data_tools.sources import options
from data_tools.sources.folder_listing import Item, Kind, Listing, subfolders
from data_tools.sources.folder_metadata import read_tables, sidecar_fields
from data_tools.sources.table.columns import Listed
from data_tools.sources.table.finding import split_in
from data_tools.sources.table.records import Records


def source(
    folder: Annotated[
        Path, typer.Argument(help="Holds files, class folders, or train/ and val/ with those.")
    ],
    classes: options.Classes = None,
    captions: Annotated[
        bool, typer.Option("--captions", help="Require a caption for every file, as in NAME.txt beside it.")
    ] = False,
    metadata: Annotated[
        bool, typer.Option(help="Read tables such as metadata.csv, and NAME.txt and NAME.json beside a file.")
    ] = True,
    fields: options.ColumnFields = None,
    optional: options.Optional = None,
    drawn_on: options.DrawnOn = None,
) -> Source[Files]:
    """A folder of pictures or videos, with a sub-folder for each class, if it has classes."""
    if folder.is_file():
        raise UserError(f"{folder}: is a file; give a folder, after extracting any archive")
    if not folder.is_dir() and ":/" in str(folder):
        raise UserError("`pack imagefolder` reads local folders; `pack table` reads a URL that has a table")
    reader = _Folder(folder, classes, captions, metadata or captions, fields or [], optional or [], drawn_on)
    return Source(
        reader.entries,
        media_files.load,
        reader.attributes,
        splits=reader.splits,
        is_ordered=False,
        identify=media_files.identify,
        inputs=[folder],
    )


def _splits(names: list[str]) -> list[str]:
    """Return the sub-folders if they are splits, such as `train` and `val`, and not classes."""
    words = list(map(split_in, names))
    exact = [word for word, name in zip(words, names, strict=True) if word == name.lower()]
    has_train = "train" in exact or "training" in exact
    is_all_splits = all(words) and len(set(words)) > 1
    return names if is_all_splits or (has_train and (len(exact) > 1 or len(names) == 1)) else []


def _without_used(group: list[Item]) -> list[Item]:
    """Leave out the files that a table's row has taken."""
    used = {os.path.abspath(item.path) for item in group if item.kind == Kind.USED}
    if not used:
        return group
    return [item for item in group if item.kind == Kind.ROW or os.path.abspath(item.path) not in used]


@dataclass
class _Folder:
    """List a folder's records. They pass through `Records` if a table or JSON files give them fields."""

    path: Path
    listed_classes: Path | None
    needs_captions: bool
    reads_metadata: bool
    renames: list[str]
    optional: list[str]
    drawn_on: DrawnOn | None

    def __post_init__(self) -> None:
        self.attributes: dict[str, Any] = {}
        folders = subfolders(self.path)
        self.splits = _splits(list(folders))
        roots = {split: folders[split] for split in self.splits} or {"": self.path}
        self._class_folders = {
            split: list(map(class_name, subfolders(root))) for split, root in roots.items()
        }
        for split, names in self._class_folders.items():
            firsts: dict[str, str] = {}
            for name in names:  # Two folders side by side may well have been meant as two classes.
                if firsts.setdefault(folded(name), name) != name and not self.listed_classes:
                    raise case_clash(roots[split], firsts[folded(name)], name)
        self._has_tables = False

    def entries(self, resources: Resources) -> Iterator[Entry[Files] | Skip]:
        """List every picture and video, and each file that is left out."""
        listing = Listing(self.path)
        records = Records(self.path, self.renames, self.optional, self.drawn_on, resources.scratch)
        if self.reads_metadata:
            self._follow_tables((yield from read_tables(listing, records)))
        uses_records = self._has_tables or (self.reads_metadata and listing.has_json)
        if not self._has_tables:
            records.optional.add("caption")
        names = Counter(name for names in self._class_folders.values() for name in names)
        classes = Classes([]) if uses_records else Classes.choose(names, self.listed_classes, self.path)
        self.attributes.update(classes.attributes())
        survey = Survey()
        for item in listing.media():
            survey.note(item.name, item.path)
        may_be_animated = survey.animations_are_clips()
        for found in (found for group in listing.groups() for found in self._samples(group)):
            if isinstance(found, Skip):
                yield found
            elif uses_records:
                records.add(*found)
            else:
                yield self._entry(*found, classes, may_be_animated=may_be_animated)
        if uses_records or self.renames:
            yield from records.entries(self.listed_classes, self.attributes)

    def _follow_tables(self, folders: set[str]) -> None:
        """Given the folders of the tables' files, drop the classes if all lie in one, such as `data/`."""
        self._has_tables = bool(folders)
        tops = {self._split_and_name(f"{folder}/")[1].partition("/")[0] for folder in folders}
        if len(tops) == 1:
            self._class_folders = {split: [] for split in self._class_folders}

    def _split_and_name(self, name: str) -> tuple[str, str]:
        split, _, rest = name.partition("/")
        return (split, rest) if self.splits else ("", name)

    def _samples(self, group: list[Item]) -> Iterator[tuple[str, str, Listed] | Skip]:
        """Yield the place, split and content of each sample among files that share a name."""
        items = _without_used(group)
        media = [item for item in items if item.kind in (Kind.MEDIA, Kind.ROW)]
        masks = [item for item in items if item.kind in (Kind.MASK, Kind.MASK_OR_MEDIA)]
        others = [item for item in items if item.kind == Kind.OTHER]
        if not media:
            media = [item for item in masks if item.kind == Kind.MASK_OR_MEDIA]
            yield from (
                Skip(BAD_ROW, f"{item.path}: is a mask, and no picture has its name")
                for item in masks
                if item not in media
            )
            masks = []
        for item in items:
            if item.kind == Kind.UNREADABLE:  # A camera saves its raw file beside the JPEG.
                cause = "another form of a picture" if media else BAD_ROW
                yield Skip(cause, f"{item.path}: this format cannot be read; convert it to JPEG or PNG")
        fields: dict[str, Any] = {}
        if media and others and self.reads_metadata:
            try:
                fields, others = sidecar_fields(others, needs_caption=self.needs_captions)
            except UserError as error:
                yield Skip(BAD_ROW, str(error))
                return
        yield from (Skip("not a picture or video", item.path) for item in others)
        yield from (self._sample(item, masks, fields) for item in media)

    def _sample(
        self, item: Item, masks: list[Item], beside: dict[str, Any]
    ) -> tuple[str, str, Listed] | Skip:
        """Give a file, or a table's row, its id, its class, its masks and the fields from beside it."""
        split, name = self._split_and_name(item.name)
        if not name:
            return Skip(BAD_ROW, f"{item.path}: is in none of the splits {', '.join(self.splits)}")
        listed = pickle.loads(item.content) if item.kind == Kind.ROW else Listed({"id": name}, [item.path])
        listed.masks = listed.masks or [mask.path for mask in masks]
        fields = listed.fields = beside | listed.fields
        if listed.is_named_by_path and len(listed.media) == 1 and media_files.has_extension(fields["id"]):
            fields["id"] = name
        if self.needs_captions and "caption" not in fields and item.kind != Kind.ROW:
            return Skip(BAD_ROW, f"{item.path}: has no caption in {Path(name).stem}.txt")
        if self._class_folders[split]:
            has_label_name = isinstance(fields.get("label"), str) and not fields["label"].isdecimal()
            if "/" not in name and "label" not in fields and "class" not in fields:
                return Skip(BAD_ROW, f"{item.path}: is not in a class's folder, as other pictures are")
            if "/" in name and not has_label_name:
                fields.setdefault("class", class_name(name.partition("/")[0]))
            fields.setdefault("folder", name.rpartition("/")[0])
        return item.path, split, listed

    def _entry(
        self, path: str, split: str, listed: Listed, classes: Classes, *, may_be_animated: bool
    ) -> Entry[Files] | Skip:
        """List a file whose class, if it has one, is its folder."""
        fields = listed.fields
        if "class" in fields:
            label = classes.label(fields["class"])
            if label is None:
                return Skip(BAD_ROW, f"{path}: the class {fields['class']!r} is not among --classes")
            fields |= {"class": classes.names[label], "label": label}
        masks = list(map(str, listed.masks))
        return media_files.entry(
            fields["id"],
            path,
            fields,
            [path],
            masks=masks,
            may_be_animated=may_be_animated,
            drawn_on=self.drawn_on,
            split=split,
        )
