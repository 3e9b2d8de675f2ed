"""The losses of the generator and of the tokenizer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ds_train.engines.masked_image.networks.quantizer import Stage
from ds_train.task import Outcome


def token_outcome(
    logits: Tensor, targets: Tensor, counts: Sequence[int], weights: Tensor, smoothing: float
) -> Outcome:
    """Compute the generator's loss, summed over images, with its accuracy and cross-entropy by scale.

    Args:
        logits: [batch, sum(counts), codes].
        targets: [batch, sum(counts)], the true tokens.
        counts: How many of those positions belong to each scale, in order.
        weights: [scales], the weight of each scale's mean loss.
        smoothing: Label smoothing. Like the weights, it affects the loss and not the logged measures.
    """
    log_probabilities = logits.log_softmax(-1)
    losses = -log_probabilities.take_along_dim(targets[..., None], dim=-1)[..., 0]
    smoothed = torch.lerp(losses, -log_probabilities.mean(-1), smoothing) if smoothing else losses
    # Multiplying by this one-hot matrix [positions, scales] sums within each scale.
    scale_of_position = torch.tensor([scale for scale, count in enumerate(counts) for _ in range(count)])
    by_scale = functional.one_hot(scale_of_position, len(counts)).to(logits, non_blocking=True)
    token_weights = (weights / torch.tensor(counts).clamp(min=1)).to(logits, non_blocking=True)
    total = smoothed.sum(0) @ by_scale @ token_weights

    sums = {
        "cross_entropy": losses.detach().sum(0) @ by_scale,
        "accuracy": (logits.argmax(-1) == targets).sum(0).float() @ by_scale,
    }
    measures: dict[str, Any] = {name: (values.sum(), targets.numel()) for name, values in sums.items()}
    logged = {f"scale_{scale + 1:02d}": scale for scale, count in enumerate(counts) if count}
    for label, scale in {"last": max(logged.values()), **logged}.items():
        for name, values in sums.items():
            measures[f"{name}/{label}"] = (values[scale], len(targets) * counts[scale])
    return Outcome({"tokens": total}, measures)


def tokenizer_losses(
    images: Tensor, reconstruction: Tensor, latent: Tensor, stages: list[Stage]
) -> dict[str, Tensor]:
    """Compute the tokenizer's three mean squared errors, summed over images, from `Vqvae.forward`'s results.

    Commitment and refinement are one distance with two gradients, for the encoder and for the refiners.
    """
    quantised = torch.stack([stage.latent for stage in stages])
    return {
        "reconstruction": (reconstruction - images).square().mean() * len(images),
        "commitment": (quantised.detach() - latent).square().mean() * len(images),
        "refinement": (quantised - latent.detach()).square().mean() * len(images),
    }
