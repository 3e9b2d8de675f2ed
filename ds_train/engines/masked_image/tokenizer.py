"""The multi-scale VQVAE: as a model to train, and frozen beside a generator."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from ds_train.engines.masked_image.autoencoder import Decoder, Encoder, GridAttention, Residual
from ds_train.engines.masked_image.config import TokenizerSizes
from ds_train.engines.masked_image.quantizer import Quantizer, Stage
from ds_train.engines.masked_image.scales import Scales


def to_images(pixels: Tensor) -> Tensor:
    """uint8 with colours last, to [−1, 1] with colours first."""
    return pixels.permute(0, 3, 1, 2) / 127.5 - 1


def to_pixels(images: Tensor) -> Tensor:
    return ((images.clamp(-1, 1) + 1) * 127.5).round().to(torch.uint8).permute(0, 2, 3, 1)


def initialize(name: str, tensor: Tensor, generator: torch.Generator) -> None:
    if tensor.ndim == 1:
        tensor.fill_(name.endswith("weight"))
    else:
        # Each residual branch starts small, so that the whole starts close to a linear map.
        gain = 0.1 if name.endswith((".conv2.weight", ".out.weight")) else 1.0
        tensor.normal_(0.0, gain * tensor[0].numel() ** -0.5, generator=generator)


class Vqvae(nn.Module):
    def __init__(self, sizes: TokenizerSizes, scales: Scales) -> None:
        super().__init__()
        self.encoder = Encoder(sizes)
        self.quantizer = Quantizer(sizes.codes, sizes.channels, scales)
        self.decoder = Decoder(sizes)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, list[Stage]]:
        """The reconstruction, the latent and its quantisation. Gradients pass straight through the last."""
        latent = self.encoder(images)
        stages = self.quantizer(latent)
        return self.decoder(latent + (stages[-1].latent - latent).detach()), latent, stages

    def blocks(self) -> Iterator[nn.Module]:
        return (module for module in self.modules() if isinstance(module, Residual | GridAttention))


class FrozenTokenizer:
    """Not a module, so that ZeRO neither partitions nor rounds it. Each part is read on first use."""

    def __init__(self, path: Path, sizes: TokenizerSizes, scales: Scales) -> None:
        self._path, self._sizes, self._scales = path, sizes, scales
        self._parts: dict[tuple[str, torch.device], nn.Module] = {}

    def quantizer(self, device: torch.device) -> Quantizer:
        return self._part("quantizer", device)

    def encode(self, images: Tensor) -> Tensor:
        stages = self.quantizer(images.device)(self._part("encoder", images.device)(images))
        return torch.cat([stage.tokens for stage in stages], dim=1)

    def decode(self, tokens: Tensor, left_out: Tensor | None = None) -> Tensor:
        latent = self.quantizer(tokens.device).latent(tokens, left_out)
        return self._part("decoder", tokens.device)(latent).clamp(-1, 1)

    def _part(self, name: str, device: torch.device) -> Any:
        if (name, device) not in self._parts:
            with torch.device("meta"):  # This also draws nothing from the micro-batch's random numbers.
                part = Vqvae(self._sizes, self._scales).get_submodule(name)
            with safe_open(self._path, "pt") as file:
                stored = {
                    key: file.get_tensor(f"{name}.{key}").to(device, copy=True) for key in part.state_dict()
                }
            part.load_state_dict(stored, assign=True)
            self._parts[name, device] = part.requires_grad_(False).eval()
        return self._parts[name, device]
