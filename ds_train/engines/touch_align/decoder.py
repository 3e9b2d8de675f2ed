"""The masked autoencoder's decoder."""

import torch
from torch import Tensor, nn
from transformers.models.clip.configuration_clip import CLIPVisionConfig

from data_tools.sources.touch.moments import CLIP_FRAMES
from ds_train.engines.touch_align import config
from ds_train.engines.touch_align.towers import SENSOR_TOKENS, Layer

_EPSILON = 1e-12


def fixed_positions(side: int, width: int, device: torch.device) -> Tensor:
    """For patches row by row: sines and cosines of the column, then of the row."""
    quarter = width // 4
    rates = 10_000 ** -(torch.arange(quarter, device=device) / quarter)
    angles = torch.arange(side, device=device)[:, None] * rates
    waves = torch.cat([angles.sin(), angles.cos()], dim=1)
    return torch.cat([waves.repeat(side, 1), waves.repeat_interleave(side, dim=0)], dim=1)


class Decoder(nn.Module):
    def __init__(self, sizes: config.Decoder, embedding: int, side: int, patch: int) -> None:
        super().__init__()
        self.side, self.values, width = side, 3 * patch**2, sizes.width
        layer = CLIPVisionConfig(
            hidden_size=width,
            num_attention_heads=sizes.heads,
            intermediate_size=4 * width,
            hidden_act="gelu",
            layer_norm_eps=_EPSILON,
            attn_implementation="sdpa",
        )
        self.entry = nn.Linear(embedding, width)
        self.mask_token = nn.Parameter(torch.empty(width))
        self.layers = nn.ModuleList(Layer(layer) for _ in range(sizes.layers))
        self.output_norm = nn.LayerNorm(width, _EPSILON)
        self.still_head = nn.Linear(width, self.values)
        self.clip_head = nn.Linear(width, CLIP_FRAMES * self.values)

    def forward(self, encoded: Tensor, kept: Tensor, is_clip: bool) -> Tensor:
        """Every patch's pixels, laid out as `patchify` does."""
        front, seen = self.entry(encoded).tensor_split([1 + SENSOR_TOKENS], dim=1)
        count, _, width = seen.shape
        patches = self.mask_token.expand(count, self.side**2, -1).scatter(
            1, kept[..., None].expand_as(seen), seen
        )
        hidden = torch.cat([front, patches + fixed_positions(self.side, width, seen.device).to(seen)], dim=1)
        for layer in self.layers:
            hidden = layer(hidden)
        head = self.clip_head if is_clip else self.still_head
        return head(self.output_norm(hidden[:, front.shape[1] :])).unflatten(2, (-1, self.values))
