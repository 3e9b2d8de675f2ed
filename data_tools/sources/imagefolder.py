"""Read a folder of images or videos, with a sub-folder for each class."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from data_tools.errors import UserError
from data_tools.packing import media_files
from data_tools.packing.ids_and_classes import class_labels, class_name
from data_tools.packing.media_files import Files, has_extension, is_hidden
from data_tools.shards.mapping import MAX_FIELD_BYTES
from data_tools.shards.record import BAD_ROW, Entry, Resources, Skip, Source
from data_tools.sources import options
from data_tools.util.files import read_text

MAX_DEPTH = 32
_TRAIN_SPLITS = ("train", "training")
_SPLITS = (*_TRAIN_SPLITS, "val", "valid", "validate", "validation", "dev", "test", "testing")


def source(
    folder: Annotated[
        Path, typer.Argument(help="Holds files, class folders, or train/ and val/ with those.")
    ],
    classes: options.Classes = None,
    captions: Annotated[
        bool, typer.Option("--captions", help="Take captions from NAME.txt beside each file.")
    ] = False,
) -> Source[Files]:
    """A folder of pictures or videos, with a sub-folder for each class, if it has classes."""
    if folder.is_file():
        raise UserError(f"{folder}: is a file; give a folder, after extracting any archive")
    splits = _splits(folder)
    roots = {split: folder / split for split in splits} or {"": folder}
    labels = class_labels((name for root in roots.values() for name in _folders(root)), classes)

    def entries(resources: Resources) -> Iterator[Entry[Files] | Skip]:
        for split, root in roots.items():
            has_classes = bool(_folders(root))
            for path, name in _walk(str(root), "", frozenset()):
                if has_extension(name):
                    yield _entry(path, name, split, labels if has_classes else None, captions=captions)
                elif not (captions and has_extension(name, ["txt"])):
                    yield Skip("not a picture or video", path)

    return Source(
        entries,
        media_files.load,
        attributes={"classes": list(labels)} if labels else {},
        splits=splits,
        is_ordered=False,
        identify=media_files.identify,
        inputs=[folder],
    )


def _splits(folder: Path) -> list[str]:
    """Return the sub-folders if they are splits, such as `train` and `val`, and not classes."""
    names = _folders(folder)
    known = [name.lower() for name in names if name.lower() in _SPLITS]
    has_train = any(name in _TRAIN_SPLITS for name in known)
    return names if has_train and (len(known) > 1 or len(names) == 1) else []


def _entry(
    path: str, name: str, split: str, labels: dict[str, int] | None, *, captions: bool
) -> Entry[Files] | Skip:
    """List one file. Its id, `name`, is its path below the split's folder, and starts with its class."""
    fields: dict[str, Any] = {"id": name}
    if labels is not None:
        if "/" not in name:
            return Skip("not in a class folder", path)
        category = class_name(name.partition("/")[0])
        if category not in labels:
            return Skip(BAD_ROW, f"{path}: the class {category!r} is not among --classes")
        fields |= {"class": category, "label": labels[category], "folder": name.rpartition("/")[0]}
    if captions:
        try:
            fields["caption"] = _caption(Path(path))
        except UserError as error:
            return Skip(BAD_ROW, str(error))
    return media_files.entry(name, path, fields, [path], split=split)


def _caption(image: Path) -> str:
    """Read the caption from the `.txt` file beside an image."""
    for file in filter(Path.is_file, map(image.with_suffix, (".txt", ".TXT"))):
        text = read_text(file, MAX_FIELD_BYTES).strip()
        if text:
            return text
    raise UserError(f"{image}: has no caption in {image.stem}.txt")


def _folders(folder: Path) -> list[str]:
    with os.scandir(folder) as children:
        return sorted(child.name for child in children if child.is_dir() and not is_hidden(child.name))


def _walk(folder: str, prefix: str, above: frozenset[str]) -> Iterator[tuple[str, str]]:
    """Yield each file's path, and its name from the top. Links are followed, but not in circles."""
    real = os.path.realpath(folder)
    if real in above:
        return
    if len(above) > MAX_DEPTH:
        raise UserError(f"{folder}: nested more than {MAX_DEPTH} folders deep")
    with os.scandir(folder) as children:
        for child in children:
            if is_hidden(child.name):
                continue
            if child.is_dir():
                yield from _walk(child.path, f"{prefix}{child.name}/", above | {real})
            else:
                yield child.path, prefix + child.name
