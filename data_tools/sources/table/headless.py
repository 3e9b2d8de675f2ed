"""Name the columns of a list without a header: paths alone, or paths with their labels or captions."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from data_tools.errors import BadSample, UserError
from data_tools.media import pictures, videos
from data_tools.packing.media_files import UNREADABLE, has_extension
from data_tools.sources.table.cells import Row, column_name

_EXTENSIONS = (*pictures.EXTENSIONS, *videos.EXTENSIONS, *UNREADABLE)
# A path that starts a line and may hold spaces, and the character after it.
_LEADING_PATH = re.compile(
    rf'\s*"?(.+?\.(?:{"|".join(_EXTENSIONS)}))"?(?:\s*([\t,;|])|( )|\s*$)', re.IGNORECASE
)
_ROWS_JUDGED = 1000
_SENTENCE_WORDS = 4


def names_file(cell: Any) -> bool:
    """Tell whether a cell is the path of a picture or a video, by its extension."""
    return isinstance(cell, str) and "." in cell and has_extension(cell.strip(), _EXTENSIONS)


def separator_after_path(line: str) -> str | None:
    """Return what follows the path that starts a line: a tab at the line's end, or None without a path."""
    found = _LEADING_PATH.match(line)
    return found and (found[2] or found[3] or "\t")


def split_at_spaces(line: str, width: int) -> list[str]:
    """Split a line into at most `width` cells. Only a leading path and the last cell may hold spaces."""
    found = _LEADING_PATH.match(line)
    if not found:
        return line.split(maxsplit=width - 1)
    return [found[1], *line[found.end() :].split(maxsplit=width - 2)]


def named_rows(
    rows: Iterable[tuple[int, list[Any]]], columns: Sequence[str], origin: object
) -> Iterator[Row]:
    """Name the cells of numbered rows by `columns`, or without those, by what the first rows look like."""
    rows = iter(rows)
    head = list(islice(rows, _ROWS_JUDGED))
    names = list(map(column_name, columns)) or _guess_columns([cells for _, cells in head], origin)
    for number, cells in chain(head, rows):
        if any(cell != "" for cell in cells[len(names) :]):
            yield number, BadSample(f"has {len(cells)} cells for {len(names)} columns")
        else:
            yield number, dict(zip(names, cells, strict=False))


def _guess_columns(rows: list[list[Any]], origin: object) -> list[str]:
    """Name one column of paths, and perhaps another. Anything that is in doubt is refused."""
    used = sorted({at for cells in rows for at, cell in enumerate(cells) if cell != ""})
    first = next((cells for cells in rows if any(map(names_file, cells))), [])
    media = next((at for at, cell in enumerate(first) if names_file(cell)), 0)
    if len(used) <= 1:
        return [*[""] * media, "media"]
    if used == [0, 1]:
        other = _role([cells[1 - media] for cells in rows if len(cells) > 1])
        if other:
            return ["media", other] if media == 0 else [other, "media"]
    raise UserError(
        f"{origin}: has no header, and it is not clear what the cells of {str(first or rows[0])[:100]} are. "
        "Name them all, as in --columns image,label or --columns image,caption"
    )


def _role(values: list[Any]) -> str | None:
    """Tell whether the values beside the paths are labels or captions. None means that it is unclear."""
    if any(map(names_file, values)):
        return None
    if all(isinstance(value, list) and all(isinstance(text, str) for text in value) for value in values):
        is_caption = _role([text for value in values for text in value]) == "caption"
        return "caption" if is_caption else None
    texts = list(map(str, values))
    has_words = all(any(map(str.isalpha, text)) for text in texts if " " in text)
    if not has_words:  # Several numbers, such as a count of frames and a label.
        return None
    if 2 * sum(len(text.split()) >= _SENTENCE_WORDS for text in texts) > len(texts):
        return "caption"
    is_name = [" " not in text and (text.isascii() or len(text) < 8) for text in texts]
    return "label" if 2 * sum(is_name) >= len(texts) or 2 * len(set(texts)) <= len(texts) else None
