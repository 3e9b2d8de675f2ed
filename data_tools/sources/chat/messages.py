"""Convert the turns of a conversation, in OpenAI's, transformers' or ShareGPT's form, to stored messages.

A stored message has a `role` (system, user, assistant or tool) and a string as its `content`, with an
`<image>` mark for each picture. An assistant's may also have `tool_calls`, as chat templates expect them.
"""

import json
from typing import Any

from data_tools.errors import BadSample, UserError, placed
from data_tools.sources.chat.images import image_in
from data_tools.sources.table.cells import named_cells
from data_tools.util.files import parse_json

IMAGE_MARK = "<image>"
# The stored role for each name that files use.
_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "function_call": "assistant",
    "tool": "tool",
    "observation": "tool",
    "function": "tool",
}
# The other keys of a turn that chat templates read.
_KEPT_KEYS = ("name", "tool_call_id", "reasoning_content", "thinking")
# The keys with which files take a turn out of the loss.
_WEIGHT_KEYS = ("weight", "loss", "train")

Message = dict[str, Any]


def read_messages(
    turns: list[Any], system: Any, images: list[Any], *, text_only: bool
) -> tuple[list[Message], list[Any]]:
    """Convert and check a conversation.

    Args:
        turns: Objects with `role` and `content`, or with `from` and `value`.
        system: The text of a system message to put first, or None.
        images: The pictures that the row lists apart from its turns. They fill the marks in order. If there
            are too few marks, more are put at the start of the user's first message.
        text_only: Whether `<image>` is ordinary text.

    Returns:
        The messages, and the picture of each mark.
    """
    messages = []
    # For each mark, the picture that its turn holds, or None if it stands for the next of `images`.
    marks: list[Any] = []
    for number, turn in enumerate(turns, 1):
        with placed(f"message {number}"):
            message, own_marks = _message(turn)
        messages.append(message)
        if message["role"] != "assistant":
            marks += own_marks
    answers = [message["content"] for message in messages if message["role"] == "assistant"]
    if not answers:
        raise BadSample("has no answer: no message is the assistant's")
    if not any(message["role"] == "user" for message in messages):
        raise BadSample("has no prompt: no message is the user's")
    if system is not None and messages[0]["role"] != "system":
        message, own_marks = _message({"role": "system", "content": system})
        messages.insert(0, message)
        marks = own_marks + marks
    elif system not in (None, messages[0]["content"]):
        raise BadSample("has a system column and a system message, which differ")
    if text_only and not any(marks):
        return messages, []
    if text_only:
        raise BadSample("has a picture inside a message, but --text-only was given")
    if (marks or images) and any(IMAGE_MARK in answer for answer in answers):
        raise BadSample(f"has an {IMAGE_MARK} mark in an answer, where no picture can be")
    return messages, _place_images(messages, marks, images)


def read_tools(value: Any) -> list[dict[str, Any]]:
    """Convert a list of functions' schemas, or its JSON text, to the form that chat templates expect."""
    with placed("its tools"):
        return [{"type": "function", "function": _function(tool)} for tool in as_list(parsed(value))]


def parsed(value: Any) -> Any:
    """Parse a value if it is JSON text, which is how many files hold lists and objects."""
    try:
        return parse_json(value, repr(value[:40])) if isinstance(value, str) else value
    except UserError as error:
        raise BadSample(str(error)) from None


def as_list(value: Any) -> list[Any]:
    """Return a list as it is, None as an empty list, and anything else as a list of one."""
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def as_text(value: Any) -> str:
    """Return text as it is, and a number, such as the answer to a sum, as text."""
    if type(value) not in (str, int, float):
        raise BadSample(f"expected text, not {str(value)[:60]}")
    return str(value)


def _message(value: Any) -> tuple[Message, list[Any]]:
    """Convert one turn, and return it with the picture, or None, of each of its marks."""
    turn = _named(value)
    speaker = str(turn.get("role", turn.get("from", ""))).strip().lower()
    if speaker not in _ROLES:
        problem = f"has the unknown role {speaker[:40]!r}" if speaker else "has no role"
        raise BadSample(f"{problem}; the roles are {', '.join(_ROLES)}")
    if any(turn.get(key) == 0 for key in _WEIGHT_KEYS) and _ROLES[speaker] == "assistant":
        raise BadSample("is marked as not to be trained on, but every answer is; remove the mark or the turn")
    content = turn.get("content", turn.get("value"))
    calls = turn.get("tool_calls") or turn.get("function_call")
    if speaker == "function_call":
        calls = content
        content = None
    if content is None and not calls:
        raise BadSample(f"the {speaker} has no content; its keys are {list(turn)}")
    if _ROLES[speaker] == "tool" and _is_data(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    text, marks = _content(content)
    message: Message = {"role": _ROLES[speaker], "content": text}
    message |= {key: as_text(turn[key]) for key in _KEPT_KEYS if turn.get(key)}
    tool_calls = [_tool_call(call) for call in as_list(parsed(calls or None))]
    if message["role"] != "assistant":
        if tool_calls:
            raise BadSample("only the assistant can call a tool")
    elif tool_calls:
        message["tool_calls"] = tool_calls
    elif not text.strip():
        raise BadSample("has no answer: the assistant's text is empty")
    if message["role"] == "assistant" and any(marks):
        raise BadSample("has a picture in an answer, where none can be")
    return message, marks


def _is_data(content: Any) -> bool:
    """Tell whether a tool's result is a JSON value, and not text or a list of parts with their types."""
    if isinstance(content, list):
        return not content or not all(isinstance(part, dict) and "type" in part for part in content)
    return not isinstance(content, str)


def _content(content: Any) -> tuple[str, list[Any]]:
    """Join a turn's text or list of parts, and return it with the picture, or None, of each mark."""
    pieces = []
    marks: list[Any] = []
    for value in as_list(content):
        part = _named(value) if isinstance(value, dict) else {"text": value}
        part_type = str(part.get("type", "text" if "text" in part else "image")).lower()
        if part_type in ("text", "input_text", "output_text"):
            pieces.append(as_text(part.get("text")))
            marks += [None] * pieces[-1].count(IMAGE_MARK)
        elif part_type in ("image", "image_url", "input_image") and ("type" in part or image_in(part)):
            pieces.append(IMAGE_MARK)
            marks.append(image_in(part))
        else:
            raise BadSample(f"has a part that is neither text nor a picture: {str(value)[:60]}")
    return "".join(pieces), marks


def _place_images(messages: list[Message], marks: list[Any], images: list[Any]) -> list[Any]:
    """Return the picture of each mark, after adding marks to `messages` for the pictures that have none."""
    unmarked = len(images) - marks.count(None)
    if unmarked < 0:
        problem = f"has more {IMAGE_MARK} marks ({len(marks)}) than pictures ({len(marks) + unmarked})"
        if not images and not any(marks):
            problem += "; name their column with --field images=COLUMN, or pass --text-only if there are none"
        raise BadSample(problem)
    if not unmarked:
        listed = iter(images)
        return [image or next(listed) for image in marks]
    if any(marks):
        raise BadSample("has pictures inside its messages, and others in a column that no mark places")
    first = next(message for message in messages if message["role"] == "user")
    first["content"] = IMAGE_MARK * unmarked + first["content"]
    return images


def _tool_call(call: Any) -> dict[str, Any]:
    """Convert one call of a tool. Its arguments become an object, even if they were JSON text."""
    function = _function(call)
    arguments = parsed(function.get("arguments") or function.get("parameters") or {})
    if not isinstance(arguments, dict):
        raise BadSample(f"the arguments of {function['name'][:60]!r} are not a JSON object")
    stored = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    call_id = _named(parsed(call)).get("id")
    return {"id": as_text(call_id), **stored} if call_id else stored


def _function(value: Any) -> dict[str, Any]:
    """Return the function of a tool or a call, whether or not it is wrapped in `{"function": ...}`."""
    outer = _named(parsed(value))
    function = _named(outer.get("function", outer))
    if not isinstance(function.get("name"), str):
        raise BadSample(f"a function has no name: {str(value)[:60]}")
    return {key: item for key, item in function.items() if key != "type"}


def _named(value: Any) -> dict[str, Any]:
    """Return an object with its keys in lower case, and without its nulls."""
    named = named_cells(value)
    if isinstance(named, BadSample):
        raise BadSample(f"{named}: {str(value)[:60]}")
    return {key: item for key, item in named.items() if item is not None}
