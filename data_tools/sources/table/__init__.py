"""A table with a column of media paths. Its other columns become fields."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from data_tools.errors import BadSample, UserError
from data_tools.media.labels import DrawnOn
from data_tools.packing import media_files
from data_tools.packing.media_files import Files
from data_tools.packing.values import id_text
from data_tools.shards.mapping import assignments
from data_tools.shards.record import BAD_ROW, Entry, Skip, Source
from data_tools.sources import options
from data_tools.sources.table.classes import Labels
from data_tools.sources.table.rows import column_name, read_rows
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


class _Reader:
    def __init__(
        self, path: Path, root: str, renames: dict[str, str], optional: set[str], drawn_on: DrawnOn | None
    ) -> None:
        self.path, self.root, self.drawn_on = path, root, drawn_on
        self.renames, self.optional = renames, optional
        self.attributes: dict[str, Any] = {}
        # The columns that some row has, and the fields in which some row has a value.
        self._columns, self._filled, self._labels = set[str](), set[str](), Labels(path)

    def entries(self, columns: list[str], classes: Path | None) -> Iterator[Entry[Files] | Skip]:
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
        if unused := [column for column in self.renames.values() if column not in self._columns]:
            raise UserError(f"{self.path}: has no column {unused[0]!r}, which --field names")
        if names := self._labels.settle(classes):
            self.attributes["classes"] = names
        for rows in records.drain():
            yield from self._record(rows)

    def _parse(self, row: dict[str, Any]) -> tuple[dict[str, Any], list[str], list[str]]:
        self._columns.update(row)
        renamed = {name: row[column] for name, column in self.renames.items() if column in row}
        row = {name: value for name, value in row.items() if name not in self.renames.values()} | renamed
        fields = {name: value for name, value in row.items() if value not in ("", None)}
        media, masks = (_paths(fields, names) for names in (MEDIA_COLUMNS, MASK_COLUMNS))
        if not media:
            raise BadSample(f"names no file; its columns are {list(row)}")
        fields["id"] = id_text(fields.get("id", media[0]))
        if isinstance(caption := fields.get("caption"), dict | list):
            if not isinstance(caption, list) or not all(isinstance(text, str) for text in caption):
                raise BadSample("a caption must be text, or a list of texts")
        elif caption is not None:
            fields["caption"] = str(caption).strip()
        self._labels.note(fields)
        self._filled.update(fields)
        return fields, media, masks

    def _record(self, rows: list[Any]) -> Iterator[Entry[Files] | Skip]:
        """Rows about the same files become samples of one record, which stores the files once."""
        samples, firsts = [], dict[str, int]()
        for number, fields, _, _ in rows:
            try:
                if (first := firsts.setdefault(repr(fields), number)) != number:
                    raise BadSample(
                        f"the id {fields['id'][:60]!r} is already used by row {first}, which it repeats"
                    )
                samples += self._samples(fields)
            except BadSample as error:
                yield Skip(BAD_ROW, f"{self.path}, row {number}: {error}")
        if not samples:
            return
        number, _, media, masks = rows[0]
        shared, own = samples[0], []
        if len(samples) > 1:
            shared = {
                name: value
                for name, value in shared.items()
                if all(one.get(name) == value for one in samples)
            }
            shared.pop("annotations", None)  # The record's own list takes this name.
            own = [{name: value for name, value in one.items() if name not in shared} for one in samples]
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
        """The columns of paths, which are not stored as fields, but which a split can group by."""
        columns = {}
        for paths, names in ((media, MEDIA_COLUMNS), (masks, MASK_COLUMNS)):
            renamed = [self.renames[name] for name in names if name in self.renames]
            for column in renamed or [name for name in names if name in self._columns][:1]:
                columns[column] = paths
        return columns

    def _samples(self, fields: dict[str, Any]) -> list[dict[str, Any]]:
        for name in sorted(({"caption", "label", "class"} & self._filled) - self.optional):
            if fields.get(name) in (None, "", []):
                raise BadSample(f"has no {name}; if some rows have none, pass --optional {name}")
        fields = self._labels.apply(fields)
        if isinstance(captions := fields.get("caption"), list):
            return [{**fields, "caption": text.strip()} for text in captions or [""]]
        return [fields]


def _paths(fields: dict[str, Any], columns: tuple[str, ...]) -> list[str]:
    """Takes the first of these columns out of the row."""
    value: Any = next((fields.pop(name) for name in columns if name in fields), [])
    paths = value if isinstance(value, list) else [value]
    if not all(isinstance(path, str) and path.strip() for path in paths):
        raise BadSample(f"expected a path or a list of paths, not {str(value)[:60]}")
    return [path.strip() for path in paths]
