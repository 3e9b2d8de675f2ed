"""Show conversations: as the model sees them, and with its own answers beside the true ones."""

import textwrap
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ds_train.engines.chat.conversations import Conversation
from ds_train.engines.chat.templates import Encoded

_COLOURS = {"Question": "black", "True answer": "seagreen", "Model": "mediumvioletred"}
_LETTERS_PER_LINE = 110
_LINES_PER_TEXT = 6
_LINE_HEIGHT = 18
_MARGIN = 10
_PAGE_WIDTH = 900


def with_targets_marked(encoded: Encoded, tokenizer: Any) -> str:
    """Decode a conversation, with each stretch of counted tokens between ⟦ and ⟧."""
    text = ""
    for is_target, stretch in groupby(
        zip(encoded.tokens, encoded.is_target, strict=True), key=lambda pair: pair[1]
    ):
        decoded = tokenizer.decode([token for token, _ in stretch], clean_up_tokenization_spaces=False)
        text += f"⟦{decoded}⟧" if is_target else decoded
    cut = ", cut at max_length" if encoded.is_cut else ""
    return (
        f"{text}\n({len(encoded.tokens)} tokens{cut}; the loss counts the {encoded.is_target.sum()} in ⟦ ⟧)"
    )


def split_question(conversation: Conversation) -> tuple[Conversation, str, str]:
    """Take off the last answer, or the second half of plain text.

    Returns:
        What is left, the last thing said in it, and what was taken off.
    """
    if conversation.text:
        half = min(len(conversation.text) // 2 + 1, 2 * _LETTERS_PER_LINE)
        return Conversation(text=conversation.text[:half]), conversation.text[:half], conversation.text[half:]
    messages = conversation.messages
    last = max(index for index, message in enumerate(messages) if message["role"] == "assistant")
    answer = messages[last]["content"] or str(messages[last].get("tool_calls"))
    return replace(conversation, messages=messages[:last]), messages[last - 1]["content"], answer


def answer_sheet(exchanges: Sequence[Sequence[str]]) -> np.ndarray:
    """Draw each question with its true answer and the model's, as uint8 [height, width, 3]."""
    lines = []
    for exchange in exchanges:
        for (label, colour), text in zip(_COLOURS.items(), exchange, strict=True):
            wrapped = textwrap.wrap(f"{label}: {text}", _LETTERS_PER_LINE, max_lines=_LINES_PER_TEXT)
            lines += [(line, colour) for line in wrapped]
        lines.append(("", "black"))
    page = Image.new("RGB", (_PAGE_WIDTH, _MARGIN + _LINE_HEIGHT * len(lines)), "white")
    draw = ImageDraw.Draw(page)
    font = ImageFont.load_default(14)
    for index, (line, colour) in enumerate(lines):
        draw.text((_MARGIN, _MARGIN + index * _LINE_HEIGHT), line, colour, font)
    return np.asarray(page)
