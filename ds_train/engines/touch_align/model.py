"""The model that trains, and its first values. The frozen text tower is in `captions`."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ds_train.engines.touch_align.config import TouchAlignRecipe
from ds_train.engines.touch_align.networks.decoder import Decoder
from ds_train.engines.touch_align.networks.towers import Layer, TouchTower, VisionTower

# The contrastive logits' scale, which is the inverse of the temperature.
FIRST_SCALE = 1 / 0.07
MAX_SCALE = 100


def unit(features: Tensor) -> Tensor:
    """Scale [..., width] features to unit length, in fp32."""
    return functional.normalize(features.float(), dim=-1)


class TouchAlign(nn.Module):
    """The touch tower, with whichever of the decoder, vision tower and matching head the objective trains.

    Args:
        recipe: The run's recipe.
        vision: The `CLIPVisionConfig` of both towers.
        embedding: The width of the space that they project into.
        sensors: The number of rows in the sensor table.
    """

    def __init__(self, recipe: TouchAlignRecipe, vision: Any, embedding: int, sensors: int) -> None:
        super().__init__()
        config = recipe.model
        patch = vision.patch_size
        self.touch = TouchTower(vision, embedding, sensors)
        if recipe.objective.mae:
            self.decoder = Decoder(config.decoder, embedding, vision.image_size // patch, patch)
        if recipe.aligns:
            self.vision = VisionTower(vision, embedding, config.lora_rank, config.lora_alpha)
            self.log_scale = nn.Parameter(torch.empty(1))
            self.matcher = nn.Linear(embedding, 1)

    def blocks(self) -> list[nn.Module]:
        """List the transformer layers, to recompute or compile one at a time."""
        return [module for module in self.modules() if isinstance(module, Layer)]

    def forward(
        self,
        patches: Tensor,
        sensors: Tensor,
        *,
        triplets: bool = False,
        aligned: Tensor | None = None,
        photos: Tensor | None = None,
        kept: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """Match triplets, or else embed touches and photos, reconstruct touches, or both.

        Args:
            patches: The touches as [count, patches, frames, values], from `patchify`.
            sensors: [count], rows of the sensor table.
            triplets: Whether the touches are all anchors, then all positives, then all negatives.
            aligned: The indices of the touches to embed.
            photos: [photos, patches, 1, values], which go with `aligned`.
            kept: [count, visible patches], the indices of those that the masked pass sees.

        Returns:
            For triplets, `matches`: logits as [2, count / 3]. With `aligned`, the unit embeddings `touch` and
            `vision`, and their `scale`. With `kept`, `pixels` in the shape of `patches`.
        """
        if triplets:
            anchors, positives, negatives = unit(self.touch(patches, sensors)).chunk(3)
            products = anchors * torch.stack([positives, negatives])
            return {"matches": self.matcher(products.to(self.log_scale.dtype))[..., 0].float()}
        outputs = {}
        if aligned is not None:
            outputs["touch"] = unit(self.touch(patches[aligned], sensors[aligned]))
            outputs["vision"] = unit(self.vision(photos))
            outputs["scale"] = self.log_scale.float()[0].clamp(max=math.log(MAX_SCALE)).exp()
        if kept is not None:
            encoded = self.touch(patches, sensors, kept, every_token=True)
            outputs["pixels"] = self.decoder(encoded, kept, is_clip=patches.shape[2] > 1).float()
        return outputs


def initialize(name: str, tensor: Tensor, generator: torch.Generator) -> None:
    """Give a parameter that no file supplies its first value, in place."""
    if name == "log_scale":
        tensor.fill_(math.log(FIRST_SCALE))
    elif name.endswith(("bias", "lora_up.weight")):
        tensor.zero_()
    elif name.endswith("kernel"):
        # Without CLIP's weights, a gel's flat colour would drown the imprint, so filters start blind to it.
        tensor.normal_(0.0, 2.5 * tensor[0].numel() ** -0.5, generator=generator)
        tensor.sub_(tensor.mean((-2, -1), keepdim=True))
    elif name.endswith("positions"):
        tensor.normal_(0.0, 0.5, generator=generator)
    elif name.endswith(("token", "sensors", "embedding.weight")):
        tensor.normal_(0.0, 0.02, generator=generator)
    elif tensor.ndim == 1:
        tensor.fill_(1.0)
    else:
        tensor.normal_(0.0, (3 * tensor[0].numel()) ** -0.5, generator=generator)
