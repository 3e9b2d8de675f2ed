"""Sum a step's gradients to the same bits on any layout, for `run.deterministic`.

Floating-point sums depend on their order, and ZeRO's order depends on the ranks and the stage. So here:

1. Each micro-batch's gradient is taken alone, in the working precision, before anything is added to it.
2. Each parameter's gradient is cut into one equal piece per rank, and an all-to-all gives a rank its piece
   from every rank. Micro-batches are dealt out round-robin, so adding these in fp32 in the order of the ranks
   adds all micro-batches in the order of their numbers.
3. The norm comes from those sums, by arithmetic in which order does not matter.
4. The clipped sums go to the ranks that own those weights, and DeepSpeed steps.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional

from data_tools.errors import UserError
from ds_train.distributed.ranks import Ranks
from ds_train.zero import internals
from ds_train.zero.exact_sums import order_free_norm
from ds_train.zero.gradient_pieces import GradientPieces


class ExactGradients:
    """Takes over from DeepSpeed's `engine` the summing of gradients, their norm and their clipping.

    Call `begin_step`, run each backward pass within `backward`, and then call `norm` and `hand_over`.

    Args:
        bucket_size: How many values may wait to be sent.
    """

    def __init__(self, engine: Any, optimizer: torch.optim.Optimizer, bucket_size: int, ranks: Ranks) -> None:
        self._ranks = ranks
        self._bucket_size = bucket_size
        self._names = {
            parameter: name for name, parameter in engine.module.named_parameters() if parameter.requires_grad
        }
        self._pieces = GradientPieces(engine, optimizer, list(self._names), bucket_size, ranks)
        self._buffers = torch.empty(0)
        # From stage 2 on, all ranks get their gradients in one order, and send them as they come.
        self._sends_at_once = engine.zero_optimization_stage() >= 2
        self._set_norm = internals.divert_gradients(engine, self._take if self._sends_at_once else None)

    def begin_step(self) -> None:
        """Start the sums at zero."""
        self._pieces.allocate()
        self._bucket: dict[nn.Parameter, Tensor] = {}
        self._waiting_values = 0
        # The exchange that is under way: its handle, its parameters and what it receives.
        self._exchange: tuple[Any, list[nn.Parameter], Tensor] | None = None

    @contextmanager
    def backward(self, *, is_counted: bool) -> Iterator[None]:
        """Surround a backward pass, and add its gradients to the sums. A filler's count as zero."""
        self._is_counted = is_counted
        self._taken: set[nn.Parameter] = set()
        yield
        if not self._sends_at_once:
            for parameter in self._names:
                if parameter.grad is None and self._ranks.world > 1:
                    parameter.grad = torch.zeros_like(parameter)  # Another rank may have one.
                self._take(parameter)
        self._send_bucket()
        self._add_received()

    def _take(self, parameter: nn.Parameter) -> None:
        """Move a parameter's gradient into the bucket, which is sent first if it would overflow."""
        gradient = parameter.grad
        if gradient is None:
            return
        if parameter in self._taken:
            raise UserError(
                f"{self._names[parameter]} gets two gradients in one backward pass, which run.deterministic "
                "cannot add in order at this stage. Checkpoint with use_reentrant=False, or use zero1."
            )
        self._taken.add(parameter)
        parameter.grad = None
        if self._waiting_values + gradient.numel() > self._bucket_size:
            self._send_bucket()
        self._bucket[parameter] = gradient.detach().reshape(-1)
        self._waiting_values += gradient.numel()

    def _send_bucket(self) -> None:
        """Start the bucket's all-to-all, once the last one has been added. It runs beside the computation."""
        self._add_received()
        parameters = list(self._bucket)
        gradients = list(self._bucket.values())
        self._bucket = {}
        self._waiting_values = 0
        world = self._ranks.world
        if parameters and world > 1:
            pieces = [_cut(gradient, world) for gradient in gradients]
            outgoing, received = self._buffers_for(pieces)
            torch.cat(pieces, dim=1, out=outgoing)
            if not self._is_counted:
                outgoing.zero_()
            handle = distributed.all_to_all_single(received, outgoing, async_op=True)
            self._exchange = (handle, parameters, received)
        elif parameters and self._is_counted:
            torch._foreach_add_([self._pieces.sums[parameter] for parameter in parameters], gradients)

    def _buffers_for(self, pieces: list[Tensor]) -> Tensor:
        """Return memory to send these pieces from and to receive into, as [2, world, their joined length]."""
        size = 2 * sum(piece.numel() for piece in pieces)
        if len(self._buffers) < size:
            self._buffers = pieces[0].new_empty(size)
        return self._buffers[:size].view(2, self._ranks.world, -1)

    def _add_received(self) -> None:
        """Wait for the all-to-all that is under way, and add each rank's pieces in turn."""
        if not self._exchange:
            return
        handle, parameters, received = self._exchange
        self._exchange = None
        sums = [self._pieces.sums[parameter] for parameter in parameters]
        lengths = [len(piece) for piece in sums]
        handle.wait()
        if received.is_cpu:  # A parameter at a time stays in the cache.
            for total, pieces in zip(sums, received.split(lengths, dim=1), strict=True):
                for piece in pieces:
                    total += piece
            return
        joined = torch.cat(sums)  # On a GPU, each rank's pieces then take one kernel.
        for pieces in received:
            joined += pieces
        torch._foreach_copy_(sums, list(joined.split(lengths)))

    def norm(self) -> Tensor:
        """Return the norm of the summed gradient, in fp64 on the device. It includes fp16's loss scale."""
        return order_free_norm(self._pieces.storage, self._ranks)

    @contextmanager
    def hand_over(self, norm: float, loss_scale: float, clip: float) -> Iterator[None]:
        """Give the optimizer the unscaled, clipped gradient for this block, in which DeepSpeed steps.

        Args:
            norm: The gradient's norm without the loss scale. DeepSpeed skips the step unless it is finite.
            clip: The largest norm, or 0 for any.
        """
        self._set_norm(norm)
        self._buffers = torch.empty(0)  # Memory is at its peak from here on.
        divisor = loss_scale * (max((norm + 1e-6) / clip, 1) if clip else 1)
        if math.isfinite(norm) and divisor != 1:
            torch._foreach_mul_(self._pieces.storage, 1 / divisor)
        gradients = self._pieces.send_to_owners()
        for tensor, gradient in gradients.items():
            tensor.grad = gradient
        yield
        for tensor in gradients:
            tensor.grad = None


def _cut(gradient: Tensor, world: int) -> Tensor:
    """Cut a flat gradient into [world, piece], padded with zeros."""
    padding = -len(gradient) % world
    return (functional.pad(gradient, (0, padding)) if padding else gradient).view(world, -1)
