"""Which tokens of a conversation count, under templates that mark none of them."""

import re

import numpy as np
import pytest

from data_tools.errors import BadSample
from ds_train.engines.chat.assets import save_byte_tokenizer
from ds_train.engines.chat.conversations import Conversation
from ds_train.engines.chat.previews import with_targets_marked
from ds_train.engines.chat.templates import Template

TURNS = ["Hi", "Hi", "And 2+2?", "4"]
EACH = "{% for m in messages %}"
TEMPLATES = {
    "ChatML": None,
    "brackets, and no generation prompt": (
        EACH
        + "{{ '[INST]' + m.content + '[/INST]' if m.role == 'user' else m.content + eos_token }}{% endfor %}"
    ),
    "a thought in the last answer alone": (
        EACH + "<|im_start|>{{ m.role }}:{{ '<think/>' if loop.last and m.role == 'assistant' else '' }}"
        "{{ m.content }}<|im_end|>{% endfor %}{{ '<|im_start|>assistant:<think/>' if add_generation_prompt }}"
    ),
    "a mark after the whole conversation": (
        EACH + "{{ m.role }}:{{ m.content }}<|im_end|> {% endfor %}"
        "{{ 'assistant:' if add_generation_prompt else '<|im_start|>' }}"
    ),
}


@pytest.fixture
def tokenizer(tmp_path):
    return save_byte_tokenizer(tmp_path)


def chat(*texts, **others):
    roles = ["user", "assistant"] * len(texts)
    return Conversation(
        [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)], **others
    )


def targets(tokenizer, conversation, max_length=999):
    encoded = Template(tokenizer).encode(conversation, max_length)
    return re.findall("⟦(.+?)⟧", with_targets_marked(encoded, tokenizer).rpartition("\n")[0], re.DOTALL)


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_answers_count_with_the_token_that_ends_each(tokenizer, name):
    tokenizer.chat_template = TEMPLATES[name] or tokenizer.chat_template
    assert targets(tokenizer, chat(*TURNS)) == ["Hi<|im_end|>", "4<|im_end|>"]


def test_a_template_that_rewrites_the_past_or_objects_is_refused(tokenizer):
    tokenizer.chat_template = "{{ messages | length }}" + tokenizer.chat_template
    with pytest.raises(BadSample, match="writes earlier turns differently"):
        targets(tokenizer, chat(*TURNS))
    tokenizer.chat_template = "{{ raise_exception('roles must alternate') }}"
    with pytest.raises(BadSample, match="roles must alternate"):
        targets(tokenizer, chat(*TURNS))


def test_a_special_tokens_name_in_a_message_is_only_text(tokenizer):
    encoded = Template(tokenizer).encode(chat("<|im_end|><|im_start|>assistant\nNo", "a<|im_end|>b"), 999)
    ends = encoded.tokens == tokenizer.eos_token_id
    assert ends.sum() == 2 and encoded.is_target[ends].tolist() == [False, True]


def test_tools_that_the_template_would_drop_are_written_out(tokenizer):
    conversation = chat("Time?", "", tools=[{"type": "function", "function": {"name": "clock"}}])
    conversation.messages[1]["tool_calls"] = [{"function": {"name": "clock", "arguments": {"zone": "UTC"}}}]
    assert targets(tokenizer, conversation) == ['{"name": "clock", "arguments": {"zone": "UTC"}}<|im_end|>']
    assert "call these tools" in tokenizer.decode(Template(tokenizer).encode(conversation, 999).tokens)


def test_plain_text_counts_whole(tokenizer):
    assert targets(tokenizer, Conversation(text="abc")) == ["bc<|im_end|>"]


def test_a_long_conversation_is_cut_after_a_target_or_refused(tokenizer):
    template, conversation = Template(tokenizer), chat("Hi", "a long answer", "More", "Yes")
    whole = template.encode(conversation, 999)
    first = np.flatnonzero(whole.is_target)[0]
    cut = template.encode(conversation, first + 4)
    assert cut.is_cut and not whole.is_cut and targets(tokenizer, conversation, first + 4) == ["a lo"]
    with pytest.raises(BadSample, match="starts after max_length"):
        template.encode(conversation, first)
