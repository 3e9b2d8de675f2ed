"""Cross-entropy over the predicted tokens, scale by scale."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ds_train.task import Outcome


def token_outcome(
    logits: Tensor, targets: Tensor, counts: Sequence[int], weights: Tensor, smoothing: float
) -> Outcome:
    """Each image predicts `counts` tokens of the scales in turn. The loss is summed over images.

    The measures are neither weighted nor smoothed.
    """
    log_chances = logits.log_softmax(-1)
    losses = -log_chances.take_along_dim(targets[..., None], dim=-1)[..., 0]
    smoothed = torch.lerp(losses, -log_chances.mean(-1), smoothing) if smoothing else losses
    scales = [scale for scale, count in enumerate(counts) if count]
    each = functional.one_hot(
        torch.tensor([scale for scale in scales for _ in range(counts[scale])]), len(counts)
    )
    members = each.to(logits, non_blocking=True)
    shares = (weights / torch.tensor(counts).clamp(min=1)).to(logits, non_blocking=True)
    total = smoothed.sum(0) @ members @ shares

    images, is_right = len(targets), logits.argmax(-1) == targets
    sums = {"cross_entropy": losses.detach().sum(0) @ members, "accuracy": is_right.sum(0).float() @ members}
    measures: dict[str, Any] = {name: (values.sum(), images * sum(counts)) for name, values in sums.items()}
    for label, scale in [("last", scales[-1]), *((f"scale_{scale + 1:02d}", scale) for scale in scales)]:
        measures |= {
            f"{name}/{label}": (values[scale], images * counts[scale]) for name, values in sums.items()
        }
    return Outcome({"tokens": total}, measures)
