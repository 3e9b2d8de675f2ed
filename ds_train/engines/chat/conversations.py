"""Read a sample as a conversation, whether it holds messages, an image with a caption, or plain text."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from data_tools.errors import BadSample
from data_tools.reader import Sample

IMAGE_MARK = "<image>"

# A role and its text. An assistant's message may also have `tool_calls`.
Message = dict[str, Any]


@dataclass(frozen=True)
class Conversation:
    """Messages, or else plain text.

    Attributes:
        messages: Their text has an `<image>` mark for each image.
        tools: The JSON schemas of the functions that the assistant may call.
        images: uint8 [height, width, 3] each.
    """

    messages: list[Message] = field(default_factory=list)
    tools: list[Any] = field(default_factory=list)
    images: list[np.ndarray] = field(default_factory=list)
    text: str = ""


def read_conversation(sample: Sample, prompt: str) -> Conversation:
    """Read one sample. An image's caption becomes the answer to `prompt`."""
    fields = sample.fields
    if "messages" in fields:
        images = sample.pictures(range(sample.frame_count))
        return with_marks(_checked(fields["messages"]), images, fields.get("tools") or [])

    text = fields.get("caption") or fields.get("text")
    if not isinstance(text, str) or not text.strip():
        raise BadSample("it has no messages, caption or text")
    if not sample.frame_count:
        return Conversation(text=text)
    messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": text}]
    return with_marks(messages, sample.pictures([sample.frame_count // 2]))


def with_marks(
    messages: list[Message], images: list[np.ndarray], tools: list[Any] | None = None
) -> Conversation:
    """Make a conversation in which images that no mark places come first in the user's first message."""
    asked = [message for message in messages if message["role"] != "assistant"]
    marks = sum(message["content"].count(IMAGE_MARK) for message in asked)
    if images and marks > len(images):
        raise BadSample(f"it has {marks} {IMAGE_MARK} marks and {len(images)} images")
    if marks < len(images):
        first = next((message for message in messages if message["role"] == "user"), None)
        if first is None:
            raise BadSample("it has images, but no message from the user")
        marked = {**first, "content": IMAGE_MARK * (len(images) - marks) + first["content"]}
        messages = [marked if message is first else message for message in messages]
    return Conversation(messages, tools or [], images)


def _checked(messages: Any) -> list[Message]:
    is_list = isinstance(messages, list) and all(isinstance(message, dict) for message in messages)
    if not is_list or not all(
        isinstance(turn.get(key), str) for turn in messages for key in ("role", "content")
    ):
        raise BadSample("its messages are not a list of roles and texts; pack them with `ds-shard pack chat`")
    return messages
