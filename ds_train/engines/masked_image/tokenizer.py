"""The multi-scale VQVAE: as a model to train, and frozen beside a generator."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from ds_train.engines.masked_image.autoencoder import Decoder, Encoder, GridAttention, Residual
from ds_train.engines.masked_image.config import TokenizerSizes
from ds_train.engines.masked_image.quantizer import Quantizer, Stage
from ds_train.engines.masked_image.scales import Scales
from ds_train.frozen import Frozen
from ds_train.modeling.precision import tf32_products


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
    """Its parts are read apart, since training from a token cache needs only the quantizer."""

    def __init__(self, path: Path, sizes: TokenizerSizes, scales: Scales) -> None:
        self.parts = {
            "encoder": Frozen(path, partial(Encoder, sizes), "encoder."),
            "quantizer": Frozen(path, partial(Quantizer, sizes.codes, sizes.channels, scales), "quantizer."),
            "decoder": Frozen(path, partial(Decoder, sizes), "decoder."),
        }

    def quantizer(self, device: torch.device) -> Quantizer:
        return self.parts["quantizer"].on(device)

    def encode(self, images: Tensor) -> Tensor:
        with tf32_products(False):  # As when a token cache is made.
            latent = self.parts["encoder"].on(images.device)(images)
        return torch.cat([stage.tokens for stage in self.quantizer(images.device)(latent)], dim=1)

    def decode(self, tokens: Tensor, left_out: Tensor | None = None) -> Tensor:
        latent = self.quantizer(tokens.device).latent(tokens, left_out)
        return self.parts["decoder"].on(tokens.device)(latent).clamp(-1, 1)
