"""Stack encoded conversations into a micro-batch: end to end in one row, or padded."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from ds_train.engines.chat.templates import Encoded
from ds_train.task import Batch


def end_to_end(conversations: Sequence[Encoded]) -> Batch:
    """Put all conversations in one row, with no padding. Each has positions of its own, from zero.

    Returns:
        The model's `inputs`, with `input_ids` [1, tokens], and the `positions` and `labels` of `_targets`.
    """
    lengths = [len(conversation.tokens) for conversation in conversations]
    tokens = torch.from_numpy(np.concatenate([conversation.tokens for conversation in conversations]))
    is_target = torch.from_numpy(np.concatenate([conversation.is_target for conversation in conversations]))
    inputs = {
        "input_ids": tokens[None],
        "position_ids": torch.cat([torch.arange(length) for length in lengths])[None],
        "conversation_lengths": lengths,
    }
    return {"inputs": inputs, **_targets(tokens, is_target)}


def padded(conversations: Sequence[Encoded], pad_token: int) -> Batch:
    """Give each conversation a row of its own, padded on the right.

    Returns:
        The model's `inputs`, with `input_ids` [conversations, longest], and those of `_targets`.
    """

    def rows(values: Sequence[Any], padding: int = 0) -> Tensor:
        return pad_sequence([torch.as_tensor(row) for row in values], batch_first=True, padding_value=padding)

    tokens = rows([conversation.tokens for conversation in conversations], pad_token)
    is_target = rows([conversation.is_target for conversation in conversations])
    ones = [np.ones_like(conversation.tokens) for conversation in conversations]
    inputs = {"input_ids": tokens, "attention_mask": rows(ones)}
    with_images = [conversation for conversation in conversations if conversation.image_inputs]
    if with_images:
        for name in with_images[0].token_inputs:
            inputs[name] = rows([item.token_inputs.get(name, 0 * item.tokens) for item in conversations])
        for name in with_images[0].image_inputs:
            inputs[name] = _joined([conversation.image_inputs[name] for conversation in with_images])
    return {"inputs": inputs, **_targets(tokens.flatten(), is_target.flatten())}


def _targets(tokens: Tensor, is_target: Tensor) -> Batch:
    """List the targets as `labels`, with the `positions` of the tokens before them, which predict them."""
    targets = is_target.nonzero()[:, 0]
    return {"positions": targets - 1, "labels": tokens[targets]}


def _joined(parts: Sequence[Tensor]) -> Tensor:
    """Concatenate image inputs, padding their other dimensions with zeros as the processors do."""
    shape = [max(sizes) for sizes in zip(*(part.shape[1:] for part in parts), strict=True)]
    grown = []
    for part in parts:
        missing = [full - size for full, size in zip(shape, part.shape[1:], strict=True)]
        grown.append(functional.pad(part, [amount for after in reversed(missing) for amount in (0, after)]))
    return torch.cat(grown)
