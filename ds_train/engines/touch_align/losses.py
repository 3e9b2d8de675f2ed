"""Reconstruction and matching, summed over samples. The core computes the contrastive terms."""

import torch
from torch import Tensor
from torch.nn import functional

from ds_train.engines.touch_align.towers import SEEN_FRAMES


def reconstruction_sums(predicted: Tensor, patches: Tensor, kept: Tensor) -> dict[str, Tensor]:
    """Seen frames count on their hidden patches, and a clip's next frame on all."""
    errors = (predicted - patches).square().mean(3)
    hidden = errors[:, :, :SEEN_FRAMES].mean(2).scatter(1, kept, 0).sum() / (errors.shape[1] - kept.shape[1])
    if errors.shape[2] == 1:
        return {"mae_stills": hidden}
    return {"mae_clips": hidden, "next_frame": errors[:, :, SEEN_FRAMES].mean(1).sum()}


def matching_sum(logits: Tensor) -> Tensor:
    """The first row is of positives, and the second of negatives."""
    return -functional.logsigmoid(_margins(logits)).sum()


def matched(logits: Tensor) -> Tensor:
    return (_margins(logits) > 0).sum()


def _margins(logits: Tensor) -> Tensor:
    return torch.stack([logits[0], -logits[1]])
