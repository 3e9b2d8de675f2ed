"""Cross-entropy straight from hidden states, a chunk of tokens at a time.

A row's logits take tokens × vocabulary floats, often more than all its other activations. Here each chunk's
logits are turned into gradients at once and dropped, so none is kept and none is computed twice.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

# A chunk has about so many logits, but enough tokens to keep its matrix products efficient.
_CPU_LOGITS = 1 << 24
_GPU_LOGITS = 1 << 28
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
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    shaping: LogitShaping,
    *,
    compiles: bool = False,
) -> tuple[Tensor, Tensor]:
    """Compute the summed cross-entropy of a linear output layer, and how many labels it ranks first.

    Args:
        hidden: [targets, width].
        weight: [vocabulary, width].
        bias: [vocabulary].
        labels: [targets].
        compiles: Whether to fuse the passes over a chunk's logits with `torch.compile`.
    """
    return _ChunkedCrossEntropy.apply(
        hidden, weight, bias, labels, shaping, torch.is_grad_enabled(), compiles
    )


def _score(raw: Tensor, labels: Tensor, shaping: LogitShaping, trains: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Score a chunk of the output layer's logits [tokens, vocabulary], which may be overwritten.

    Returns:
        The summed loss, the number of correct tokens, and if `trains` the logits' gradient, in their type.
    """
    columns = labels[:, None]
    logits = shaping(raw.float())
    slope = 1 - (logits / shaping.cap).square_() if shaping.cap else None
    highest, likeliest = logits.max(dim=1, keepdim=True)
    correct = (likeliest == columns).sum()

    # The softmax is taken in place.
    own_logits = logits.sub_(highest).gather(1, columns)
    totals = logits.exp_().sum(dim=1, keepdim=True)
    loss = (totals.log() - own_logits).sum()
    if not trains:
        return loss, correct, raw
    grad = logits.div_(totals)
    if torch.compiler.is_compiling():  # A scatter would end the fused kernel.
        grad = grad - (torch.arange(grad.shape[1], device=grad.device) == columns).float()
    else:
        grad.scatter_(1, columns, grad.gather(1, columns) - 1)
    if slope is not None:
        grad.mul_(slope)
    return loss, correct, grad.to(raw.dtype)


@cache
def _compiled_score() -> Any:
    return torch.compile(_score, dynamic=True)


def _add_product(total: Tensor, first: Tensor, second: Tensor) -> None:
    """Add a matrix product to an fp32 `total`, in one pass over it where the device can."""
    if first.dtype == torch.float32:
        total.addmm_(first, second)
    elif first.is_cpu:
        total += first @ second
    elif first.is_meta:
        first @ second  # A dry run counts the product, and a GPU makes no fp32 copy of it.
    else:
        torch.addmm(total, first, second, out_dtype=torch.float32, out=total)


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
        compiles: bool,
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
        size = max(_FEWEST_TOKENS, (_CPU_LOGITS if hidden.is_cpu else _GPU_LOGITS) // len(weight))
        score = _compiled_score() if compiles and not hidden.is_meta else _score
        for start in range(0, len(labels), size):
            chunk = slice(start, start + size)
            logits = torch.nn.functional.linear(hidden[chunk], weight, bias)
            chunk_loss, chunk_correct, grad = score(logits, labels[chunk], shaping, trains)
            loss += chunk_loss
            correct += chunk_correct
            if bias_grad is not None:
                bias_grad += grad.sum(dim=0, dtype=torch.float32)
            if hidden_grad is not None:
                hidden_grad[chunk] = grad @ weight
            if weight_grad is not None:
                _add_product(weight_grad, grad.T, hidden[chunk])
            del logits, grad  # Before the next chunk's are made.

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
            None,
        )
