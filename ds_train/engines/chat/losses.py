"""Cross-entropy straight from hidden states, a chunk of tokens at a time.

A row's logits take tokens × vocabulary floats, often more than all its other activations. Here each chunk's
logits are turned into gradients at once and dropped, so none is kept and none is computed twice.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

# A chunk has about so many logits, but enough tokens to keep its matrix products efficient.
_CHUNK_LOGITS = 1 << 24
_FEWEST_TOKENS = 256


class LogitShaping(NamedTuple):
    """What some architectures do to the output layer's logits: scale them, and then cap them softly."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        """Shape fp32 logits in place."""
        if self.scale != 1:
            logits.mul_(self.scale)
        return logits.div_(self.cap).tanh_().mul_(self.cap) if self.cap else logits


def chunked_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, shaping: LogitShaping
) -> tuple[Tensor, Tensor]:
    """Compute the summed cross-entropy of a linear output layer, and how many labels it ranks first.

    Args:
        hidden: [targets, width].
        weight: [vocabulary, width].
        bias: [vocabulary].
        labels: [targets].
    """
    return _ChunkedCrossEntropy.apply(hidden, weight, bias, labels, shaping, torch.is_grad_enabled())


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Computes its gradients in the forward pass. The backward pass only scales them."""

    @staticmethod
    def forward(
        context: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        shaping: LogitShaping,
        trains: bool,
    ) -> tuple[Tensor, Tensor]:
        """Return the summed loss and the number of correct tokens, as `chunked_cross_entropy` describes."""
        hidden_grad, weight_grad, bias_grad = (
            torch.zeros_like(tensor, dtype=torch.float32)
            if tensor is not None and trains and is_needed
            else None
            for tensor, is_needed in zip((hidden, weight, bias), context.needs_input_grad, strict=False)
        )
        loss = hidden.new_zeros((), dtype=torch.float32)
        correct = labels.new_zeros(())
        size = max(_FEWEST_TOKENS, _CHUNK_LOGITS // len(weight))
        for start in range(0, len(labels), size):
            chunk = slice(start, start + size)
            columns = labels[chunk, None]
            logits = shaping(torch.nn.functional.linear(hidden[chunk], weight, bias).float())
            slope = 1 - (logits / shaping.cap).square_() if shaping.cap else None
            highest, likeliest = logits.max(dim=1, keepdim=True)
            correct += (likeliest == columns).sum()

            # The softmax is taken in place.
            own_logits = logits.sub_(highest).gather(1, columns)
            totals = logits.exp_().sum(dim=1, keepdim=True)
            loss += (totals.log() - own_logits).sum()
            if not trains:
                continue
            grad = logits.div_(totals).scatter_add_(1, columns, torch.full_like(totals, -1))
            if slope is not None:
                grad.mul_(slope)
            if bias_grad is not None:
                bias_grad += grad.sum(dim=0)
            grad = grad.to(weight.dtype)
            if hidden_grad is not None:
                hidden_grad[chunk] = grad @ weight
            if weight_grad is not None and weight.dtype == torch.float32:
                weight_grad.addmm_(grad.T, hidden[chunk])
            elif weight_grad is not None:
                weight_grad += grad.T @ hidden[chunk]

        context.gradients = (hidden_grad, weight_grad, bias_grad)
        context.scale = shaping.scale
        context.dtype = weight.dtype
        context.mark_non_differentiable(correct)
        return loss, correct

    @staticmethod
    def backward(context: Any, loss_grad: Tensor, _: Any) -> tuple[Tensor | None, ...]:
        """Scale the stored gradients, in place: this node can be differentiated only once."""
        factor = loss_grad * context.scale
        gradients = context.gradients
        del context.gradients
        return (
            *(None if grad is None else grad.mul_(factor).to(context.dtype) for grad in gradients),
            None,
            None,
            None,
        )
