"""The optimizers' arithmetic on flat fp32 tensors.

An element gets the same bits wherever it lies in a tensor, and on any number of threads, so the result does
not depend on how ZeRO cuts its partitions. torch's CPU kernels alone do not promise that: they may round a
product and a sum once in a whole vector, and twice in the elements that are left over.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

# A multiple of the floats in any CPU vector, and of the 16 in which fused kernels deal work to threads.
_VECTOR = 64


class Part(NamedTuple):
    """Weights that take a step together. All tensors but `steps` are flat, and of one length."""

    weights: Tensor
    gradient: Tensor
    # The optimizer's state, such as AdamW's two moments.
    moments: Sequence[Tensor]
    # How many steps these weights have taken before this one, as a scalar on their device.
    steps: Tensor


def adamw_step(
    parts: Sequence[Part], *, lr: float, betas: tuple[float, float], eps: float, weight_decay: float
) -> None:
    """Update the weights and both moments in place, with torch's fused AdamW."""
    with _in_whole_vectors(parts) as padded:
        adamw(
            params=[part.weights for part in padded],
            grads=[part.gradient for part in padded],
            exp_avgs=[part.moments[0] for part in padded],
            exp_avg_sqs=[part.moments[1] for part in padded],
            max_exp_avg_sqs=[],
            state_steps=list(torch.stack([part.steps for part in padded])),  # Copies, which torch advances.
            fused=True,
            amsgrad=False,
            beta1=betas[0],
            beta2=betas[1],
            lr=lr,
            weight_decay=weight_decay,
            eps=eps,
            maximize=False,
        )


def sgd_step(
    parts: Sequence[Part], *, lr: float, momentum: float, weight_decay: float, maximize: bool = False
) -> None:
    """Update the weights and any momentum in place, with torch's fused SGD."""
    with _in_whole_vectors(parts) as padded:
        sgd(
            params=[part.weights for part in padded],
            d_p_list=[part.gradient for part in padded],
            momentum_buffer_list=[part.moments[0] if momentum else None for part in padded],
            fused=True,
            weight_decay=weight_decay,
            momentum=momentum,
            lr=lr,
            dampening=0.0,
            nesterov=False,
            maximize=maximize,
        )


def move_towards(values: Tensor, target: Tensor, share: float) -> None:
    """Move `values` by this share of the way to `target`, in place.

    That is `lerp_`, whose CPU threads may cut a tensor anywhere. So a CPU takes a step of SGD instead, with
    `values - target` as the gradient: a weight decay of 1 gives the first term, and `maximize` the sign.
    """
    if values.is_cpu:
        part = Part(values, target, moments=[], steps=torch.zeros(()))
        sgd_step([part], lr=share, momentum=0.0, weight_decay=1.0, maximize=True)
    else:
        values.lerp_(target, share)


@contextmanager
def _in_whole_vectors(parts: Sequence[Part]) -> Iterator[list[Part]]:
    """Yield the parts so that a CPU kernel has no elements left over after its last vector.

    The last few elements of a part are stepped in a padded copy, which is copied back afterwards.
    """
    pieces = []
    copies: list[tuple[Tensor, Tensor]] = []
    for part in parts:
        left_over = len(part.weights) % _VECTOR if part.weights.is_cpu else 0
        if not left_over:
            pieces.append(part)
            continue
        tensors = [part.weights, part.gradient, *part.moments]
        bodies = [tensor[:-left_over] for tensor in tensors]
        tails = [tensor[-left_over:] for tensor in tensors]
        padded_tails = [functional.pad(tail, (0, _VECTOR - left_over)) for tail in tails]
        copies += zip(tails, padded_tails, strict=True)
        for weights, gradient, *moments in (bodies, padded_tails):
            pieces.append(Part(weights, gradient, moments, part.steps))
    yield pieces
    for tail, padded_tail in copies:
        tail.copy_(padded_tail[: len(tail)])
