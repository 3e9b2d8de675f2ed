"""Loss sums and scores, in fp32. `scores` is [videos, candidates]; `own` is where each video's text is."""

import torch
from torch import Tensor
from torch.nn import functional


def cross_entropy_sum(logits: Tensor, targets: Tensor) -> Tensor:
    """A target of -1 adds nothing."""
    return functional.cross_entropy(logits.float(), targets, ignore_index=-1, reduction="sum")


def matching_sum(scores: Tensor, own: Tensor, temperature: float) -> Tensor:
    return cross_entropy_sum(scores.float() / temperature, own)


def retrieval_sum(scores: Tensor, own: Tensor, temperature: float) -> Tensor:
    return matching_sum(scores, own, temperature) + matching_sum(scores.T, own, temperature)


def verdict_sum(logits: Tensor, own: Tensor, true: int, false: int) -> Tensor:
    """The unified variant: each pair should say "true" or "false", out of the whole vocabulary."""
    targets = torch.where(_is_own(logits, own), true, false)
    return cross_entropy_sum(logits.flatten(0, 1), targets.flatten())


def verdict_score(logits: Tensor, true: int, false: int) -> Tensor:
    """The log-odds of a match. A ratio of raw logits could reverse a ranking."""
    return logits[..., true].float() - logits[..., false].float()


def matched(scores: Tensor, own: Tensor) -> Tensor:
    """How many videos score their own text strictly highest. A tie is a miss."""
    return ((scores < scores.gather(1, own[:, None])) | _is_own(scores, own)).all(dim=1).sum()


def correct(logits: Tensor, targets: Tensor) -> Tensor:
    return (logits.argmax(dim=-1) == targets).sum()


def _is_own(pairs: Tensor, own: Tensor) -> Tensor:
    return torch.arange(pairs.shape[1], device=own.device) == own[:, None]
