"""CLIP's vision transformer, as the touch encoder and as the photo encoder."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.models.clip.modeling_clip import CLIPEncoderLayer

SEEN_FRAMES, SENSOR_TOKENS = 3, 5


def patchify(frames: Tensor, patch: int) -> Tensor:
    """[count, frame, colour, height, width] to [count, patch, frame, values by row, column and colour]."""
    cells = frames.unflatten(4, (-1, patch)).unflatten(3, (-1, patch))
    return cells.permute(0, 3, 5, 1, 4, 6, 2).flatten(4).flatten(1, 2)


def at_places(tokens: Tensor, places: Tensor) -> Tensor:
    """For each sample, the tokens at its own places."""
    return tokens[torch.arange(len(tokens), device=places.device)[:, None], places]


class Layer(CLIPEncoderLayer):
    def forward(self, hidden: Tensor, class_only: bool = False) -> Tensor:
        """Where only the class token will be read, the others need no queries and no MLP."""
        if not class_only:
            return super().forward(hidden, None)
        attention, normed = self.self_attn, self.layer_norm1(hidden)
        projected = attention.q_proj(normed[:, :1]), attention.k_proj(normed), attention.v_proj(normed)
        heads = (part.unflatten(2, (attention.num_heads, -1)).transpose(1, 2) for part in projected)
        attended = functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        first = hidden[:, :1] + attention.out_proj(attended)
        return first + self.mlp(self.layer_norm2(first))


class LowRankLinear(nn.Linear):
    """A frozen layer with a trained low-rank correction (LoRA)."""

    def __init__(self, width: int, rank: int, alpha: float) -> None:
        super().__init__(width, width)
        self.requires_grad_(False)
        self.lora_down, self.lora_up = nn.Linear(width, rank, bias=False), nn.Linear(rank, width, bias=False)
        self.strength = alpha / rank

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) + self.lora_up(self.strength * self.lora_down(input))


class Tower(nn.Module):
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
        """The class token and the patches' tokens. A still is equal frames, so their kernels add up."""
        kernel = self.kernel if patches.shape[2] > 1 else self.kernel.sum(1, keepdim=True)
        chosen = patches if kept is None else at_places(patches, kept)
        tokens = functional.linear(
            chosen.flatten(2).to(kernel.dtype), kernel.permute(0, 1, 3, 4, 2).flatten(1)
        )
        first = (self.class_token + self.positions[0]).expand(len(patches), 1, -1)
        places = self.positions[1:]
        return first, tokens + (places if kept is None else functional.embedding(kept, places))

    def encode(self, tokens: Tensor, every_token: bool) -> Tensor:
        """The class token's features, or every token's, which skip the last norm."""
        hidden = self.input_norm(tokens)
        for number, layer in enumerate(self.layers, 1):
            hidden = layer(hidden, not every_token and number == len(self.layers))
        return self.projection(hidden if every_token else self.output_norm(hidden[:, 0]))


class TouchTower(Tower):
    def __init__(self, config: Any, embedding: int, sensors: int) -> None:
        super().__init__(config, embedding, SEEN_FRAMES)
        self.sensors = nn.Parameter(torch.empty(sensors, SENSOR_TOKENS, config.hidden_size))

    def forward(
        self, patches: Tensor, sensors: Tensor, kept: Tensor | None = None, every_token: bool = False
    ) -> Tensor:
        first, rest = self.embed(patches[:, :, :SEEN_FRAMES], kept)
        return self.encode(
            torch.cat([first, self.sensors.index_select(0, sensors), rest], dim=1), every_token
        )


class VisionTower(Tower):
    def __init__(self, config: Any, embedding: int, rank: int, alpha: float) -> None:
        super().__init__(config, embedding, frames=1)
        self.layers.requires_grad_(False)
        for layer in self.layers:
            for name in ("k_proj", "v_proj", "q_proj", "out_proj"):
                setattr(layer.self_attn, name, LowRankLinear(config.hidden_size, rank, alpha))

    def forward(self, patches: Tensor) -> Tensor:
        return self.encode(torch.cat(self.embed(patches), dim=1), every_token=False)
