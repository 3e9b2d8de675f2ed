"""CLIP's vision transformer, as the touch encoder and as the photo encoder."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.models.clip.modeling_clip import CLIPEncoderLayer

# The encoder sees three frames of a clip. The fourth is for the decoder to predict.
SEEN_FRAMES = 3
SENSOR_TOKENS = 5


def patchify(frames: Tensor, patch: int) -> Tensor:
    """Cut [count, frames, 3, height, width] into [count, patches, frames, values].

    A patch's values run by row, then column, then colour.
    """
    cells = frames.unflatten(4, (-1, patch)).unflatten(3, (-1, patch))
    return cells.permute(0, 3, 5, 1, 4, 6, 2).flatten(4).flatten(1, 2)


class Layer(CLIPEncoderLayer):
    """CLIP's encoder layer, with a shortcut for when only the class token will be read."""

    def forward(self, hidden: Tensor, *, class_only: bool = False) -> Tensor:
        """Transform [count, tokens, width]. With `class_only`, compute just the first token's output."""
        if not class_only:
            return super().forward(hidden, None)
        attention = self.self_attn
        normed = self.layer_norm1(hidden)
        projected = attention.q_proj(normed[:, :1]), attention.k_proj(normed), attention.v_proj(normed)
        heads = (part.unflatten(2, (attention.num_heads, -1)).transpose(1, 2) for part in projected)
        attended = functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        class_token = hidden[:, :1] + attention.out_proj(attended)
        return class_token + self.mlp(self.layer_norm2(class_token))


class LowRankLinear(nn.Linear):
    """A frozen layer with a trained low-rank correction (LoRA)."""

    def __init__(self, width: int, rank: int, alpha: float) -> None:
        super().__init__(width, width)
        self.requires_grad_(False)
        self.lora_down = nn.Linear(width, rank, bias=False)
        self.lora_up = nn.Linear(rank, width, bias=False)
        self.strength = alpha / rank

    def forward(self, input: Tensor) -> Tensor:
        """Transform [..., width], keeping its shape."""
        return super().forward(input) + self.lora_up(self.strength * self.lora_down(input))


class Tower(nn.Module):
    """A CLIP vision transformer whose patches span `frames` frames."""

    def __init__(self, config: Any, embedding: int, frames: int) -> None:
        super().__init__()
        width, patch = config.hidden_size, config.patch_size
        self.kernel = nn.Parameter(torch.empty(width, frames, 3, patch, patch))
        self.class_token = nn.Parameter(torch.empty(width))
        self.positions = nn.Parameter(torch.empty((config.image_size // patch) ** 2 + 1, width))
        self.input_norm, self.output_norm = (nn.LayerNorm(width, config.layer_norm_eps) for _ in range(2))
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.num_hidden_layers))
        self.projection = nn.Linear(width, embedding, bias=False)

    def embed(self, patches: Tensor, kept: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Embed patches, [count, patches, frames, values], or only those that `kept` indexes.

        A still stands for a clip of equal frames, so it takes the sum of the frames' kernels.

        Returns:
            The class token as [count, 1, width], and the patches' tokens as [count, patches, width].
        """
        kernel = self.kernel if patches.shape[2] > 1 else self.kernel.sum(1, keepdim=True)
        chosen = patches
        if kept is not None:
            chosen = patches[torch.arange(len(patches), device=kept.device)[:, None], kept]
        tokens = functional.linear(
            chosen.flatten(2).to(kernel.dtype), kernel.permute(0, 1, 3, 4, 2).flatten(1)
        )
        class_token = (self.class_token + self.positions[0]).expand(len(patches), 1, -1)
        positions = self.positions[1:]
        return class_token, tokens + (positions if kept is None else functional.embedding(kept, positions))

    def encode(self, tokens: Tensor, *, every_token: bool) -> Tensor:
        """Run the transformer on [count, tokens, width].

        Returns:
            The class token's features, [count, embedding]. With `every_token`, those of all, which skip
            the last norm, as [count, tokens, embedding].
        """
        hidden = self.input_norm(tokens)
        for number, layer in enumerate(self.layers, 1):
            hidden = layer(hidden, class_only=not every_token and number == len(self.layers))
        return self.projection(hidden if every_token else self.output_norm(hidden[:, 0]))


class TouchTower(Tower):
    """The touch encoder. Learned tokens tell it which sensor made the image."""

    def __init__(self, config: Any, embedding: int, sensors: int) -> None:
        super().__init__(config, embedding, SEEN_FRAMES)
        self.sensors = nn.Parameter(torch.empty(sensors, SENSOR_TOKENS, config.hidden_size))

    def forward(
        self, patches: Tensor, sensors: Tensor, kept: Tensor | None = None, *, every_token: bool = False
    ) -> Tensor:
        """Encode stills or clips.

        Args:
            patches: [count, patches, frames, values], from `patchify`.
            sensors: [count], rows of the sensor table.
            kept: [count, visible patches], the only ones to encode. By default it sees all.
            every_token: Whether to return every token's features, and not only the class token's.

        Returns:
            [count, embedding], or [count, tokens, embedding]. They are not normalised.
        """
        class_token, patch_tokens = self.embed(patches[:, :, :SEEN_FRAMES], kept)
        tokens = torch.cat([class_token, self.sensors.index_select(0, sensors), patch_tokens], dim=1)
        return self.encode(tokens, every_token=every_token)


class VisionTower(Tower):
    """The photo encoder. Its layers are frozen, with LoRA on their attention."""

    def __init__(self, config: Any, embedding: int, rank: int, alpha: float) -> None:
        super().__init__(config, embedding, frames=1)
        self.layers.requires_grad_(False)
        for layer in self.layers:
            for name in ("k_proj", "v_proj", "q_proj", "out_proj"):
                setattr(layer.self_attn, name, LowRankLinear(config.hidden_size, rank, alpha))

    def forward(self, patches: Tensor) -> Tensor:
        """Encode photos, [count, patches, 1, values], as [count, embedding]."""
        return self.encode(torch.cat(self.embed(patches), dim=1), every_token=False)
