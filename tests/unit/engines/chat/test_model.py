"""Packed rows and chunked logits give the loss and gradients of transformers' own padded batch."""

import copy

import numpy as np
import pytest
import torch
import transformers

from data_tools.errors import UserError
from ds_train.engines.chat import data, losses
from ds_train.engines.chat.model import PACKABLE, ChatModel, can_pack
from ds_train.engines.chat.packing import pack
from ds_train.engines.chat.templates import Encoded

SIZES = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 12, "num_hidden_layers": 2, "head_dim": 8}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "pad_token_id": 0, "bos_token_id": 1}
SIZES |= {"eos_token_id": 2, "initializer_range": 0.3}
OTHERS = {
    "granite": {"logits_scaling": 4.0},
    "mistral": {"sliding_window": 4},
    "qwen2": {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    "gemma2": {"final_logit_softcapping": 2.0},
    "cohere": {"logit_scale": 0.5},
    "phi": {},
}


def model_of(name):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **SIZES | OTHERS.get(name, {}))
    return transformers.AutoModelForCausalLM.from_config(config)


def conversations():
    rng = np.random.default_rng(0)
    return [Encoded(rng.integers(3, 40, length), np.arange(length) >= 2) for length in (9, 3, 6)]


def score(model, batch):
    return model(batch["inputs"], batch["positions"], batch["labels"])


@pytest.mark.parametrize(
    ("name", "chunks"), [*((name, True) for name in dict.fromkeys([*PACKABLE, *OTHERS])), ("llama", False)]
)
def test_the_loss_and_gradients_are_those_of_a_padded_batch(name, chunks, monkeypatch):
    monkeypatch.setattr(losses, "_CPU_LOGITS", 1)
    monkeypatch.setattr(losses, "_FEWEST_TOKENS", 5)
    plain = model_of(name)
    ours = ChatModel(copy.deepcopy(plain), chunk_logits=chunks)
    padded = data.padded(conversations(), 0)
    labels = padded["inputs"]["input_ids"].masked_fill(padded["inputs"]["attention_mask"] == 0, -100)
    labels[:, :2] = -100
    expected = plain(**padded["inputs"], labels=labels)
    expected.loss.backward()

    assert can_pack(plain.config) == (name in PACKABLE)
    total, correct = score(ours, data.end_to_end(conversations()) if name in PACKABLE else padded)
    (total / 12).backward()
    assert total.item() / 12 == pytest.approx(expected.loss.item(), rel=1e-6)
    assert correct == (expected.logits.argmax(-1)[:, :-1] == labels[:, 1:]).sum()
    for (key, parameter), twin in zip(plain.named_parameters(), ours.parameters(), strict=True):
        torch.testing.assert_close(twin.grad, parameter.grad, rtol=1e-4, atol=1e-5, msg=key)


def test_logits_that_are_changed_in_an_unknown_way_are_refused():
    model = model_of("cohere")
    model.config.logit_scale = None
    with pytest.raises(UserError, match="chunk_logits=false"):
        score(ChatModel(model, chunk_logits=True), data.padded(conversations(), 0))


def test_packs_hold_each_conversation_once_and_are_full():
    lengths = np.random.default_rng(0).lognormal(5, 0.6, 9000).astype(int).clip(1, 2048)
    packs = pack(lengths, 2048, seed=0)
    rows = [packs.rows_with(leader) for leader in packs.leaders]
    assert sorted(row for members in rows for row in members) == list(range(9000))
    assert max(lengths[members].sum() for members in rows) <= 2048
    assert lengths.sum() / (2048 * len(rows)) > 0.97
    assert np.array_equal(pack(lengths, 2048, seed=0).members, packs.members)
    assert not np.array_equal(pack(lengths, 2048, seed=1).members, packs.members)
