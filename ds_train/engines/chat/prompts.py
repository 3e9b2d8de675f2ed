"""Read the prompts that `predict` answers: from its keys, a text file, or rows as `pack chat` reads them."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from data_tools.errors import BadSample, UserError, placed
from data_tools.sources.chat.columns import PARTS, Columns
from data_tools.sources.chat.images import image_file
from data_tools.sources.chat.messages import as_list, parsed
from data_tools.sources.chat.rows import read_rows
from data_tools.util.files import text_lines
from ds_train.engines.chat.config import PredictOptions
from ds_train.engines.chat.conversations import IMAGE_MARK, Message
from ds_train.toolkit.image_files import image_files

_ROW_SUFFIXES = (".jsonl", ".ndjson", ".json", ".gz", ".parquet", ".pq")
_MAX_LINE_LENGTH = 1 << 20
# Rows are read as training data, which must end with an answer. This one is taken off again.
_STAND_IN = {"role": "assistant", "content": "?"}


@dataclass(frozen=True)
class Prompt:
    """A conversation to answer, whose images are not decoded yet.

    Attributes:
        place: Where it was given, for messages.
        shown: What is printed with its answer, to tell it from the others.
    """

    place: str
    messages: list[Message]
    shown: dict[str, Any] = field(default_factory=dict)
    images: list[Path] = field(default_factory=list)
    tools: list[Any] = field(default_factory=list)


def read_prompts(options: PredictOptions, usual_prompt: str, scratch: Path) -> list[Prompt]:
    """List what to answer. With a folder in `options.image`, each prompt is asked of each image alone.

    Args:
        usual_prompt: What to ask of images that come with no prompt.
        scratch: A folder for the images that are embedded in rows.
    """
    if options.prompts:
        prompts = list(_prompts_in(options.prompts, scratch))
        if not prompts:
            raise UserError(f"{options.prompts}: has no prompts")
    else:
        prompts = [Prompt("prompt", _asked(usual_prompt if options.prompt is None else options.prompt))]
    if options.system:
        prompts = [_with_system(prompt, options.system) for prompt in prompts]
    files = image_files(options.image)
    if not any(path.is_dir() for path in options.image):
        return [replace(prompt, images=files + prompt.images) for prompt in prompts]
    return [
        replace(prompt, images=[file, *prompt.images], shown={"image": str(file)} | prompt.shown)
        for file in files
        for prompt in prompts
    ]


def _asked(text: str) -> list[Message]:
    return [{"role": "user", "content": text}]


def _with_system(prompt: Prompt, text: str) -> Prompt:
    """Put a system message first, unless the prompt has its own."""
    if prompt.messages[0]["role"] == "system":
        return prompt
    return replace(prompt, messages=[{"role": "system", "content": text}, *prompt.messages])


def _prompts_in(file: Path, scratch: Path) -> Iterator[Prompt]:
    """Yield a prompt for each line of a text file, or each row of a JSON or Parquet file."""
    suffix = file.suffix.lower()
    if suffix in ("", ".txt"):
        for number, line in text_lines(file, _MAX_LINE_LENGTH):
            yield Prompt(f"{file}, line {number}", _asked(line), {"prompt": line})
    elif suffix in _ROW_SUFFIXES:
        for number, row in read_rows(file):
            place = f"{file}, row {number}"
            with placed(place):
                if isinstance(row, BadSample):
                    raise row
                prompt = _from_row(row, place, file.parent, scratch)
            yield prompt
    else:
        raise UserError(
            f"{file}: give prompts as .txt with one on each line, or as .jsonl, .json or .parquet"
        )


def _from_row(row: dict[str, Any], place: str, root: Path, scratch: Path) -> Prompt:
    """Read a row up to its last answer, which it need not have."""
    cells = {name: value for name, value in row.items() if name not in PARTS["completion"]}
    conversations = [name for name in PARTS["messages"] if cells.get(name)]
    for name in conversations:
        cells[name] = [*as_list(parsed(cells[name])), _STAND_IN]
    if not conversations:
        if not any(cells.get(name) for name in PARTS["prompt"] + PARTS["input"]):
            cells["prompt"] = cells.pop("text", None)
            if not cells["prompt"]:
                raise BadSample(f"has no prompt, messages or text; its columns are {list(row)}")
        cells["completion"] = [_STAND_IN]
    fields, images = Columns([], text_only=False).parse(cells)
    messages = fields["messages"]
    while messages[-1]["role"] == "assistant":
        messages.pop()
    shown = {"id": fields["id"]} if "id" in fields else {}
    shown["prompt"] = messages[-1]["content"].replace(IMAGE_MARK, "").strip()
    paths = [Path(image_file(image, root, scratch)) for image in images]
    return Prompt(place, messages, shown, paths, fields.get("tools", []))
