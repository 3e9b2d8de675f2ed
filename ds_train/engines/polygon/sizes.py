"""The sizes that pretrained files decide: found once, then kept with the run."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from data_tools.errors import UserError
from data_tools.util.files import read_settings
from ds_train.engines.polygon import convert_weights
from ds_train.engines.polygon.config import PolygonRecipe
from ds_train.modeling.hub import pretrained_config
from ds_train.task import Origins, own_asset

KEY = "model.encoder.pretrained"
_FILE, _SLOTS = "polygon.json", 192


class Sizes(NamedTuple):
    # The arguments of a ViTConfig.
    encoder: dict[str, Any]
    slots: int

    @classmethod
    def read(cls, assets: Path) -> "Sizes":
        stored = read_settings(own_asset(assets, _FILE, "polygon"))
        return cls({key: stored["encoder"][key] for key in _vit(0, 0, 0, 0)}, stored["slots"])


def write_sizes(recipe: PolygonRecipe, origins: Origins, folder: Path) -> None:
    model, own = recipe.model, recipe.model.encoder
    encoder, slots = _vit(own.width, own.layers, own.heads, own.patch), _SLOTS
    if origins.inherited:
        encoder, slots = Sizes.read(origins.inherited)
    elif model.weights:
        slots = convert_weights.slots_in(origins.open_model(model.weights)[0]) or slots
    elif own.pretrained:
        stored = read_settings(pretrained_config(KEY, own.pretrained, "ViT", "vit"))
        encoder = {key: stored.get(key, usual) for key, usual in encoder.items()}
    if recipe.inputs.size % encoder["patch_size"]:
        raise UserError(f"inputs.size must be a multiple of the encoder's patch, {encoder['patch_size']}")
    (folder / _FILE).write_text(json.dumps(Sizes(encoder, model.slots or slots)._asdict(), indent=1) + "\n")


def _vit(width: int, layers: int, heads: int, patch: int) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "intermediate_size": 4 * width,
        "patch_size": patch,
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-6,
        "qkv_bias": True,
    }
