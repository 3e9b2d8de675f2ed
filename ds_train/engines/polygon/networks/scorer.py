"""Score each corner as the successor of each other one.

The BatchNorm layers here normalise over the micro-batch, but leave their running statistics alone. They
return moments instead, which the core sums over the whole step, so that no layout changes the statistics.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

_EPSILON = 1e-5
_MOMENTUM = 0.1


class PairScorer(nn.Module):
    """A four-layer MLP on every ordered pair of slots. The published model has it as 1×1 convolutions."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1 = _PairLinear(2 * width, width)
        self.bn1 = _PairBatchNormRelu(width)
        self.conv2 = nn.Linear(width, width // 2)
        self.bn2 = _BatchNormRelu(width // 2)
        self.conv3 = nn.Linear(width // 2, width // 4)
        self.bn3 = _BatchNormRelu(width // 4)
        self.conv4 = nn.Linear(width // 4, 1)
        # BatchNorm cancels these biases, so their gradients are rounding noise, which AdamW would amplify.
        for layer in (self.conv1, self.conv2, self.conv3):
            layer.bias.requires_grad_(False)

    def forward(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Score all pairs of slots [batch, slots, width].

        Returns:
            The scores [batch, slots, slots], and the moments [3, channels of all norms] for `absorb`.
        """
        hidden, first = self.bn1(*self.conv1(slots))
        hidden, second = self.bn2(self.conv2(hidden))
        hidden, third = self.bn3(self.conv3(hidden))
        scores = self.conv4(hidden).view(len(slots), slots.shape[1], -1)
        return scores, torch.cat([first, second, third], dim=1) * len(hidden)

    def absorb(self, moments: Tensor) -> None:
        """Update the running statistics from each channel's count, sum and sum of squares."""
        norms = (self.bn1, self.bn2, self.bn3)
        parts = moments.split([len(norm.running_mean) for norm in norms], dim=1)
        for norm, (count, total, squares) in zip(norms, parts, strict=True):
            norm.running_mean.lerp_(total / count, _MOMENTUM)
            norm.running_var.lerp_((squares - total * (total / count)).clamp(min=0) / (count - 1), _MOMENTUM)


class _PairLinear(nn.Linear):
    """A linear layer on every concatenated pair of slots, which never builds the pairs."""

    def forward(self, slots: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """Return two parts [batch, slots, width]. The output for (i, j) is first[i] + second[j]."""
        first, second = (slots @ half.T for half in self.weight.chunk(2, dim=1))
        return first + self.bias, second


class _BatchNormState(nn.Module):
    """BatchNorm's parameters and running statistics."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(channels))
        self.bias = nn.Parameter(torch.empty(channels))
        self.register_buffer("running_mean", torch.zeros(channels, dtype=torch.float32))
        self.register_buffer("running_var", torch.ones(channels, dtype=torch.float32))


class _BatchNormRelu(_BatchNormState):
    """BatchNorm, and then ReLU."""

    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Normalise [pairs, channels], and also return its moments [3, channels]."""
        mean, variance = self.running_mean.clone(), self.running_var.clone()
        # A momentum of 1 leaves the batch's own statistics in the copies.
        normed = functional.batch_norm(
            hidden, mean, variance, self.weight.float(), self.bias.float(), self.training, 1.0, _EPSILON
        )
        return normed.relu_(), _moments(mean, variance * (1 - 1 / len(hidden)))


class _PairBatchNormRelu(_BatchNormState):
    """BatchNorm and ReLU on the output of `_PairLinear`, whose statistics follow from its two parts."""

    def forward(self, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        """Return the normalised pairs [batch·slots², channels], and their moments [3, channels]."""
        mean, variance = self.running_mean, self.running_var
        parts = torch.stack([first, second]).float()
        if self.training:
            within, centres = torch.var_mean(parts, dim=2, correction=0)
            between, mean = torch.var_mean(centres.sum(dim=0), dim=0, correction=0)
            variance = within.sum(dim=0).mean(dim=0) + between
        scale = self.weight * (variance + _EPSILON).rsqrt()
        rows = ((parts[0] - mean) * scale + self.bias).to(first.dtype)
        columns = (parts[1] * scale).to(first.dtype)
        return (rows[:, :, None] + columns[:, None]).relu_().flatten(0, 2), _moments(mean, variance)


@torch.no_grad()
def _moments(mean: Tensor, variance: Tensor) -> Tensor:
    """Stack 1, the mean and the mean square, which become sums when multiplied by a count."""
    return torch.stack([torch.ones_like(mean), mean, variance + mean.square()])
