"""Compute the loss sums and matching scores, in fp32.

Throughout, `scores` is [videos, candidates], and `own` is [videos]: the candidate that is the video's text.
"""

import torch
from torch import Tensor
from torch.nn import functional


def cross_entropy_sum(logits: Tensor, targets: Tensor) -> Tensor:
    """Sum the cross-entropy of [count, classes] logits. A target of -1 adds nothing."""
    return functional.cross_entropy(logits.float(), targets, ignore_index=-1, reduction="sum")


def matching_sum(scores: Tensor, own: Tensor, temperature: float) -> Tensor:
    """Sum the cross-entropy of choosing each video's own text among its candidates."""
    return cross_entropy_sum(scores.float() / temperature, own)


def retrieval_sum(scores: Tensor, own: Tensor, temperature: float) -> Tensor:
    """Sum the matching loss from videos to texts and from texts to videos. `scores` is square."""
    return matching_sum(scores, own, temperature) + matching_sum(scores.T, own, temperature)


def verdict_sum(logits: Tensor, own: Tensor, true: int, false: int, is_pair: Tensor | None = None) -> Tensor:
    """Sum the unified variant's loss: each pair must say "true" or "false", out of all words.

    Args:
        logits: [videos, candidates, vocabulary].
        own: [videos].
        true: The id of the word "true".
        false: The id of the word "false".
        is_pair: bool [videos, candidates], false where a video has fewer candidates than others.
    """
    targets = torch.where(_is_own(logits, own), true, false)
    if is_pair is not None:
        targets = targets.masked_fill(~is_pair, -1)
    return cross_entropy_sum(logits.flatten(0, 1), targets.flatten())


def verdict_score(logits: Tensor, true: int, false: int) -> Tensor:
    """Turn [..., vocabulary] logits into the log-odds of a match. Their ratio could reverse a ranking."""
    return logits[..., true].float() - logits[..., false].float()


def matched(scores: Tensor, own: Tensor) -> Tensor:
    """Count the videos that score their own text strictly highest. A tie is a miss."""
    return ((scores < scores.gather(1, own[:, None])) | _is_own(scores, own)).all(dim=1).sum()


def correct(logits: Tensor, targets: Tensor) -> Tensor:
    """Count the rows of [count, classes] logits whose highest is the target."""
    return (logits.argmax(dim=-1) == targets).sum()


def within_top(logits: Tensor, targets: Tensor, k: int) -> Tensor:
    """Count the rows of [count, classes] logits whose target is among the `k` highest.

    A tie counts against the model, and so does a target of -1.
    """
    beaten = (logits < logits.gather(1, targets.clamp(min=0)[:, None])).sum(dim=1)
    return ((beaten >= logits.shape[1] - k) & (targets >= 0)).sum()


def _is_own(pairs: Tensor, own: Tensor) -> Tensor:
    return torch.arange(pairs.shape[1], device=own.device) == own[:, None]
