"""Inception v3 as in TensorFlow's graph of 2015-12-05, on whose features FID is defined.

Its layers have the names that they have in the usual PyTorch conversion of that graph's weights.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from data_tools.errors import UserError
from ds_train.frozen import stored_arrays
from ds_train.toolkit.weight_files import check_fit, open_tensors

FEATURES = 2048
_CLASSES = 1008
_SIDE = 299

Pool = Callable[[Tensor], Tensor]
_average: Pool = partial(functional.avg_pool2d, kernel_size=3, stride=1, padding=1, count_include_pad=False)
_largest: Pool = partial(functional.max_pool2d, kernel_size=3, stride=1, padding=1)
_halve: Pool = partial(functional.max_pool2d, kernel_size=3, stride=2)


class Convolution(nn.Module):
    """A convolution, BatchNorm and ReLU. With a stride of 1 it keeps the size, unless it is not `padded`."""

    def __init__(
        self, inputs: int, outputs: int, kernel: tuple[int, int], stride: int = 1, *, padded: bool = True
    ) -> None:
        super().__init__()
        padding = "same" if padded and stride == 1 else "valid"
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, padding, bias=False)
        self.bn = nn.BatchNorm2d(outputs, eps=1e-3)

    def forward(self, features: Tensor) -> Tensor:
        """Map [batch, inputs, height, width] to `outputs` channels."""
        return functional.relu(self.bn(self.conv(features)))


# A convolution's output channels, its kernel's height and width, and optionally its stride.
Layer = tuple[int, ...]


class Mixed(nn.Module):
    """Branches of convolutions side by side, and one of pooling, joined along the channels.

    Args:
        branches: Each one's layers, by its name. A list stands for two last layers, which share their input.
        pooled: The channels of the convolution after `pool`, or 0 for none.
    """

    def __init__(self, inputs: int, pool: Pool, pooled: int, **branches: list[Layer | list[Layer]]) -> None:
        super().__init__()
        self.pool = pool
        self.branch_pool = Convolution(inputs, pooled, (1, 1)) if pooled else nn.Identity()
        self.paths = [self._add_branch(name, inputs, layers) for name, layers in branches.items()]

    def _add_branch(self, branch: str, inputs: int, layers: list[Layer | list[Layer]]) -> list[list[str]]:
        """Add a branch's convolutions, and return their names, grouped by depth."""
        path = []
        for depth, layer in enumerate(layers, 1):
            name = f"{branch}_{depth}" if len(layers) > 1 else branch
            named = {f"{name}a": layer[0], f"{name}b": layer[1]} if isinstance(layer, list) else {name: layer}
            for name, (outputs, height, width, *stride) in named.items():
                self.add_module(name, Convolution(inputs, outputs, (height, width), *stride))
            inputs = outputs
            path.append(list(named))
        return path

    def forward(self, features: Tensor) -> Tensor:
        """Map [batch, inputs, height, width] to the channels of all branches."""
        results = []
        for path in self.paths:
            outputs = [features]
            for names in path:
                outputs = [self.get_submodule(name)(outputs[0]) for name in names]
            results += outputs
        return torch.cat([*results, self.branch_pool(self.pool(features))], dim=1)


def _on_35_cells(inputs: int, pooled: int) -> Mixed:
    return Mixed(
        inputs,
        _average,
        pooled,
        branch1x1=[(64, 1, 1)],
        branch5x5=[(48, 1, 1), (64, 5, 5)],
        branch3x3dbl=[(64, 1, 1), (96, 3, 3), (96, 3, 3)],
    )


def _on_17_cells(inner: int) -> Mixed:
    return Mixed(
        768,
        _average,
        192,
        branch1x1=[(192, 1, 1)],
        branch7x7=[(inner, 1, 1), (inner, 1, 7), (192, 7, 1)],
        branch7x7dbl=[(inner, 1, 1), (inner, 7, 1), (inner, 1, 7), (inner, 7, 1), (192, 1, 7)],
    )


def _on_8_cells(inputs: int, pool: Pool) -> Mixed:
    across_and_down: list[Layer] = [(384, 1, 3), (384, 3, 1)]
    return Mixed(
        inputs,
        pool,
        192,
        branch1x1=[(320, 1, 1)],
        branch3x3=[(384, 1, 1), across_and_down],
        branch3x3dbl=[(448, 1, 1), (384, 3, 3), across_and_down],
    )


class Inception(nn.Module):
    """The network, with the graph's own resizing and scaling of pixels. `fc` maps features to classes."""

    def __init__(self) -> None:
        super().__init__()
        self.Conv2d_1a_3x3 = Convolution(3, 32, (3, 3), stride=2)
        self.Conv2d_2a_3x3 = Convolution(32, 32, (3, 3), padded=False)
        self.Conv2d_2b_3x3 = Convolution(32, 64, (3, 3))
        self.first_pool = nn.MaxPool2d(3, stride=2)
        self.Conv2d_3b_1x1 = Convolution(64, 80, (1, 1))
        self.Conv2d_4a_3x3 = Convolution(80, 192, (3, 3), padded=False)
        self.second_pool = nn.MaxPool2d(3, stride=2)
        self.Mixed_5b = _on_35_cells(192, 32)
        self.Mixed_5c = _on_35_cells(256, 64)
        self.Mixed_5d = _on_35_cells(288, 64)
        self.Mixed_6a = Mixed(
            288, _halve, 0, branch3x3=[(384, 3, 3, 2)], branch3x3dbl=[(64, 1, 1), (96, 3, 3), (96, 3, 3, 2)]
        )
        self.Mixed_6b = _on_17_cells(128)
        self.Mixed_6c = _on_17_cells(160)
        self.Mixed_6d = _on_17_cells(160)
        self.Mixed_6e = _on_17_cells(192)
        self.Mixed_7a = Mixed(
            768,
            _halve,
            0,
            branch3x3=[(192, 1, 1), (320, 3, 3, 2)],
            branch7x7x3=[(192, 1, 1), (192, 1, 7), (192, 7, 1), (192, 3, 3, 2)],
        )
        self.Mixed_7b = _on_8_cells(1280, _average)
        self.Mixed_7c = _on_8_cells(2048, _largest)  # Not the average, in this graph alone.
        self.fc = nn.Linear(FEATURES, _CLASSES)

    def forward(self, pixels: Tensor) -> Tensor:
        """Map uint8 pixels [batch, height, width, 3] to pooled features [batch, 2048]."""
        images = pixels.permute(0, 3, 1, 2).float()
        features = (_stretch(_stretch(images, axis=3), axis=2) - 128) / 128
        *layers, _ = self.children()
        for layer in layers:
            features = layer(features)
        return features.mean((2, 3))


def _stretch(images: Tensor, axis: int) -> Tensor:
    """Resize one axis to 299 as TensorFlow 1 does: linearly, with no half-pixel shift or antialiasing."""
    length = images.shape[axis]
    places = torch.arange(_SIDE, device=images.device) * (length / _SIDE)
    before = places.long()
    after = (before + 1).clamp(max=length - 1)
    shares = (places - before).view(-1, *[1] * (images.ndim - 1 - axis))
    return torch.lerp(images.index_select(axis, before), images.index_select(axis, after), shares)


def load_inception(path: Path) -> Inception:
    """Build the network with a file's weights, or raise UserError if they are another network's."""
    if not path.is_file():
        raise UserError(f"quality.inception: there is no file {path}")
    with torch.device("meta"):
        network = Inception()
    shapes = {name: tuple(one.shape) for name, one in network.state_dict().items() if one.is_floating_point()}
    tensors = {name: one for name, one in open_tensors(path).items() if "num_batches" not in name}
    check_fit(
        path, tensors, shapes, "FID needs pt_inception-2015-12-05-6726825d.pth, not torchvision's weights."
    )
    arrays = stored_arrays(tensors)
    network.load_state_dict({name: torch.tensor(array) for name, array in arrays.items()}, assign=True)
    return network.requires_grad_(False).eval()
