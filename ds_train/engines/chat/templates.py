"""Turn a conversation into tokens with the model's own chat template, and find the assistant's among them.

Few templates mark the assistant's tokens. So an answer is taken to start where the template's generation
prompt ends, and to run through the token with which the template ends an answer.
"""

import json
import re
from dataclasses import dataclass, field
from functools import cached_property
from os.path import commonprefix
from typing import Any

import numpy as np
from jinja2 import TemplateError
from PIL import Image
from torch import Tensor
from torch.utils._pytree import tree_map_only

from data_tools.errors import BadSample, UserError, first_line
from ds_train.engines.chat.conversations import IMAGE_MARK, Conversation, Message

# Put inside a special token's name, it keeps a user's text from being read as that token.
_ZERO_WIDTH_SPACE = "\u200b"
# So many tokens before an answer tell it from the same words in a question.
_HEADER_TOKENS = 2


@dataclass
class Encoded:
    """A conversation as the model sees it.

    Attributes:
        tokens: int64 [length].
        is_target: bool [length]. Whether the loss counts the prediction of each token.
        token_inputs: The processor's other inputs that have a value for each token, [length] each.
        image_inputs: Its inputs for the images, such as `pixel_values`.
        is_cut: Whether the conversation was longer than `max_length`.
    """

    tokens: np.ndarray
    is_target: np.ndarray
    token_inputs: dict[str, Tensor] = field(default_factory=dict)
    image_inputs: dict[str, Tensor] = field(default_factory=dict)
    is_cut: bool = False


class Template:
    """A model's way of writing conversations.

    Args:
        processor: The tokenizer of a language model, or the processor of a vision-language model.
    """

    def __init__(self, processor: Any) -> None:
        self.processor = processor
        self.tokenizer = getattr(processor, "tokenizer", processor)
        self.sees_images = processor is not self.tokenizer
        added = self.tokenizer.added_tokens_decoder.values()
        special = sorted((token.content for token in added if token.special), key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, special)) or "(?!)")

    def encode(self, conversation: Conversation, max_length: int) -> Encoded:
        """Tokenise a conversation and mark its targets. One that is too long loses its end.

        Raises:
            BadSample: If the template refuses it, or the cut would leave no target or split an image.
        """
        encoded = (
            self._encode_text(conversation.text) if conversation.text else self._encode_chat(conversation)
        )
        length = len(encoded.tokens)
        encoded.is_target[0] = False  # Nothing comes before it to predict it from.
        targets = np.flatnonzero(encoded.is_target[:max_length])
        if not encoded.is_target.any():
            raise BadSample("it has no answer")
        if not len(targets):
            raise BadSample(f"its first answer starts after max_length ({max_length}) of its {length} tokens")
        if length <= max_length:
            return encoded

        end = targets[-1] + 1
        if conversation.images and self._image_token in encoded.tokens[end:]:
            raise BadSample(f"max_length ({max_length}) would cut an image from its {length} tokens")
        token_inputs = {name: values[:end] for name, values in encoded.token_inputs.items()}
        loses_targets = bool(encoded.is_target[end:].any())
        return Encoded(
            encoded.tokens[:end], encoded.is_target[:end], token_inputs, encoded.image_inputs, loses_targets
        )

    def generation_inputs(self, conversation: Conversation) -> dict[str, Tensor]:
        """Make the model's inputs for writing the next answer, or for continuing plain text."""
        if conversation.text:
            return dict(self.tokenizer(self._as_text(conversation.text), return_tensors="pt"))
        text = self._render(self._messages(conversation), conversation, add_generation_prompt=True)
        return self._process(text, conversation)

    @cached_property
    def end_of_turn(self) -> str:
        """The special token that the template puts after an answer, or nothing if it has none."""
        turns = [
            {"role": role, "content": f"{role} {turn}"} for turn in "12" for role in ("user", "assistant")
        ]
        probe = Conversation(turns)
        text = self._render(self._messages(probe), probe, add_generation_prompt=False)
        after_answer = text.partition("assistant 1")[2].partition("user 2")[0]
        token = self._special.match(after_answer.lstrip())
        return token[0] if token else ""

    def _encode_text(self, text: str) -> Encoded:
        tokens = self.tokenizer(self._as_text(text), verbose=False)["input_ids"]
        end = self.tokenizer.eos_token_id
        if end is not None and tokens[-1:] != [end]:
            tokens.append(end)
        return Encoded(np.array(tokens), np.ones(len(tokens), bool))

    def _encode_chat(self, conversation: Conversation) -> Encoded:
        messages = self._messages(conversation)
        text = self._render(messages, conversation, add_generation_prompt=False)
        plain = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        starts, ends = np.array(plain["offset_mapping"]).T
        # Each answer as a range of tokens. A token that reaches into the answer's text belongs to it.
        answers = []
        for index, message in enumerate(messages):
            if message["role"] == "assistant" and index > 0:
                start, end = self._answer_in(text, messages, index, conversation)
                inside = np.flatnonzero((ends > start) & (starts < end))
                answers += [range(inside[0], inside[-1] + 1)] if len(inside) else []

        tokens = np.array(plain["input_ids"])
        if conversation.images:
            return self._with_images(text, conversation, tokens, answers)
        is_target = np.zeros(len(tokens), bool)
        for answer in answers:
            is_target[answer] = True
        return Encoded(tokens, is_target)

    def _answer_in(
        self, text: str, messages: list[Message], index: int, conversation: Conversation
    ) -> tuple[int, int]:
        """Find where the assistant's message `index` starts and ends in the rendered conversation."""
        prompt = self._render(messages[:index], conversation, add_generation_prompt=True)
        start = len(commonprefix([prompt, text]))  # noqa: RUF071 (these are not paths)
        # A generation prompt may add to the header, as by opening a thought, but must not change the past.
        history = self._render(messages[:index], conversation, add_generation_prompt=False)
        ends = []
        through_answer = self._render(
            messages[: index + 1], conversation, add_generation_prompt=False
        ).rstrip()
        if text.startswith(through_answer):
            ends.append(len(through_answer))
        if self.end_of_turn and self.end_of_turn in text[start:]:
            ends.append(text.index(self.end_of_turn, start) + len(self.end_of_turn))
        if not ends or start < min(len(history.rstrip()), len(prompt.rstrip())):
            raise BadSample(
                f"the chat template writes earlier turns differently once message {index + 1} is there, "
                "so that answer cannot be found; name a simpler template with template=FILE"
            )
        return start, min(ends)

    def _with_images(
        self, text: str, conversation: Conversation, plain: np.ndarray, answers: list[range]
    ) -> Encoded:
        """Have the processor expand each image's mark, and find the answers again in the result."""
        inputs = self._process(text, conversation)
        tokens = inputs.pop("input_ids")[0].numpy()
        inputs.pop("attention_mask", None)
        is_target = np.zeros(len(tokens), bool)
        position = 0
        for answer in answers:
            wanted = plain[max(answer.start - _HEADER_TOKENS, 0) : answer.stop]
            windows = np.lib.stride_tricks.sliding_window_view(tokens[position:], len(wanted))
            found = np.flatnonzero((windows == wanted).all(axis=1))
            if not len(found):
                raise BadSample("the processor changed the tokens of an answer")
            position += found[0] + len(wanted)
            is_target[position - len(answer) : position] = True
        token_inputs = {name: inputs.pop(name)[0] for name in list(inputs) if name.endswith("token_type_ids")}
        return Encoded(tokens, is_target, token_inputs, inputs)

    def _process(self, text: str, conversation: Conversation) -> dict[str, Tensor]:
        if not conversation.images:
            return dict(self.tokenizer(text, add_special_tokens=False, return_tensors="pt"))
        images = [Image.fromarray(pixels) for pixels in conversation.images]
        return dict(
            self.processor(text=[text], images=[images], add_special_tokens=False, return_tensors="pt")
        )

    @cached_property
    def _image_token(self) -> int:
        return self.tokenizer.convert_tokens_to_ids(str(self.processor.image_token))

    def _render(
        self, messages: list[Message], conversation: Conversation, *, add_generation_prompt: bool
    ) -> str:
        tools = (
            {"tools": self._as_texts(conversation.tools)}
            if conversation.tools and self._knows("tools")
            else {}
        )
        try:
            return self.processor.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=add_generation_prompt, **tools
            )
        except TemplateError as error:
            raise BadSample(f"the chat template refuses it: {first_line(error)}") from None

    def _knows(self, variable: str) -> bool:
        return variable in str(self.processor.chat_template)

    def _messages(self, conversation: Conversation) -> list[Message]:
        """Put the messages in the template's form. Tools that it would drop become JSON text."""
        if not self.processor.chat_template:
            raise UserError(
                "the model has no chat template; name an instruction-tuned one, or add template=FILE"
            )
        if conversation.images and not self.sees_images:
            raise BadSample("it has images, and the model reads only text")

        messages = [dict(message) for message in conversation.messages]
        if conversation.tools and not self._knows("tools"):
            if messages[0]["role"] != "system":
                messages.insert(0, {"role": "system", "content": ""})
            listing = json.dumps(conversation.tools, ensure_ascii=False)
            messages[0]["content"] = (
                f"{messages[0]['content']}\n\nYou may call these tools: {listing}".lstrip()
            )
        for message in messages:
            if message.get("tool_calls") and not self._knows("tool_calls"):
                calls = [
                    json.dumps(call["function"], ensure_ascii=False) for call in message.pop("tool_calls")
                ]
                message["content"] = "\n".join([message["content"], *calls]).lstrip()
            message.update(self._as_texts({key: message[key] for key in message.keys() - {"content"}}))
            has_marks = bool(conversation.images) and message["role"] != "assistant"
            message["content"] = self._content(message["content"], has_marks=has_marks)
        return messages

    def _content(self, text: str, *, has_marks: bool) -> Any:
        """Give a language model a message's text, and a vision-language model its parts."""
        if not self.sees_images:
            return self._as_text(text)
        parts: list[dict[str, str]] = []
        for index, piece in enumerate(text.split(IMAGE_MARK) if has_marks else [text]):
            parts += [{"type": "image"}] if index else []
            parts += [{"type": "text", "text": self._as_text(piece)}] if piece else []
        return parts or [{"type": "text", "text": ""}]

    def _as_texts(self, tree: Any) -> Any:
        return tree_map_only(str, self._as_text, tree)

    def _as_text(self, text: str) -> str:
        """Keep the names of special tokens from acting as such. JSON's lone surrogates become `?`."""
        text = text.encode(errors="replace").decode()
        return self._special.sub(lambda name: name[0][0] + _ZERO_WIDTH_SPACE + name[0][1:], text)
