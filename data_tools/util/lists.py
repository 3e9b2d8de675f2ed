"""Read a file that lists one thing on each line, such as ids or class names."""

import re
from collections.abc import Collection, Iterator
from itertools import chain, islice, pairwise
from pathlib import Path

from data_tools.errors import UserError
from data_tools.util.files import text_lines, too_large

MAX_ENTRY_LENGTH = 64 << 10
MAX_IDS_BYTES = 512 << 20
MAX_CLASSES_BYTES = 64 << 20

_MAX_TITLE_LINES = 20
_CLASS_HEADER = r"(class|label|category)([ _]?names?)?|classes|labels|categories|names?"
_COMMENT = re.compile(r"# |sep=|```")

# A line's number and its text.
Entry = tuple[int, str]


def read_list(path: Path, limit: int) -> Iterator[Entry]:
    """Yield each entry and its line number, without a spreadsheet's quotes and empty cells.

    A file of more than `limit` bytes is refused.
    """
    if path.stat().st_size > limit:
        raise too_large(path, limit)
    size = 0
    padding = None
    for number, line in text_lines(path, MAX_ENTRY_LENGTH):
        size += len(line) + 1
        if size > limit:  # A pipe has no size.
            raise too_large(path, limit)
        if padding is None:  # Empty cells follow every entry or none. Elsewhere a comma may be a class.
            padding = ",;" if re.search(r"[^,;][,;]+$", line) else ""
        text = line.rstrip(padding).strip()
        if len(text) > 1 and text[0] == text[-1] == '"':
            text = text[1:-1].replace('""', '"').strip()
        if text and not text.startswith("```"):
            yield number, text


def read_ids(path: Path) -> Iterator[Entry]:
    """Iterate over a list of ids. If a title stands above a header `id`, start at that header."""
    entries = read_list(path, MAX_IDS_BYTES)
    head = list(islice(entries, _MAX_TITLE_LINES))
    _refuse_table(path, head, "id")
    return chain(head[_header_position(head, "id") or 0 :], entries)


def read_classes(path: Path, in_use: Collection[str]) -> list[str]:
    """Read a list of class names. A title or header is left out, as it would shift every label.

    Args:
        path: A file with one name on each line.
        in_use: The names that the data has. These are classes, whatever they look like.
    """
    entries = list(read_list(path, MAX_CLASSES_BYTES))
    head = entries[:_MAX_TITLE_LINES]
    if head and head[0][1] not in in_use:
        _refuse_table(path, head, _CLASS_HEADER)
    header = _header_position(head, _CLASS_HEADER)
    if header is not None and not any(name in in_use for _, name in head[: header + 1]):
        return [name for _, name in entries[header + 1 :]]
    entries = [(number, name) for number, name in entries if name in in_use or not _COMMENT.match(name)]
    gaps = [above for above, below in pairwise(entries) if below[0] > above[0] + 1]
    if len(entries) > 2 and gaps == entries[:1] and entries[0][1] not in in_use:
        number, name = entries[0]
        raise UserError(
            f"{path}, line {number}: {name[:60]!r} stands apart, and may be a title or the first class; "
            "remove it, or the empty line below it"
        )
    return [name for _, name in entries]


def _refuse_table(path: Path, head: list[Entry], pattern: str) -> None:
    """Refuse a file whose first line is the header of several columns."""
    for number, text in head[:1]:
        cells = [cell.strip(' "') for cell in re.split(r"[,;\t]", text)]
        if len(cells) > 1 and any(re.fullmatch(pattern, cell, re.IGNORECASE) for cell in cells):
            raise UserError(
                f"{path}, line {number}: has {len(cells)} columns; keep only the one to be listed"
            )


def _header_position(head: list[Entry], pattern: str) -> int | None:
    """Return the index of the header in `head`, or None if there is none.

    A header matches `pattern`, and comes first, or after comments, or after a title and an empty line.
    """
    for index, (number, text) in enumerate(head):
        if re.fullmatch(pattern, text, re.IGNORECASE):
            follows_comments = all(_COMMENT.match(above) for _, above in head[:index])
            return index if follows_comments or number > head[index - 1][0] + 1 else None
    return None
