"""Read a table with a column of pictures or videos, or of their paths. Its other columns become fields."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from data_tools.packing import media_files
from data_tools.packing.media_files import Files
from data_tools.shards.record import Entry, Resources, Skip, Source
from data_tools.sources import options
from data_tools.sources.table.finding import find_tables
from data_tools.sources.table.records import Records
from data_tools.storage.location import locate


def source(
    tables: Annotated[
        list[str],
        typer.Argument(help="CSV, TSV, JSON, Parquet or Arrow: files, folders, patterns, or URLs of those."),
    ],
    root: Annotated[
        str | None, typer.Option(help="The folder or URL that paths start from.", show_default="the table's")
    ] = None,
    fields: options.ColumnFields = None,
    columns: Annotated[
        str | None, typer.Option(help="Names for a table without a header, such as media,label.")
    ] = None,
    optional: options.Optional = None,
    classes: options.Classes = None,
    drawn_on: options.DrawnOn = None,
) -> Source[Files]:
    """A table of pictures, videos or folders of frames, with captions, labels, masks and other fields."""
    found, missing = find_tables(tables, locate(root) if root else None)
    attributes: dict[str, Any] = {}

    def entries(resources: Resources) -> Iterator[Entry[Files] | Skip]:
        """Read every row, so that all the classes are known, and then list the records."""
        yield from missing
        origin = found[0].file if len(found) == 1 else locate(tables[0])
        records = Records(origin, fields or [], optional or [], drawn_on, resources.scratch)
        for table in found:
            for row in records.read(table, columns.split(",") if columns else []):
                if isinstance(row, Skip):
                    yield row
                else:
                    place, listed = row
                    records.add(place, table.split, listed)
        yield from records.entries(classes, attributes)

    folders = [Path(name) for name in tables if Path(name) != Path() and os.path.isdir(name)]
    return Source(
        entries,
        media_files.load,
        attributes,
        splits=[split for split in dict.fromkeys(table.split for table in found) if split],
        identify=media_files.identify,
        inputs=[*(table.file for table in found), *folders],
    )
