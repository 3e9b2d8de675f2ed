"""The polygon model, which predicts a tile's corners and scores which corner follows which."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn
from torch.nn import functional
from transformers.initialization import no_init_weights
from transformers.models.vit.configuration_vit import ViTConfig
from transformers.models.vit.modeling_vit import ViTModel

from data_tools.geo.outlines import Ring
from ds_train.data.transforms import normalize
from ds_train.engines.polygon.config import Model
from ds_train.engines.polygon.networks.decoder import CornerDecoder
from ds_train.engines.polygon.networks.scorer import PairScorer
from ds_train.engines.polygon.sequences import Coding


class Output(NamedTuple):
    """The results of `PolygonNet.forward`."""

    # [batch, 2·slots + 1, vocabulary], for the token after each one.
    logits: Tensor
    # [batch, slots, slots], for the column's corner following the row's.
    scores: Tensor
    # [1], the score of having no partner.
    dustbin: Tensor
    # BatchNorm's moments, for each scorer's `absorb`.
    moments: Tensor
    # [batch, patches, width], from the encoder, for `trace`.
    features: Tensor


class PolygonNet(nn.Module):
    """A ViT encoder, a decoder that writes corner coordinates, and two scorers that join the corners.

    Args:
        encoder: The arguments of the encoder's ViTConfig.
    """

    def __init__(self, config: Model, encoder: dict[str, Any], coding: Coding) -> None:
        super().__init__()
        self.coding = coding
        self.config = config
        arguments: Any = encoder | {"image_size": coding.size, "attn_implementation": "sdpa"}
        with no_init_weights():
            self.encoder = ViTModel(ViTConfig(**arguments), add_pooling_layer=False)
        self.decoder = CornerDecoder(config, coding, (coding.size // encoder["patch_size"]) ** 2)
        self.scorers = nn.ModuleList(PairScorer(config.width) for _ in range(2))
        self.dustbin = nn.Parameter(torch.empty(1))

    def forward(self, pixels: Tensor, tokens: Tensor) -> Output:
        """Run the model with teacher forcing.

        Args:
            pixels: uint8 [batch, size, size, 3].
            tokens: Whole sequences [batch, 2·slots + 2], of which the decoder reads all but the last token.
        """
        features = self.encode(pixels)
        hidden = self.decoder(tokens[:, :-1], features)
        logits = self.decoder.output(hidden)
        scores, moments = self.score(hidden)
        return Output(logits, scores, self.dustbin.float().clone(), moments, features)

    def encode(self, pixels: Tensor) -> Tensor:
        """Encode pixels [batch, size, size, 3], in uint8 or already scaled, as [batch, patches, width]."""
        if pixels.dtype == torch.uint8:
            pixels = normalize(pixels) if self.config.encoder.normalize else pixels / 255
        patches = self.encoder(pixels.permute(0, 3, 1, 2).to(self.dustbin.dtype)).last_hidden_state[:, 1:]
        return patches @ _pooling_matrix(patches.shape[-1], self.config.width, patches.device, patches.dtype)

    def score(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Return `Output`'s scores and moments, from the decoder's output [batch, 2·slots + 1, width].

        A slot's feature is the mean of those of its two tokens. Each scorer rates one direction round a ring.
        """
        slots = hidden[:, 1:].unflatten(1, (-1, 2)).mean(dim=2)
        (clockwise, anticlockwise), moments = zip(*(scorer(slots) for scorer in self.scorers), strict=True)
        return clockwise.float() + anticlockwise.mT, torch.stack(moments)

    def trace(self, features: Tensor) -> list[list[Ring]]:
        """Predict each tile's rings in the model's pixels: decode greedily, then solve the assignment.

        Args:
            features: [batch, patches, width], from `encode`.
        """
        tokens = self.decoder.generate(features)
        scores = self.score(self.decoder(tokens[:, :-1], features))[0].cpu().numpy()
        successors = (linear_sum_assignment(np.nan_to_num(matrix), maximize=True)[1] for matrix in scores)
        return list(map(self.coding.rings, tokens.cpu().numpy(), successors))

    def blocks(self) -> Iterator[nn.Module]:
        """Yield the modules that are recomputed or compiled one at a time."""
        yield from (*self.encoder.layers, *self.decoder.layers, *self.scorers)


@lru_cache(maxsize=8)
def _pooling_matrix(channels: int, width: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Express adaptive average pooling as a matrix, whose gradient is deterministic on a GPU too."""
    return functional.adaptive_avg_pool1d(torch.eye(channels, dtype=torch.float32), width).to(device, dtype)
