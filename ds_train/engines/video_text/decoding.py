"""Write captions greedily, keeping the keys and values of the video and of the words so far."""

from itertools import takewhile

import torch
from torch import Tensor

from ds_train.engines.video_text.model import VideoText, attend, keys_and_values
from ds_train.engines.video_text.texts import Texts


def greedy_captions(model: VideoText, video: Tensor, texts: Texts, limit: int) -> list[list[int]]:
    """Caption videos: append a [MASK], put the likeliest token in its place, and repeat until [SEP].

    The video sees none of the text, and a word none after it. So the video passes through the fusion layers
    once, and each step runs only two tokens: the newest word and the [MASK].

    Args:
        model: A model with an MLM head, in evaluation mode.
        video: [videos, tokens, width], from `VideoText.encode_video`.
        texts: Its tokenizer.
        limit: The most tokens in a caption.

    Returns:
        Each caption's token ids, without [CLS] and [SEP].
    """
    assert model.mlm_head is not None
    count, start, _ = video.shape
    caches = _video_caches(model, video, limit + 1)
    tokens = torch.full((count, limit + 1), texts.mask, device=video.device)
    tokens[:, 0] = texts.start
    positions = torch.arange(limit + 1, device=video.device)[None]
    causal = torch.ones(limit + 1, start + limit + 1, dtype=torch.bool, device=video.device).tril(start)

    for step in range(limit):
        new = slice(step, step + 2)
        end = start + step + 2
        hidden = model.text(tokens[:, new], position_ids=positions[:, new])
        for layer, (keys, values) in zip(model.fusion.layer, caches, strict=True):
            # The next step's word overwrites this step's [MASK].
            keys[:, :, end - 2 : end], values[:, :, end - 2 : end] = keys_and_values(layer, hidden)
            hidden = attend(
                layer, hidden, keys[:, :, :end], values[:, :, :end], causal[new, :end].contiguous()
            )
        tokens[:, step + 1] = model.mlm_head(hidden[:, 1]).argmax(dim=-1)
        if (tokens == texts.end).any(dim=1).all():
            break
    return [list(takewhile(lambda token: token != texts.end, row)) for row in tokens[:, 1:].tolist()]


def _video_caches(model: VideoText, video: Tensor, room: int) -> list[list[Tensor]]:
    """Return each layer's keys and values for the video, [videos, heads, tokens + `room`, width / heads]."""
    caches = []
    for layer in model.fusion.layer:
        keys, values = keys_and_values(layer, video)
        caches.append([torch.nn.functional.pad(part, (0, 0, 0, room)) for part in (keys, values)])
        if layer is not model.fusion.layer[-1]:
            video = attend(layer, video, keys, values, None)
    return caches
