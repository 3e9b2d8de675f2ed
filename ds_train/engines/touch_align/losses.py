"""Sum the reconstruction and matching losses. The core computes the contrastive terms, from `Pairs`."""

import torch
from torch import Tensor
from torch.nn import functional

from ds_train.engines.touch_align.networks.towers import SEEN_FRAMES


def reconstruction_sums(predicted: Tensor, patches: Tensor, kept: Tensor) -> dict[str, Tensor]:
    """Sum each sample's mean squared error: on the masked patches, and on all of a clip's next frame.

    Args:
        predicted: [count, patches, frames, values].
        patches: The true values, in the same shape.
        kept: [count, visible patches], the index of each patch that was not masked.
    """
    errors = (predicted - patches).square().mean(3)
    hidden = errors[:, :, :SEEN_FRAMES].mean(2).scatter(1, kept, 0).sum() / (errors.shape[1] - kept.shape[1])
    if errors.shape[2] == 1:
        return {"mae_stills": hidden}
    return {"mae_clips": hidden, "next_frame": errors[:, :, SEEN_FRAMES].mean(1).sum()}


def matching_sum(logits: Tensor) -> Tensor:
    """Sum the binary cross-entropy of [2, triplets] logits: the positives', then the negatives'."""
    return -functional.logsigmoid(_margins(logits)).sum()


def matched(logits: Tensor) -> Tensor:
    """Count the pairs that `matching_sum`'s logits classify rightly."""
    return (_margins(logits) > 0).sum()


def _margins(logits: Tensor) -> Tensor:
    """Flip the negatives' logits, so that above zero is right for every pair."""
    return torch.stack([logits[0], -logits[1]])
