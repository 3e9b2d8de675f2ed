"""Read a table with a column of media paths. Its other columns become fields."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from data_tools.errors import BadSample
from data_tools.media.labels import DrawnOn
from data_tools.packing import media_files
from data_tools.packing.ids_and_classes import id_text
from data_tools.packing.media_files import Files
from data_tools.shards.mapping import assignments
from data_tools.shards.record import BAD_ROW, Entry, Skip, Source
from data_tools.sources import options
from data_tools.sources.table.classes import Labels
from data_tools.sources.table.rows import check_renamed_columns, column_name, read_rows
from data_tools.util import progress
from data_tools.util.scratch import Groups

# In order of preference.
MEDIA_COLUMNS = (
    *("media", "image", "video", "path", "frames", "file", "img"),
    *(
        f"{kind}{gap}{word}"
        for kind in ("file", "image", "video", "img")
        for word in ("path", "name", "file")
        for gap in ("_", "", " ")
    ),
)
MASK_COLUMNS = ("masks", "mask", "mask_path")


def source(
    table: Annotated[Path, typer.Argument(help="A CSV, TSV or JSON Lines file.")],
    root: Annotated[
        Path | None, typer.Option(help="What its paths start from.", show_default="its folder")
    ] = None,
    fields: Annotated[
        list[str] | None,
        typer.Option("--field", metavar="NAME=COLUMN", help="Such as media=img or caption=text."),
    ] = None,
    columns: Annotated[
        str | None, typer.Option(help="Names for a table without a header, such as media,label.")
    ] = None,
    optional: options.Optional = None,
    classes: options.Classes = None,
    drawn_on: options.DrawnOn = None,
) -> Source[Files]:
    """A table of pictures, videos or folders of frames, with captions, labels, masks and other fields."""
    renames = {name: column_name(column) for name, column in assignments(fields or []).items()}
    reader = _Reader(table, str(root or table.parent), renames, set(optional or []), drawn_on)
    return Source(
        lambda _: reader.entries(columns.split(",") if columns else [], classes),
        media_files.load,
        reader.attributes,
        identify=media_files.identify,
    )


@dataclass
class _Reader:
    """Turn a table's rows into records. `renames` maps a field to the column that `--field` gave it."""

    path: Path
    root: str
    renames: dict[str, str]
    optional: set[str]
    drawn_on: DrawnOn | None

    def __post_init__(self) -> None:
        self.attributes: dict[str, Any] = {}
        self._labels = Labels(self.path)
        # The columns that some row has, and the fields in which some row has a value.
        self._columns: set[str] = set()
        self._filled: set[str] = set()

    def entries(self, columns: list[str], classes: Path | None) -> Iterator[Entry[Files] | Skip]:
        """Read every row, so that all the classes are known, and then list the records."""
        records = Groups()
        known = [self.renames["media"]] if "media" in self.renames else MEDIA_COLUMNS
        for number, row in read_rows(self.path, known, columns):
            progress.show()
            try:
                if isinstance(row, BadSample):
                    raise row
                fields, media, masks = self._parse(row)
                records.add(repr((fields["id"], media, masks)), (number, fields, media, masks))
            except BadSample as error:
                yield Skip(BAD_ROW, f"{self.path}, row {number}: {error}")
        check_renamed_columns(self.path, self.renames.values(), self._columns)
        self.attributes.update(self._labels.settle(classes))
        for rows in records.drain():
            yield from self._record(rows)

    def _parse(self, row: dict[str, Any]) -> tuple[dict[str, Any], list[str], list[str]]:
        """Split a row into its fields, its media's paths and its masks' paths."""
        self._columns.update(row)
        renamed = {name: row[column] for name, column in self.renames.items() if column in row}
        row = {name: value for name, value in row.items() if name not in self.renames.values()} | renamed
        fields = {name: value for name, value in row.items() if value not in ("", None)}
        media = _pop_paths(fields, MEDIA_COLUMNS)
        masks = _pop_paths(fields, MASK_COLUMNS)
        if not media:
            raise BadSample(f"names no file; its columns are {list(row)}")
        fields["id"] = id_text(fields.get("id", media[0]))
        caption = fields.get("caption")
        if isinstance(caption, str | int | float):
            fields["caption"] = str(caption).strip()
        elif isinstance(caption, dict) or not all(isinstance(text, str) for text in caption or ()):
            raise BadSample("a caption must be text, or a list of texts")
        self._labels.note(fields)
        self._filled.update(fields)
        return fields, media, masks

    def _record(self, rows: list[Any]) -> Iterator[Entry[Files] | Skip]:
        """List rows about the same files as the samples of one record, which stores the files once."""
        samples = []
        first_rows: dict[str, int] = {}
        for number, fields, _, _ in rows:
            try:
                first = first_rows.setdefault(repr(fields), number)
                if first != number:
                    raise BadSample(
                        f"the id {fields['id'][:60]!r} is already used by row {first}, which it repeats"
                    )
                samples += self._samples(fields)
            except BadSample as error:
                yield Skip(BAD_ROW, f"{self.path}, row {number}: {error}")
        if not samples:
            return
        number, _, media, masks = rows[0]
        shared, own = _share_fields(samples) if len(samples) > 1 else (samples[0], [])
        entry = media_files.entry(
            shared["id"],
            f"{self.path}, row {number} (id {shared['id'][:60]!r})",
            shared,
            [os.path.join(self.root, path) for path in media],
            masks=[os.path.join(self.root, path) for path in masks],
            annotations=own,
            samples=range(len(own)),
            drawn_on=self.drawn_on,
        )
        if isinstance(entry, Entry):
            entry = entry._replace(fields={**self._file_columns(media, masks), **entry.fields})
        yield entry

    def _file_columns(self, media: list[str], masks: list[str]) -> dict[str, list[str]]:
        """Return the columns of paths, which are not stored as fields, but which a split can group by."""
        columns = {}
        for paths, names in ((media, MEDIA_COLUMNS), (masks, MASK_COLUMNS)):
            renamed = [self.renames[name] for name in names if name in self.renames]
            for column in renamed or [name for name in names if name in self._columns][:1]:
                columns[column] = paths
        return columns

    def _samples(self, fields: dict[str, Any]) -> list[dict[str, Any]]:
        """Check a row's fields, and return its samples: one for each caption."""
        for name in sorted(({"caption", "label", "class"} & self._filled) - self.optional):
            if fields.get(name) in (None, "", []):
                raise BadSample(f"has no {name}; if some rows have none, pass --optional {name}")
        fields = self._labels.apply(fields)
        captions = fields.get("caption")
        if isinstance(captions, list):
            return [{**fields, "caption": text.strip()} for text in captions or [""]]
        return [fields]


def _share_fields(samples: list[dict[str, Any]]) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Return the fields on which all of a record's samples agree, and each sample's other fields."""
    shared = {
        name: value
        for name, value in samples[0].items()
        # The record's own list of its samples takes the name "annotations".
        if name != "annotations" and all(sample.get(name) == value for sample in samples)
    }
    return shared, [
        {name: value for name, value in sample.items() if name not in shared} for sample in samples
    ]


def _pop_paths(fields: dict[str, Any], columns: tuple[str, ...]) -> list[str]:
    """Remove from a row the first of these columns that it has, and return that column's paths."""
    return media_files.path_list(next((fields.pop(name) for name in columns if name in fields), []))
