"""From a tile to its corners' tokens, and to scores for which corner follows which."""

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
from ds_train.engines.polygon.decoder import CornerDecoder
from ds_train.engines.polygon.scorer import PairScorer
from ds_train.engines.polygon.sequences import Coding


class Output(NamedTuple):
    # [tiles, tokens, vocabulary]
    logits: Tensor
    # [tiles, slots, slots], and the score of having no partner.
    scores: Tensor
    dustbin: Tensor
    # For each scorer's `absorb`.
    moments: Tensor


class PolygonNet(nn.Module):
    def __init__(self, config: Model, encoder: dict[str, Any], coding: Coding) -> None:
        super().__init__()
        self.coding, self.width, self.normalizes = coding, config.width, config.encoder.normalize
        arguments: Any = encoder | {"image_size": coding.size, "attn_implementation": "sdpa"}
        with no_init_weights():
            self.encoder = ViTModel(ViTConfig(**arguments), add_pooling_layer=False)
        self.decoder = CornerDecoder(config, coding, (coding.size // encoder["patch_size"]) ** 2)
        self.scorers = nn.ModuleList(PairScorer(config.width) for _ in range(2))
        self.dustbin = nn.Parameter(torch.empty(1))

    def forward(self, pixels: Tensor, tokens: Tensor) -> Output:
        """`tokens` are whole sequences. The decoder reads all but the last."""
        hidden = self.decoder(tokens[:, :-1], self.look(pixels))
        logits, (scores, moments) = self.decoder.output(hidden), self.score(hidden)
        return Output(logits, scores, self.dustbin.float().clone(), moments)

    def look(self, pixels: Tensor) -> Tensor:
        """[tiles, patches, width], from [tiles, size, size, 3] in uint8, or already scaled."""
        if pixels.dtype == torch.uint8:
            pixels = normalize(pixels) if self.normalizes else pixels / 255
        patches = self.encoder(pixels.permute(0, 3, 1, 2).to(self.dustbin.dtype)).last_hidden_state[:, 1:]
        return patches @ _averaging(patches.shape[-1], self.width, patches.device, patches.dtype)

    def score(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        slots = hidden[:, 1:].unflatten(1, (-1, 2)).mean(dim=2)
        (forwards, backwards), moments = zip(*(scorer(slots) for scorer in self.scorers), strict=True)
        return forwards.float() + backwards.mT, torch.stack(moments)

    def trace(self, pixels: Tensor) -> list[list[Ring]]:
        """Each tile's rings, in its pixels."""
        features = self.look(pixels)
        tokens = self.decoder.generate(features)
        scores = self.score(self.decoder(tokens[:, :-1], features))[0].cpu().numpy()
        successors = (linear_sum_assignment(np.nan_to_num(one), maximize=True)[1] for one in scores)
        return list(map(self.coding.rings, tokens.cpu().numpy(), successors))

    def blocks(self) -> Iterator[nn.Module]:
        yield from (*self.encoder.layers, *self.decoder.layers, *self.scorers)


@lru_cache(maxsize=8)
def _averaging(channels: int, width: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Adaptive average pooling as a matrix, whose gradient is deterministic on a GPU too."""
    return functional.adaptive_avg_pool1d(torch.eye(channels, dtype=torch.float32), width).to(device, dtype)
