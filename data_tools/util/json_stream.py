"""Walk a JSON file of any size one entry at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import ijson

from data_tools.errors import UserError
from data_tools.util.files import MAX_NESTING, open_text

# An entry is built whole: an image, an annotation, a feature, or a video's captions.
MAX_ENTRY_LENGTH = 64 << 20
_LONGEST_READ = 4 << 20


class Section:
    """The value of one top-level key. Its entries are built one by one, as they are asked for."""

    def __init__(self, name: str, events: Iterator[tuple[str, Any]], stream: "_Utf8") -> None:
        self.name, self._events, self._path = name, events, stream.path
        self._stream = stream
        self._opening, _ = next(events)
        self.is_list = self._opening == "start_array"
        self.entries = self._entries()

    def _entries(self) -> Iterator[tuple[Any, Any]]:
        """Key and value of a mapping's entries, or position and value of a list's."""
        if self._opening not in ("start_map", "start_array"):
            return
        for position, (event, value) in enumerate(self._events):
            self._stream.entry_length = 0
            if event in ("end_map", "end_array"):
                return
            yield (
                (position, self._build(event, value))
                if self.is_list
                else (value, self._build(*next(self._events)))
            )

    def _build(self, event: str, value: Any, depth: int = 1) -> Any:
        if event not in ("start_map", "start_array"):
            return value
        if depth > MAX_NESTING:
            raise UserError(f"{self._path}: {self.name!r} is nested more than {MAX_NESTING} levels deep")
        if event == "start_map":
            entries = {}
            for event, key in self._events:
                if event == "end_map":
                    break
                entries[key] = self._build(*next(self._events), depth + 1)
            return entries
        items = []
        for event, value in self._events:
            if event == "end_array":
                break
            # Most of a COCO file is numbers in lists.
            items.append(value if event == "number" else self._build(event, value, depth + 1))
        return items


class _Utf8:
    """Re-encodes text for the parser, counts lines for its errors, and limits the length of an entry."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self._file, self.lines = file, (1, 1)
        self.path = path
        # Characters read since the last entry began.
        self.entry_length = 0

    def read(self, size: int) -> bytes:
        if self.entry_length > MAX_ENTRY_LENGTH:
            limit = f"{MAX_ENTRY_LENGTH >> 20} MiB"
            raise UserError(f"{self.path}, line {self.lines[1]}: an entry is over the {limit} limit")
        # The parser scans an unfinished string anew with each read, so a long one is given in long pieces.
        if text := self._file.read(size and min(max(size, self.entry_length), _LONGEST_READ)):
            self.entry_length += len(text)
            self.lines = (self.lines[1], self.lines[1] + text.count("\n"))
        return text.encode()


@contextmanager
def sections(path: Path) -> Iterator[Iterator[Section]]:
    with open_text(path) as file:
        stream = _Utf8(file, path)
        try:
            yield _sections(ijson.basic_parse(stream, use_float=True), stream)
        except ijson.JSONError as error:
            message = (
                error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
            )
            first, last = stream.lines
            place = f"line {first}" if first == last else f"lines {first}–{last}"
            raise UserError(f"{path}, {place}: invalid JSON: {message.strip()}") from None


def _sections(events: Iterator[tuple[str, Any]], stream: _Utf8) -> Iterator[Section]:
    if next(events)[0] != "start_map":
        raise UserError(f"{stream.path}: expected a JSON object at the top level")
    for event, name in events:
        if event == "map_key":
            stream.entry_length = 0
            section = Section(name, events, stream)
            yield section
            for _ in section.entries:
                pass
