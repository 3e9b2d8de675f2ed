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
# The parser's event that closes each kind of container.
_CLOSING = {"start_map": ("end_map", None), "start_array": ("end_array", None)}


class Section:
    """The value of one top-level key, whose entries are built one by one as they are asked for.

    Attributes:
        name: The key.
        is_list: Whether the value is a list.
        entries: An iterator over an object's keys and values, or a list's positions and values.
    """

    def __init__(self, name: str, events: Iterator[tuple[str, Any]], stream: "_ParserInput") -> None:
        self.name = name
        self._events = events
        self._stream = stream
        self._opening, _ = next(events)
        self.is_list = self._opening == "start_array"
        self.entries = self._entries()

    def _entries(self) -> Iterator[tuple[Any, Any]]:
        """Yield each key or position with its value. A scalar has no entries."""
        if self._opening not in _CLOSING:
            return
        for position, (event, value) in enumerate(self._events_inside(self._opening)):
            self._stream.entry_length = 0
            if self.is_list:
                yield position, self._build(event, value)
            else:
                yield value, self._build(*next(self._events))

    def _build(self, event: str, value: Any, depth: int = 1) -> Any:
        """Build the value that starts with this parser event. ijson's own builder has no limit on depth."""
        if event not in _CLOSING:
            return value
        if depth > MAX_NESTING:
            raise UserError(
                f"{self._stream.path}: {self.name!r} is nested more than {MAX_NESTING} levels deep"
            )
        inside = self._events_inside(event)
        if event == "start_map":
            return {key: self._build(*next(self._events), depth + 1) for _, key in inside}
        # Most of a COCO file is numbers in lists, so those skip the call.
        return [item if event == "number" else self._build(event, item, depth + 1) for event, item in inside]

    def _events_inside(self, opening: str) -> Iterator[tuple[str, Any]]:
        """Iterate over the parser's events up to the one that closes an object or a list."""
        return iter(self._events.__next__, _CLOSING[opening])


class _ParserInput:
    """Re-encodes text for the parser, counts lines for its errors, and limits the length of an entry."""

    def __init__(self, file: TextIO, path: object) -> None:
        self._file = file
        # The first and the last line of the piece that the parser has now.
        self.lines = (1, 1)
        self.path = path
        # Characters read since the last entry began.
        self.entry_length = 0

    def read(self, size: int) -> bytes:
        """Return the next piece of the text, as UTF-8."""
        if self.entry_length > MAX_ENTRY_LENGTH:
            limit = f"{MAX_ENTRY_LENGTH >> 20} MiB"
            raise UserError(f"{self.path}, line {self.lines[1]}: an entry is over the {limit} limit")
        # The parser scans an unfinished string anew with each read, so a long one is given in long pieces.
        length = min(max(size, self.entry_length), _LONGEST_READ) if size else 0
        text = self._file.read(length)
        if text:
            self.entry_length += len(text)
            self.lines = (self.lines[1], self.lines[1] + text.count("\n"))
        return text.encode()


@contextmanager
def sections(path: Path) -> Iterator[Iterator[Section]]:
    """Open a JSON object, and yield an iterator with a Section for each of its keys, in file order.

    A section must be read before the next is taken. Invalid JSON raises a UserError with its line.
    """
    with open_text(path) as file, _parsing(file, path) as (events, stream):
        yield _sections(events, stream)


def list_entries(file: TextIO, path: object) -> Iterator[Any]:
    """Yield each value of an open file that is one JSON list. `path` names the file in errors."""
    with _parsing(file, path) as (events, stream):
        for _, value in Section("the list", events, stream).entries:
            yield value
        next(events, None)  # The parser refuses anything after the list.


@contextmanager
def _parsing(file: TextIO, path: object) -> Iterator[tuple[Iterator[tuple[str, Any]], _ParserInput]]:
    """Yield the parser's events and its input, and turn its errors into a UserError with their line."""
    stream = _ParserInput(file, path)
    try:
        yield ijson.basic_parse(stream, use_float=True), stream
    except ijson.JSONError as error:
        message = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
        first, last = stream.lines
        place = f"line {first}" if first == last else f"lines {first}–{last}"
        raise UserError(f"{path}, {place}: invalid JSON: {message.strip()}") from None


def _sections(events: Iterator[tuple[str, Any]], stream: _ParserInput) -> Iterator[Section]:
    """Yield each top-level key's section, and then skip whatever the caller left of it."""
    if next(events)[0] != "start_map":
        raise UserError(f"{stream.path}: expected a JSON object at the top level")
    for event, name in events:
        if event == "map_key":
            stream.entry_length = 0
            section = Section(name, events, stream)
            yield section
            for _ in section.entries:
                pass
