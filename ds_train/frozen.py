"""Keep a network that no gradient passes through among a run's assets, outside ZeRO and in fp32."""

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
    """A frozen network, which is read from its file on first use.

    It is not a module, so that ZeRO neither partitions nor rounds it.

    Args:
        path: A safetensors file among the run's assets.
        build: Builds the network. It is called on the meta device.
        prefix: What the file puts before the network's tensor names.
    """

    def __init__(self, path: Path, build: Callable[[], nn.Module], prefix: str = "") -> None:
        self._path = path
        self._build = build
        self._prefix = prefix
        self._copies: dict[torch.device, nn.Module] = {}

    def on(self, device: torch.device) -> Any:
        """Return the network on this device, in evaluation mode."""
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
    """Build a network on the meta device, and return the name and shape of each of its tensors."""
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
    """Have `initialize` fill a new fp32 tensor, from a generator that depends only on the seed and name."""
    tensor = torch.empty(shape, dtype=torch.float32)
    initialize(name, tensor, torch.Generator().manual_seed(derive_seed(*seed, name)))
    return tensor


def random_arrays(shapes: Shapes, initialize: Initializer, *seed: int | str) -> Arrays:
    """Draw first values for all of a network's tensors, each as `seeded` does."""
    return {name: seeded(initialize, name, shape, *seed).numpy() for name, shape in shapes.items()}


def stored_arrays(tensors: Mapping[str, StoredTensor]) -> Arrays:
    """Read stored tensors into memory, as fp32."""
    return {name: np.ascontiguousarray(tensor.whole(), np.float32) for name, tensor in tensors.items()}


def save_arrays(arrays: Arrays, path: Path) -> None:
    """Write arrays to a safetensors file, for `Frozen` to read."""
    try:
        save_file(arrays, path)
    except SafetensorError as error:
        raise UserError(f"{path}: {error}") from None
