"""The masked autoencoder's decoder."""

import torch
from torch import Tensor, nn
from transformers.models.clip.configuration_clip import CLIPVisionConfig

from data_tools.sources.touch.moments import CLIP_FRAMES
from ds_train.engines.touch_align import config
from ds_train.engines.touch_align.networks.towers import SENSOR_TOKENS, Layer

_EPSILON = 1e-12


def fixed_positions(side: int, width: int, device: torch.device) -> Tensor:
    """Compute [side², width] position embeddings: sines and cosines of each patch's column, then row."""
    quarter = width // 4
    rates = 10_000 ** -(torch.arange(quarter, device=device) / quarter)
    angles = torch.arange(side, device=device)[:, None] * rates
    waves = torch.cat([angles.sin(), angles.cos()], dim=1)
    return torch.cat([waves.repeat(side, 1), waves.repeat_interleave(side, dim=0)], dim=1)


class Decoder(nn.Module):
    """Predicts the pixels of every patch from the encodings of the visible ones.

    Args:
        sizes: The recipe's `model.decoder`.
        embedding: The width of the touch tower's output.
        side: The number of patches along an image's side.
        patch: The side of a patch, in pixels.
    """

    def __init__(self, sizes: config.Decoder, embedding: int, side: int, patch: int) -> None:
        super().__init__()
        self.side = side
        self.patch_values = 3 * patch**2
        width = sizes.width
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
        self.still_head = nn.Linear(width, self.patch_values)
        self.clip_head = nn.Linear(width, CLIP_FRAMES * self.patch_values)

    def forward(self, encoded: Tensor, kept: Tensor, *, is_clip: bool) -> Tensor:
        """Reconstruct a still, or a clip and its next frame.

        Args:
            encoded: [count, tokens, embedding]: the class token, the sensor's tokens and the visible patches.
            kept: [count, visible patches], the index of each.
            is_clip: Whether to predict four frames or one.

        Returns:
            [count, patches, frames, values], laid out as by `patchify`.
        """
        prefix, visible = self.entry(encoded).tensor_split([1 + SENSOR_TOKENS], dim=1)
        count, _, width = visible.shape
        patches = self.mask_token.expand(count, self.side**2, -1).scatter(
            1, kept[..., None].expand_as(visible), visible
        )
        hidden = torch.cat(
            [prefix, patches + fixed_positions(self.side, width, visible.device).to(visible)], dim=1
        )
        for layer in self.layers:
            hidden = layer(hidden)
        head = self.clip_head if is_clip else self.still_head
        return head(self.output_norm(hidden[:, prefix.shape[1] :])).unflatten(2, (-1, self.patch_values))
