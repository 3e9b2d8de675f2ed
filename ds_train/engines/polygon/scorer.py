"""Score each corner as the successor of each other one.

BatchNorm normalises over the micro-batch, and hands its moments to the core, which sums them over the step.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

_EPSILON, _MOMENTUM = 1e-5, 0.1


class PairScorer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = _PairLinear(2 * width, width), _PairNorm(width)
        self.conv2, self.bn2 = nn.Linear(width, width // 2), _Norm(width // 2)
        self.conv3, self.bn3 = nn.Linear(width // 2, width // 4), _Norm(width // 4)
        self.conv4 = nn.Linear(width // 4, 1)
        # A norm takes these away again. AdamW would turn the rounding noise in their gradients into steps.
        for layer in (self.conv1, self.conv2, self.conv3):
            layer.bias.requires_grad_(False)

    def forward(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """[tiles, slots, slots], and the moments for `absorb`."""
        hidden, first = self.bn1(*self.conv1(slots))
        hidden, second = self.bn2(self.conv2(hidden))
        hidden, third = self.bn3(self.conv3(hidden))
        scores = self.conv4(hidden).view(len(slots), slots.shape[1], -1)
        return scores, torch.cat([first, second, third], dim=1) * len(hidden)

    def absorb(self, moments: Tensor) -> None:
        """From the number of pairs, their sums and their sums of squares, for every channel."""
        norms = (self.bn1, self.bn2, self.bn3)
        parts = moments.split([len(norm.running_mean) for norm in norms], dim=1)
        for norm, (count, total, squares) in zip(norms, parts, strict=True):
            norm.running_mean.lerp_(total / count, _MOMENTUM)
            norm.running_var.lerp_((squares - total * (total / count)).clamp(min=0) / (count - 1), _MOMENTUM)


class _PairLinear(nn.Linear):
    def forward(self, slots: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """A layer on a concatenated pair is the sum of one part for each slot. These are the parts."""
        first, second = (slots @ half.T for half in self.weight.chunk(2, dim=1))
        return first + self.bias, second


class _Affine(nn.Module):
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.empty(channels)), nn.Parameter(torch.empty(channels))
        self.register_buffer("running_mean", torch.zeros(channels, dtype=torch.float32))
        self.register_buffer("running_var", torch.ones(channels, dtype=torch.float32))


class _Norm(_Affine):
    """BatchNorm and ReLU."""

    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        mean, variance = self.running_mean.clone(), self.running_var.clone()
        # A momentum of 1 leaves the batch's own statistics in the copies.
        normed = functional.batch_norm(
            hidden, mean, variance, self.weight.float(), self.bias.float(), self.training, 1.0, _EPSILON
        )
        return normed.relu_(), _moments(mean, variance * (1 - 1 / len(hidden)))


class _PairNorm(_Affine):
    """The same for the sums of all pairs of parts, whose statistics follow from those of the parts."""

    def forward(self, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        mean, variance, parts = self.running_mean, self.running_var, torch.stack([first, second]).float()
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
    return torch.stack([torch.ones_like(mean), mean, variance + mean.square()])
