"""Find a model's spectral norms, in either of torch's two forms."""

from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.spectral_norm import SpectralNorm as SpectralNormHook


@dataclass(frozen=True)
class SpectralNorm:
    """Where one spectral norm keeps its state."""

    # Each call of this module in training takes some steps of power iteration.
    module: nn.Module
    # The names of its buffers that hold the singular vectors.
    vectors: tuple[str, str]
    # What has the attribute `n_power_iterations`.
    settings: Any


def find_spectral_norms(model: nn.Module) -> list[SpectralNorm]:
    """Return those of `parametrizations.spectral_norm` and of the older `nn.utils.spectral_norm`."""
    found = []
    for module in model.modules():
        if isinstance(module, _SpectralNorm) and hasattr(module, "_u"):
            found.append(SpectralNorm(module, ("_u", "_v"), module))
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, SpectralNormHook):
                found.append(SpectralNorm(module, (f"{hook.name}_u", f"{hook.name}_v"), hook))
    return found
