"""Save the sizes that pretrained files decide, so that a run's checkpoints open without those files."""

from pathlib import Path
from typing import Any, NamedTuple

from data_tools.errors import UserError
from ds_train.engines.polygon import convert_weights
from ds_train.engines.polygon.config import Encoder, PolygonRecipe
from ds_train.task import Origins
from ds_train.toolkit.sizes import pretrained_sizes, read_sizes, save_sizes, transformer_sizes

ENCODER_KEY = "model.encoder.pretrained"
_FILE = "polygon.json"
_DEFAULT_SLOTS = 192


class Sizes(NamedTuple):
    """The model's sizes that may come from a file instead of the recipe."""

    # The arguments of a ViTConfig.
    encoder: dict[str, Any]
    # The most corners in a tile.
    slots: int

    @classmethod
    def read(cls, assets: Path) -> "Sizes":
        """Read the sizes from a run's assets."""
        stored = read_sizes(assets, _FILE, "polygon")
        return cls({key: stored["encoder"][key] for key in _vit_arguments(Encoder())}, stored["slots"])


def write_sizes(recipe: PolygonRecipe, origins: Origins, folder: Path) -> None:
    """Choose a new run's sizes, from the weights that it starts with or else the recipe, and save them."""
    model = recipe.model
    encoder = _vit_arguments(model.encoder)
    slots = None
    if origins.inherited:
        encoder, slots = Sizes.read(origins.inherited)
    elif model.weights:
        slots = convert_weights.slots_in(origins.open_model(model.weights)[0])
    elif model.encoder.pretrained:
        stored = pretrained_sizes(ENCODER_KEY, model.encoder.pretrained, "ViT", "vit")
        encoder = {key: stored.get(key, default) for key, default in encoder.items()}
    if recipe.inputs.size % encoder["patch_size"]:
        raise UserError(f"inputs.size must be a multiple of the encoder's patch, {encoder['patch_size']}")
    save_sizes(folder, _FILE, Sizes(encoder, model.slots or slots or _DEFAULT_SLOTS)._asdict())


def _vit_arguments(encoder: Encoder) -> dict[str, Any]:
    """Return the ViTConfig arguments that are saved. No others are ever read from a file."""
    return transformer_sizes(encoder) | {
        "patch_size": encoder.patch,
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-6,
        "qkv_bias": True,
    }
