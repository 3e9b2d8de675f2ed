"""Read conversations, or plain text, with any pictures that they are about.

A record has an `id`, and either `text` or `messages` (see `messages.py`) with perhaps `tools`. Its pictures
are its frames, in the order of their `<image>` marks. It holds no tokens, so it serves any model.
"""

import json
from collections.abc import Iterator
from functools import partial
from typing import Annotated

import typer
import xxhash

from data_tools.errors import BadSample, at_place
from data_tools.packing import media_files
from data_tools.packing.media_files import Files
from data_tools.shards.record import BAD_ROW, Entry, Record, Resources, Skip, Source
from data_tools.sources.chat.columns import Columns
from data_tools.sources.chat.images import image_file
from data_tools.sources.chat.rows import read_rows
from data_tools.sources.table.rows import check_renamed_columns
from data_tools.storage.location import Location, locate


def source(
    file: Annotated[str, typer.Argument(help="A JSON, JSON Lines, Parquet or Arrow file, or its URL.")],
    root: Annotated[
        str | None, typer.Option(help="What the paths of pictures start from.", show_default="its folder")
    ] = None,
    fields: Annotated[
        list[str] | None,
        typer.Option("--field", metavar="NAME=COLUMN", help="Such as prompt=problem or completion=solution."),
    ] = None,
    text_only: Annotated[
        bool, typer.Option("--text-only", help="Read no pictures, and take <image> as ordinary text.")
    ] = False,
) -> Source[Files]:
    """Conversations as messages, ShareGPT, Alpaca or prompts and completions, or plain text."""
    columns = Columns(fields or [], text_only=text_only)
    path = locate(file)
    entries = partial(_entries, path, locate(root) if root else path.parent, columns)
    return Source(entries, _load, identify=_identify, inputs=[path])


def _entries(
    file: Location, root: Location, columns: Columns, resources: Resources
) -> Iterator[Entry[Files] | Skip]:
    """List a record for each row of the file."""
    seen_columns: set[str] = set()
    for position, (number, row) in enumerate(read_rows(file), 1):
        place = f"{file}, row {number}"
        try:
            if isinstance(row, BadSample):
                raise row
            seen_columns.update(row)
            fields, images = columns.parse(row)
            paths = [image_file(image, root, resources.scratch) for image in images]
        except BadSample as error:
            yield Skip(BAD_ROW, at_place(place, error))
        else:
            # The position names the entry, as published files often give one id to several conversations.
            yield media_files.entry(str(position), place, {"id": str(position), **fields}, paths)
    check_renamed_columns(file, columns.renames.values(), seen_columns)


def _load(files: Files) -> Record:
    """Read a conversation's pictures, and return its record."""
    record = media_files.load(files)
    if record.video:
        raise BadSample(f"{files.media[0]}: is a video, and a conversation can only have pictures")
    return record


def _identify(files: Files) -> Iterator[bytes]:
    """Yield what no two splits may share: each picture, or without any, the conversation itself."""
    if files.media:
        yield from media_files.identify(files)
    else:
        content = files.fields.get("messages") or files.fields["text"]
        yield xxhash.xxh3_128_digest(json.dumps(content, sort_keys=True).encode())
