"""Recognize the columns of a row of chat data, and turn them into a record's fields and pictures."""

import json
from typing import Any

from data_tools.errors import BadSample, UserError, placed
from data_tools.packing.ids_and_classes import id_text
from data_tools.packing.media_files import has_extension
from data_tools.shards.mapping import assignments
from data_tools.sources.chat.messages import as_list, as_text, parsed, read_messages, read_tools
from data_tools.sources.table.cells import column_name

# The parts of a row, each with the columns that give it unless `--field` names another.
PARTS = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "instruction", "question", "query", "problem"),
    "input": ("input", "context"),
    "completion": ("completion", "output", "answer", "response", "solution"),
    "history": ("history",),
    "system": ("system", "system_prompt"),
    "tools": ("tools", "functions"),
    "images": ("images", "image", "media"),
    "text": ("text",),
    "id": ("id",),
}
# The forms that a row can take, in order of preference, with the parts that show each.
_FORMS = {"messages": {"messages"}, "pair": {"prompt", "completion"}, "text": {"text"}}
_OTHER_MEDIA = ("video", "videos", "audio", "audios")
# Training reads fields of these names, so other columns that have them get a prefix.
_RESERVED = ("messages", "tools", "text", "caption")

Cells = dict[str, Any]


class Columns:
    """Reads rows, given the `--field` and `--text-only` options.

    Attributes:
        renames: The column that `--field` gave each part.
    """

    def __init__(self, fields: list[str], *, text_only: bool) -> None:
        self._text_only = text_only
        self.renames = {_part(name): column_name(column) for name, column in assignments(fields).items()}
        taken = set(self.renames.values())
        self._columns = {part: [name for name in names if name not in taken] for part, names in PARTS.items()}
        self._columns |= {part: [column] for part, column in self.renames.items()}
        self._named_forms = [form for form, parts in _FORMS.items() if parts & self.renames.keys()]

    def parse(self, row: Cells) -> tuple[dict[str, Any], list[Any]]:
        """Return a row's fields, and its pictures as the row gives them. Raise BadSample if it is wrong."""
        # `_take` removes each part from `cells`, which leaves the other columns.
        cells = {name: value for name, value in row.items() if _is_filled(value)}
        if cells.get("kto_tag") is False or (cells.get("label") is False and "completion" in cells):
            raise BadSample("is labelled as a bad answer, which fine-tuning would imitate")
        if not self._named_forms:
            _refuse_other_tasks(cells)
        form = self._form(cells, list(row))
        row_id = self._take(cells, "id")
        images = [] if self._text_only else as_list(self._take(cells, "images"))
        fields: dict[str, Any] = {}
        if form == "text":
            fields["text"] = as_text(self._take(cells, "text"))
            if images:
                raise BadSample("has pictures but no conversation; pack captions with `ds-shard pack table`")
        else:
            turns = self._turns(cells, form)
            system = self._take(cells, "system")
            fields["messages"], images = read_messages(turns, system, images, text_only=self._text_only)
            tools = read_tools(self._take(cells, "tools"))
            if tools:
                fields["tools"] = tools
            if not self._text_only:
                _refuse_unread_media(cells, has_images=bool(images))
        _check_storable(fields)
        for name, value in cells.items():
            if isinstance(value, str | int | float):
                fields[f"source_{name}" if name in _RESERVED else name] = value
        if row_id is not None:
            fields["id"] = id_text(row_id)
        return fields, images

    def _form(self, cells: Cells, all_columns: list[str]) -> str:
        """Tell whether a row holds messages, a prompt with its completion, or plain text."""
        for form in self._named_forms or _FORMS:
            if any(column in cells for part in _FORMS[form] for column in self._columns[part]):
                return form
        empty = [name for name in all_columns if name not in cells]
        raise BadSample(
            f"has no messages, prompt or text; its columns are {all_columns}"
            + (f", of which {empty} are empty" if empty else "")
            + ". Name the right ones as in --field prompt=COLUMN --field completion=COLUMN"
        )

    def _take(self, cells: Cells, part: str) -> Any:
        """Remove a part's column from `cells` and return its value, or None if the row lacks it."""
        found = [column for column in self._columns[part] if column in cells]
        if any(cells[column] != cells[found[0]] for column in found[1:]):
            raise BadSample(f"its {part} could be any of {found}; choose with --field {part}=COLUMN")
        return cells.pop(found[0]) if found else None

    def _turns(self, cells: Cells, form: str) -> list[Any]:
        """Return the turns of a row's conversation, not yet checked."""
        if form == "messages":
            with placed("its messages"):
                return as_list(parsed(self._take(cells, "messages")))
        all_columns = list(cells)
        prompt = self._take(cells, "prompt")
        context = self._take(cells, "input")
        completion = self._take(cells, "completion")
        if context is not None:
            prompt = context if prompt is None else f"{as_text(prompt)}\n\n{as_text(context)}"
        for part, value, word in (("prompt", prompt, "prompt"), ("completion", completion, "answer")):
            if value is None:
                raise BadSample(
                    f"has no {word}; its filled columns are {all_columns}. "
                    f"If one of them is the {word}, pass --field {part}=COLUMN"
                )
        with placed("its history"):
            history = _history(as_list(parsed(self._take(cells, "history"))))
        asked = _as_turns(prompt, "user")
        answered = _as_turns(completion, "assistant")
        # Some files repeat the prompt at the start of the completion.
        return history + (answered if answered[: len(asked)] == asked else asked + answered)


def _part(name: str) -> str:
    """Return the part that the NAME of a `--field` means."""
    for part, names in PARTS.items():
        if column_name(name) in names:
            return part
    raise UserError(f"--field {name}: the name must be one of {', '.join(PARTS)}")


def _is_filled(value: Any) -> bool:
    """Tell whether a cell holds anything. A data frame writes NaN in an empty one."""
    if isinstance(value, str):
        return bool(value.strip())
    return value not in (None, [], {}) and value == value


def _is_turn(value: Any) -> bool:
    """Tell whether a value is a whole turn, and not a part of one's content."""
    return isinstance(value, dict) and any(column_name(key) in ("role", "from") for key in value)


def _as_turns(value: Any, role: str) -> list[Any]:
    """Return the turns of a prompt or a completion, which is either turns or one turn's content."""
    return as_list(value) if any(map(_is_turn, as_list(value))) else [{"role": role, "content": value}]


def _history(exchanges: list[Any]) -> list[Any]:
    """Return the turns of Alpaca's history, which is a list of [prompt, answer] pairs."""
    turns = []
    for exchange in exchanges:
        if _is_turn(exchange):
            turns.append(exchange)
        elif isinstance(exchange, list) and len(exchange) == 2:
            turns += _as_turns(exchange[0], "user") + _as_turns(exchange[1], "assistant")
        else:
            raise BadSample(f"expected a prompt and its answer, not {str(exchange)[:60]}")
    return turns


def _refuse_other_tasks(cells: Cells) -> None:
    """Refuse a row that would teach the wrong thing if it were read as a conversation to imitate."""
    if "chosen" in cells and "rejected" in cells:
        raise BadSample(
            "is a preference pair (chosen and rejected), not a conversation to imitate. To train on the "
            "chosen ones alone, pass --field messages=chosen or --field completion=chosen"
        )
    if "question" in cells and cells.keys() & {"choices", "options"}:
        raise BadSample(
            "has choices that its question does not show; write them into it, or pass --field prompt=question"
        )


def _refuse_unread_media(cells: Cells, *, has_images: bool) -> None:
    """Refuse a row whose other columns seem to hold media, which the conversation would go without."""
    for name, value in cells.items():
        if name in _OTHER_MEDIA:
            raise BadSample(f"has a {name!r} column, and a conversation can only have pictures")
        if not has_images and _looks_like_media(as_list(value)[0]):
            raise BadSample(
                f"its column {name!r} looks like a picture; pass --field images={name}, or --text-only"
            )


def _looks_like_media(value: Any) -> bool:
    """Tell whether a value is embedded bytes, or the name of a picture or a video."""
    if isinstance(value, str):
        return value.startswith("data:image/") or ("." in value and has_extension(value))
    return isinstance(value, bytes) or (isinstance(value, dict) and "bytes" in value)


def _check_storable(fields: dict[str, Any]) -> None:
    """Refuse what JSON or a tokenizer cannot hold: raw bytes, and half of a surrogate pair."""
    try:
        json.dumps(fields, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        near = error.object[max(0, error.start - 20) : error.end]
        raise BadSample(f"has half of a Unicode character, at the end of {near!a}") from None
    except TypeError:
        raise BadSample("has raw bytes in a tool or its call") from None
