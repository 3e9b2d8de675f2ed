"""The tokenizer, a multi-scale VQVAE: as a model to train, and frozen beside a generator."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from ds_train.engines.masked_image.config import TokenizerSizes
from ds_train.engines.masked_image.networks.autoencoder import Decoder, Encoder, GridAttention, ResidualBlock
from ds_train.engines.masked_image.networks.quantizer import Quantizer, Stage
from ds_train.engines.masked_image.scales import Scales
from ds_train.frozen import Frozen
from ds_train.toolkit.reproducibility import tf32_products


def initialize_vqvae(name: str, tensor: Tensor, generator: torch.Generator) -> None:
    """Fill one of the tokenizer's parameters with its first values, in place."""
    if tensor.ndim == 1:
        tensor.fill_(1.0 if name.endswith("weight") else 0.0)
    else:
        # Each residual branch starts small, so that the whole starts close to a linear map.
        gain = 0.1 if name.endswith((".conv2.weight", ".out.weight")) else 1.0
        tensor.normal_(0.0, gain * tensor[0].numel() ** -0.5, generator=generator)


class Vqvae(nn.Module):
    """An encoder, a multi-scale quantizer and a decoder."""

    def __init__(self, sizes: TokenizerSizes, scales: Scales) -> None:
        super().__init__()
        self.encoder = Encoder(sizes)
        self.quantizer = Quantizer(sizes.codes, sizes.channels, scales)
        self.decoder = Decoder(sizes)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, list[Stage]]:
        """Encode, quantise and decode. Gradients pass straight through the quantisation.

        Args:
            images: [batch, 3, height, width], in [−1, 1].

        Returns:
            The reconstruction in the same shape, the latent [batch, cells, channels] before quantisation,
            and each scale's `Stage`.
        """
        latent = self.encoder(images)
        stages = self.quantizer(latent)
        return self.decoder(latent + (stages[-1].latent - latent).detach()), latent, stages

    def blocks(self) -> Iterator[nn.Module]:
        """Yield the modules that are recomputed or compiled one at a time."""
        return (module for module in self.modules() if isinstance(module, ResidualBlock | GridAttention))


class FrozenTokenizer:
    """A trained VQVAE, whose three parts are each read on first use.

    Training from a token cache thus loads only the quantizer.
    """

    def __init__(self, path: Path, sizes: TokenizerSizes, scales: Scales) -> None:
        self.parts = {
            "encoder": Frozen(path, partial(Encoder, sizes), "encoder."),
            "quantizer": Frozen(path, partial(Quantizer, sizes.codes, sizes.channels, scales), "quantizer."),
            "decoder": Frozen(path, partial(Decoder, sizes), "decoder."),
        }

    def quantizer(self, device: torch.device) -> Quantizer:
        """Return the quantizer, on this device."""
        return self.parts["quantizer"].on(device)

    def encode(self, images: Tensor) -> Tensor:
        """Turn images [batch, 3, height, width] in [−1, 1] into tokens [batch, positions]."""
        with tf32_products(False):  # So that the tokens equal those of a token cache.
            latent = self.parts["encoder"].on(images.device)(images)
        return torch.cat([stage.tokens for stage in self.quantizer(images.device)(latent)], dim=1)

    def decode(self, tokens: Tensor, left_out: Tensor | None = None) -> Tensor:
        """Turn tokens [batch, positions] into images in [−1, 1], less any flagged in `left_out`."""
        latent = self.quantizer(tokens.device).latent(tokens, left_out)
        return self.parts["decoder"].on(tokens.device)(latent).clamp(-1, 1)
