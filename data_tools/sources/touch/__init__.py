"""Read recordings from camera-based touch sensors: the published datasets, and a lab's own table.

Each layout lists *moments*, which are single frames (`moments.py`), and `segments.py` stores runs of them as
records. To add a dataset, write a function that lists its moments, and add it to `LAYOUTS`.
"""

from collections.abc import Iterator
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from data_tools.errors import UserError
from data_tools.shards.mapping import assignments
from data_tools.shards.record import Entry, Resources, Skip, Source
from data_tools.sources import options
from data_tools.sources.touch import pretraining, probing, recordings, segments
from data_tools.sources.touch.moments import Index, Layout

LAYOUTS: dict[str, Layout] = {
    "table": Layout(recordings.moments),
    "tag": Layout(pretraining.touch_and_go, r"contact_text_tag.*\.csv"),
    "tag-labels": Layout(probing.touch_and_go, r"(label|(.*[-_])?(train|test)(_rough)?)\.txt"),
    "objectfolder-real": Layout(pretraining.objectfolder_real, r"contact_(text_)?obj\.csv"),
    "visgel": Layout(pretraining.visgel, r"contact_visgel\.csv"),
    "cloth": Layout(pretraining.cloth, r"contact_yuan\.csv"),
    "tvl": Layout(pretraining.tvl, r"contact_text_tvl\.csv"),
    "tvl-contacts": Layout(pretraining.tvl_contacts, r"contact\.json"),
    "ssvtp": Layout(pretraining.ssvtp, folder_with="images_tac"),
    "ycb-slide": Layout(pretraining.ycb_slide, folder_with="*/dataset_[0-9]/frames"),
    "octopi": Layout(pretraining.octopi, r"contact_(text_)?octopi\.csv"),
    "tacquad": Layout(pretraining.tacquad, r"contact_(in|out)door\.csv"),
    "feel": Layout(probing.feel, r"feel\.csv", splits=probing.feel_splits),
    "objectfolder-1": Layout(partial(probing.objectfolder, version=1), splits=probing.objectfolder_splits),
    "objectfolder-2": Layout(partial(probing.objectfolder, version=2), splits=probing.objectfolder_splits),
}
LayoutName = StrEnum("LayoutName", {name: name for name in LAYOUTS})  # type: ignore[misc]


def source(
    indexes: Annotated[
        list[Path], typer.Argument(help="Your own table, or a published dataset's index file or folder.")
    ],
    layout: Annotated[
        LayoutName | None,
        typer.Option(
            case_sensitive=False,
            metavar="NAME",
            help=f"One of: {', '.join(LAYOUTS)}.",
            show_default="by the name",
        ),
    ] = None,
    root: Annotated[
        Path | None, typer.Option(help="What its paths start from.", show_default="its folder")
    ] = None,
    texts: Annotated[
        Path | None, typer.Option(help="The folder of published token files.", show_default="found nearby")
    ] = None,
    fields: Annotated[
        list[str] | None,
        typer.Option("--field", metavar="NAME=COLUMN", help="For a table, such as touch=img or item=object."),
    ] = None,
    columns: Annotated[
        str | None, typer.Option(help="Names for a table without a header, such as touch,sensor,item.")
    ] = None,
    classes: options.Classes = None,
) -> Source[segments.Segment]:
    """Touch recordings, with their photos and captions. Each frame is a still, and ends a clip."""
    for path in filter(None, [*indexes, root, texts]):
        if not path.exists():
            raise UserError(f"{path}: no such file or folder")
    renames = assignments(fields or [])
    names = columns.split(",") if columns else []
    chosen = [
        (LAYOUTS[layout] if layout else _recognise(path), Index(path, root, texts, renames, names))
        for path in indexes
    ]
    splits = {tuple(reader.splits(index)) for reader, index in chosen}
    if len(splits) > 1:
        raise UserError("these sources have different splits; pack them one at a time")
    attributes: dict[str, Any] = {}

    def entries(resources: Resources) -> Iterator[Entry[segments.Segment] | Skip]:
        moments = (moment for reader, index in chosen for moment in reader.moments(index))
        return segments.entries(moments, indexes[0], classes, attributes)

    return Source(
        entries, segments.load, attributes, splits.pop(), group_by="item", identify=segments.identify
    )


def _recognise(path: Path) -> Layout:
    """Choose a layout by an index file's name or a folder's content. Any other file is a lab's own table."""
    for layout in LAYOUTS.values():
        if layout.recognises(path):
            return layout
    if path.is_dir() or path.name.lower() in ("split.json", "label.json"):
        raise UserError(f"{path}: give a table or a dataset's index file, or name its --layout")
    return LAYOUTS["table"]
