"""Networks that no gradient passes through. They live in a run's assets, outside ZeRO and in fp32."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file
from torch import Tensor, nn

from data_tools.errors import UserError
from ds_train.tensors.stored import Shapes, StoredTensor
from ds_train.util.seeds import derive_seed

Arrays = dict[str, np.ndarray]
Initializer = Callable[[str, Tensor, torch.Generator], None]


class Frozen:
    """Not a module, so that ZeRO neither partitions nor rounds it. It is read on first use."""

    def __init__(self, path: Path, build: Callable[[], nn.Module], prefix: str = "") -> None:
        self._path, self._build, self._prefix = path, build, prefix
        self._copies: dict[torch.device, nn.Module] = {}

    def on(self, device: torch.device) -> Any:
        if device not in self._copies:
            with torch.device("meta"):  # This also draws nothing from the micro-batch's random numbers.
                network = self._build()
            if device.type != "meta":
                with safe_open(self._path, "pt") as file:
                    stored = {
                        key: file.get_tensor(self._prefix + key).clone() for key in network.state_dict()
                    }
                network.load_state_dict(stored, assign=True)
            self._copies[device] = network.to(device).requires_grad_(False).eval()
        return self._copies[device]


def shapes_of(build: Callable[[], nn.Module]) -> Shapes:
    with torch.device("meta"):
        return {name: tuple(tensor.shape) for name, tensor in build().state_dict().items()}


def usual_values(name: str, tensor: Tensor, generator: torch.Generator) -> None:
    """Fill a parameter by its name: zeros for a bias, ones for a norm's weight, and else N(0, 0.02²)."""
    if name.endswith("bias"):
        tensor.zero_()
    elif name.endswith("weight") and tensor.ndim == 1:
        tensor.fill_(1.0)
    else:
        tensor.normal_(0.0, 0.02, generator=generator)


def seeded(initialize: Initializer, name: str, shape: tuple[int, ...], *seed: int | str) -> Tensor:
    """A first value that depends on the seed and the name alone."""
    tensor = torch.empty(shape, dtype=torch.float32)
    initialize(name, tensor, torch.Generator().manual_seed(derive_seed(*seed, name)))
    return tensor


def random_arrays(shapes: Shapes, initialize: Initializer, *seed: int | str) -> Arrays:
    return {name: seeded(initialize, name, shape, *seed).numpy() for name, shape in shapes.items()}


def stored_arrays(tensors: Mapping[str, StoredTensor]) -> Arrays:
    return {name: np.ascontiguousarray(tensor.whole(), np.float32) for name, tensor in tensors.items()}


def save_arrays(arrays: Arrays, path: Path) -> None:
    try:
        save_file(arrays, path)
    except SafetensorError as error:
        raise UserError(f"{path}: {error}") from None
