"""Turn the rows of one or more tables into records, once all the rows have shown what their columns mean."""

import pickle
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from data_tools.errors import BadSample, at_place, placed
from data_tools.media.labels import DrawnOn
from data_tools.packing import media_files
from data_tools.packing.animated import Survey
from data_tools.packing.media_files import File, Files
from data_tools.packing.spool import Spool, Spooled
from data_tools.shards.mapping import assignments
from data_tools.shards.record import BAD_ROW, Entry, Skip
from data_tools.sources import embedded
from data_tools.sources.table.cells import column_name
from data_tools.sources.table.classes import Labels
from data_tools.sources.table.columnar import ClassNames
from data_tools.sources.table.columns import MEDIA_COLUMNS, Listed, Named, split_row
from data_tools.sources.table.finding import Table
from data_tools.sources.table.rows import check_renamed_columns, read_rows
from data_tools.storage.location import names_in
from data_tools.storage.remote import WEB, Url
from data_tools.util import progress
from data_tools.util.parallel import threaded_map
from data_tools.util.scratch import Groups

# The first of these that a table has gives the captions, if it has no `caption`.
CAPTION_COLUMNS = ("captions", "text", "title", "txt", "sentence", "prompt", "description")
_DOWNLOADS = 16


class _Row(NamedTuple):
    """A row that waits for the others. `place` is its file and row, for messages."""

    place: str
    split: str
    listed: Listed


class Records:
    """Collect rows with `read` and `add`, and then list their records with `entries`."""

    def __init__(
        self,
        origin: object,
        fields: Sequence[str],
        optional: Collection[str],
        drawn_on: DrawnOn | None,
        scratch: Path,
    ) -> None:
        """Start with no rows.

        Args:
            origin: The whole source, for messages.
            fields: The user's `NAME=COLUMN` assignments.
            optional: The fields that a row may lack.
            drawn_on: How pictures with an EXIF rotation were labelled.
            scratch: A folder for embedded and downloaded files.
        """
        self._origin = origin
        self._renames = {name: column_name(column) for name, column in assignments(fields).items()}
        self.optional = set(optional)
        self._drawn_on = drawn_on
        self._spool = Spool(scratch)
        self._groups = Groups()
        self._labels = Labels(origin)
        self._survey = Survey()
        self._columns: set[str] = set()
        self._positions: Counter[str] = Counter()
        # The fields in which some row of each split has a value.
        self._filled: dict[str, set[str]] = defaultdict(set)
        self._caption_column: str | None = None
        self._is_remote = False
        self._animations_are_clips = False

    @property
    def file_columns(self) -> Sequence[str]:
        """The names that the column of files may have."""
        return [column for name, column in self._renames.items() if name in MEDIA_COLUMNS] or MEDIA_COLUMNS

    def read(self, table: Table, columns: Sequence[str] = ()) -> Iterator[tuple[str, Listed] | Skip]:
        """Yield the place and the content of each row of a table, or the reason why it is bad."""
        class_names: ClassNames = {}
        self._is_remote |= isinstance(table.root, Url)
        for number, row in read_rows(table.file, self.file_columns, columns, class_names=class_names):
            progress.show()
            place = f"{table.file}, row {number}"
            self._positions[table.split] += 1
            try:
                with placed(place):
                    if isinstance(row, BadSample):
                        raise row
                    self._columns.update(row)
                    cells = self._labels.named(self._renamed(row), self._renamed(class_names))
                    listed = split_row(cells, table, self._spool, self._positions[table.split])
            except BadSample as error:
                yield Skip(BAD_ROW, str(error))
            else:
                yield place, listed

    def add(self, place: str, split: str, listed: Listed) -> None:
        """Keep a row. Those with the same id and files become the samples of one record."""
        self._labels.note(listed.fields)
        self._filled[split].update(listed.fields.keys() - CAPTION_COLUMNS)
        self._filled[split].update(name for name in CAPTION_COLUMNS if _is_text(listed.fields.get(name)))
        if listed.is_video is None:
            self._survey.note(listed.fields["id"], listed.media[0])
        files = map(_identity, [*listed.media, *listed.masks, *listed.extras.values()])
        self._groups.add(repr((split, listed.fields["id"], *files)), pickle.dumps(_Row(place, split, listed)))

    def entries(self, classes: Path | None, attributes: dict[str, Any]) -> Iterator[Entry[Files] | Skip]:
        """List the records, and put what is known of their classes into `attributes`."""
        check_renamed_columns(self._origin, filter(None, self._renames.values()), self._columns)
        attributes.update(self._labels.settle(classes))
        self._choose_captions()
        self._animations_are_clips = self._survey.animations_are_clips()
        groups = (list(map(pickle.loads, rows)) for rows in self._groups.drain())
        for rows, downloads in threaded_map(_download, groups, _DOWNLOADS if self._is_remote else 1):
            if isinstance(downloads, BadSample):
                yield Skip(BAD_ROW, at_place(rows[0].place, downloads))
            else:
                yield from self._record(rows, downloads)

    def _renamed(self, row: dict[str, Any]) -> dict[str, Any]:
        if not self._renames:
            return row
        renamed = {name: row[column] for name, column in self._renames.items() if column in row}
        return {name: value for name, value in row.items() if name not in self._renames.values()} | renamed

    def _choose_captions(self) -> None:
        """Take the captions from another column, if no row has one and the user has not said otherwise."""
        filled = set().union(*self._filled.values())
        if "caption" not in filled and "caption" not in self._renames:
            self._caption_column = next((name for name in CAPTION_COLUMNS if name in filled), None)
        for in_split in self._filled.values():
            if self._caption_column in in_split:
                in_split.add("caption")
        if self._caption_column and filled & {"label", "class"}:  # There, a title may be only a remark.
            self.optional.add("caption")

    def _record(self, rows: list[_Row], downloads: "_Downloads") -> Iterator[Entry[Files] | Skip]:
        """List rows about the same files as the samples of one record, which stores the files once."""
        samples = []
        first_places: dict[str, str] = {}
        for place, split, listed in rows:
            try:
                first = first_places.setdefault(repr(listed.fields), place)
                if first != place and not listed.may_repeat:
                    earlier = first.removeprefix(f"{place.rpartition(', ')[0]}, ")
                    raise BadSample(
                        f"the id {listed.fields['id'][:60]!r} is already used by {earlier}, which it repeats"
                    )
                samples += self._samples(listed.fields, split)
            except BadSample as error:
                yield Skip(BAD_ROW, f"{place}: {error}")
        if samples:
            yield self._entry(rows[0], samples, downloads)

    def _entry(
        self, row: _Row, samples: list[dict[str, Any]], downloads: "_Downloads"
    ) -> Entry[Files] | Skip:
        """List the record of these samples, whose files are those of `row`."""

        def local(files: Sequence[Named]) -> Iterator[File]:
            for file in files:
                if isinstance(file, Url):
                    yield from (self._spool.add(*download) for download in downloads[file])
                else:
                    yield file

        listed = row.listed
        shared, own = _share_fields(samples) if len(samples) > 1 else (samples[0], [])
        name = shared["id"]
        place = row.place if row.place == str(listed.media[0]) else f"{row.place} (id {name[:60]!r})"
        entry = media_files.entry(
            " ".join([name, *map(_identity, listed.media)]) if listed.may_repeat else name,
            place,
            shared,
            list(local(listed.media)),
            masks=list(local(listed.masks)),
            extras={member: next(local([file])) for member, file in listed.extras.items()},
            may_be_animated=self._animations_are_clips if listed.is_video is None else listed.is_video,
            annotations=own,
            samples=range(len(own)),
            drawn_on=self._drawn_on,
            split=row.split,
        )
        if isinstance(entry, Skip):
            return entry
        # Columns of files are not stored as fields, but a split can group by them.
        paths = {
            self._renames.get(column, column): list(map(_identity, files))
            for column, files in listed.file_columns.items()
        }
        return entry._replace(fields={**paths, **entry.fields})

    def _samples(self, fields: dict[str, Any], split: str) -> list[dict[str, Any]]:
        """Check a row's fields, and return its samples: one for each caption."""
        fields = _with_listed_instances(fields)
        if self._caption_column in fields:
            fields = {**fields, "caption": fields[self._caption_column]}
            if isinstance(fields["caption"], list):
                del fields[self._caption_column]
        for name in sorted(({"caption", "label", "class"} & self._filled[split]) - self.optional):
            if fields.get(name) in (None, "", []):
                raise BadSample(f"has no {name}; if some rows have none, pass --optional {name}")
        fields = self._labels.apply(fields)
        captions = fields.get("caption")
        if captions is None:
            return [fields]
        if isinstance(captions, str | int | float):
            return [{**fields, "caption": str(captions).strip()}]
        if captions != [] and not _is_text(captions):
            raise BadSample("a caption must be text, or a list of texts")
        return [{**fields, "caption": text.strip()} for text in captions or [""]]


# The name and bytes of a remote file, or of each picture in a remote folder.
_Downloads = dict[Url, list[tuple[str, bytes]]]


def _download(rows: list[_Row]) -> tuple[list[_Row], _Downloads | BadSample]:
    """Return a record's rows with their remote files, or with the reason why one cannot be had."""
    listed = rows[0].listed
    downloads = {}
    try:
        for file in (*listed.media, *listed.masks, *listed.extras.values()):
            if isinstance(file, Url):
                downloads[file] = [(str(one), embedded.download(one)) for one in _files_at(file)]
    except BadSample as error:
        return rows, error
    return rows, downloads


def _files_at(place: Url) -> list[Url]:
    """Return a remote file, or the pictures in a folder of frames. A web server's cannot be listed."""
    if place.protocol in WEB or media_files.has_extension(place.name) or place.is_file():
        return [place]
    names = media_files.frame_names(names_in(place))
    if not names:
        raise BadSample(f"{place}: no such file, or folder of pictures")
    return [place / name for name in names]


def _identity(file: Named) -> str:
    return file.digest.hex() if isinstance(file, Spooled) else str(file)


def _is_text(value: Any) -> bool:
    """Tell whether a cell is text, or a list of one or more texts."""
    texts = value if isinstance(value, list) else [value]
    return bool(texts) and all(isinstance(text, str) for text in texts)


def _with_listed_instances(fields: dict[str, Any]) -> dict[str, Any]:
    """Make `instances` a list of objects, where Hugging Face has saved it as an object of lists."""
    found = fields.get("instances")
    if not isinstance(found, dict) or not all(isinstance(values, list) for values in found.values()):
        return fields
    if len(set(map(len, found.values()))) > 1:
        raise BadSample("the lists in its instances differ in length")
    return {
        **fields,
        "instances": [dict(zip(found, one, strict=True)) for one in zip(*found.values(), strict=True)],
    }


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
