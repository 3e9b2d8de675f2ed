"""Give norm layers the running statistics of a plain loop over the step's micro-batches, on any layout.

Every micro-batch starts from the statistics that the step began with, and the change that it makes is
recorded. A running average is linear, so in the plain loop that change would only have been scaled, by
(1 - momentum) for each later call of the layer. The scaled changes are then summed over all ranks.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from ds_train.distributed.ranks import Ranks


def unsync_batch_norms(model: nn.Module) -> None:
    """Make each SyncBatchNorm normalise over its micro-batch, and not over however many ranks there are."""
    for module in model.modules():
        if isinstance(module, nn.SyncBatchNorm):
            module.forward = partial(_BatchNorm.forward, module)  # type: ignore[method-assign]


class RunningStatistics:
    """The running means, variances and call counts of all of a model's norm layers."""

    def __init__(self, model: nn.Module, ranks: Ranks) -> None:
        self._ranks = ranks
        self.layers: list[Any] = [
            module
            for module in model.modules()
            if isinstance(module, _NormBase) and module.running_mean is not None
        ]
        self._own_counters = {
            layer: _count_calls(layer)
            for layer in self.layers
            if not isinstance(layer, _BatchNorm) or layer.num_batches_tracked is None
        }
        self._sizes = [average.numel() for average in self._averages()]
        layer_numbers = torch.arange(len(self.layers)).repeat_interleave(2)
        self._layer_of_value = layer_numbers.repeat_interleave(torch.tensor(self._sizes, dtype=torch.long))
        self._layer_of_value = self._layer_of_value.to(ranks.device)
        # For each of this rank's micro-batches: its change to each value, and its calls of each layer.
        self._changes: list[Tensor] = []
        self._calls: list[Tensor] = []

    def begin_step(self) -> None:
        """Remember the statistics as they are, and forget the last step's records."""
        self._start_values, self._start_counts = self._read()
        self._changes.clear()
        self._calls.clear()

    def rewind(self) -> None:
        """Go back to the statistics that the step began with."""
        self._write(self._start_values, self._start_counts)

    def record(self, is_counted: bool) -> None:
        """Note what the forward pass since the last `rewind` has changed."""
        values, counts = self._read() if is_counted else (self._start_values, self._start_counts)
        self._changes.append(values.double() - self._start_values)
        self._calls.append(counts - self._start_counts)

    def merge(self) -> Tensor:
        """Set the statistics that follow from every rank's records, and return them as one vector."""
        ranks = self._ranks
        own_calls = torch.stack(self._calls)  # [micro-batches of this rank, layers]
        by_rank = ranks.concatenate(own_calls).view(ranks.world, *own_calls.shape)
        in_order = by_rank.transpose(0, 1).flatten(0, 1)  # Micro-batches are dealt out round-robin.
        total_calls = in_order.sum(0)
        later_calls = (total_calls - in_order.cumsum(0))[ranks.rank :: ranks.world]
        counts = self._start_counts + total_calls

        momentum = ranks.tensor([layer.momentum or 0.0 for layer in self.layers])
        is_cumulative = ranks.tensor([layer.momentum is None for layer in self.layers]).bool()
        share_of_calls = (self._start_counts + own_calls).double() / counts.clamp(min=1)
        # One row at a time, because a power's last bit depends on its place in the tensor.
        decays = torch.stack([(1 - momentum) ** calls for calls in later_calls])
        scales = torch.where(is_cumulative, share_of_calls, decays)

        change = ranks.sum_micro_batches(torch.stack(self._changes) * scales[:, self._layer_of_value])
        values = (self._start_values + change).float()
        self._write(values, counts)
        return values

    def _averages(self) -> list[Tensor]:
        return [average for layer in self.layers for average in (layer.running_mean, layer.running_var)]

    def _counters(self) -> list[Tensor]:
        return [self._own_counters.get(layer, layer.num_batches_tracked) for layer in self.layers]

    def _read(self) -> tuple[Tensor, Tensor]:
        """Return all means and variances as one vector, and the call counts as [layers]."""
        return torch.cat(self._averages()), torch.stack(self._counters())

    def _write(self, values: Tensor, counts: Tensor) -> None:
        torch._foreach_copy_(self._averages(), list(values.split(self._sizes)))
        torch._foreach_copy_(self._counters(), list(counts.unbind()))


def _count_calls(layer: Any) -> Tensor:
    """Return a counter of the layer's calls in training. InstanceNorm does not keep one."""
    counter = torch.zeros((), dtype=torch.long, device=layer.running_mean.device)

    def count(module: nn.Module, *_: Any) -> None:
        if module.training:
            counter.add_(1)

    layer.register_forward_hook(count)
    return counter
