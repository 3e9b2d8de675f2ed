"""Read RefCOCO, RefCOCO+ and RefCOCOg from COCO files, which list an image once for each sentence."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from data_tools.errors import UserError
from data_tools.media.labels import DrawnOn
from data_tools.packing import media_files
from data_tools.packing.media_files import Files
from data_tools.shards.record import BAD_ROW, Entry, Skip, Source
from data_tools.sources import coco, options
from data_tools.util.scratch import Groups

_IMAGES = "train2014"


def source(
    annotations: Annotated[
        list[Path], typer.Argument(help="Files such as refcoco/instances_refcoco_train.json.")
    ],
    images: Annotated[
        Path | None, typer.Option(help="The images' folder.", show_default=f"{_IMAGES}, nearby")
    ] = None,
    drawn_on: options.DrawnOn = None,
) -> Source[Files]:
    """RefCOCO, RefCOCO+ and RefCOCOg. An image is stored once, with the sentences of all the files."""
    for file in annotations:
        if file.is_dir():
            raise UserError(f"{file}: is a folder; name one split's files, such as refcoco*/*_train.json")
    above = annotations[0].absolute().parent
    images = images or next(
        (top / _IMAGES for top in (above, above.parent) if (top / _IMAGES).is_dir()), None
    )
    return Source(lambda _: _entries(annotations, images, drawn_on), coco.load, identify=media_files.identify)


def _entries(
    files: list[Path], images: Path | None, drawn_on: DrawnOn | None
) -> Iterator[Entry[Files] | Skip]:
    """List each image once, with the sentences that all the files have about it."""
    by_image = Groups()
    for file in files:
        for entry in coco.Coco(all_captions=False, drawn_on=drawn_on).entries([file], images):
            if isinstance(entry, Skip):
                yield entry
                continue
            fields = entry.ticket.fields
            if not isinstance(fields.get("caption"), str) or not fields["caption"].strip():
                yield Skip(BAD_ROW, f"{entry.place}: has no 'caption'")
            elif not any(instance.get("segmentation") for instance in fields.get("instances", ())):
                yield Skip(BAD_ROW, f"{entry.place}: no annotation gives it a 'segmentation'")
            else:
                by_image.add(entry.files[0], (entry.place, entry.files[0], fields))
    for listed in by_image.drain():
        place, path, first = listed[0]
        name = str(first["file_name"]).strip()
        sentences = [
            {"caption": row["caption"].strip(), "expression": row["id"], "instances": row["instances"]}
            for _, _, row in listed
        ]
        fields = {"id": name, "width": first.get("width"), "height": first.get("height")}
        yield media_files.entry(
            name,
            place,
            fields,
            [path],
            annotations=sentences,
            samples=range(len(sentences)),
            drawn_on=drawn_on,
        )
