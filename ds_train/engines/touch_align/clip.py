"""CLIP's sizes: taken once from a checkpoint or from the recipe, and then kept with the run."""

import json
from pathlib import Path
from typing import Any

import torch
from transformers.models.clip.configuration_clip import CLIPConfig, CLIPTextConfig, CLIPVisionConfig
from transformers.models.clip.modeling_clip import CLIPTextModelWithProjection

from data_tools.errors import UserError
from data_tools.util.files import read_settings
from ds_train.engines.touch_align.config import Model, Tower
from ds_train.modeling.hub import pretrained_config
from ds_train.task import own_asset

KEY, _FILE = "model.clip", "clip.json"
_LAYER_KEYS = (
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "intermediate_size",
    "hidden_act",
    "layer_norm_eps",
)
_VISION_KEYS = (*_LAYER_KEYS, "image_size", "patch_size")
_TEXT_KEYS = (*_LAYER_KEYS, "vocab_size", "max_position_embeddings")


class ClipSizes:
    def __init__(self, assets: Path) -> None:
        stored = _read(assets)
        self.embedding: int = stored["embedding"]
        self.vision: Any = CLIPVisionConfig(**stored["vision"], attn_implementation="sdpa")
        ends = {
            "bos_token_id": None,
            "eos_token_id": 2,
            "pad_token_id": None,
        }  # It is read at its last token.
        self.text: Any = CLIPTextConfig(
            **stored["text"], **ends, projection_dim=self.embedding, attn_implementation="sdpa"
        )
        self.size: int = self.vision.image_size
        self.patch: int = self.vision.patch_size

    def text_tower(self) -> Any:
        tower = CLIPTextModelWithProjection(self.text)
        # No file has these, so they must be real even if the rest is built on the meta device.
        positions = torch.arange(self.text.max_position_embeddings, device="cpu")
        tower.text_model.embeddings.position_ids = positions[None]
        return tower


def write_sizes(model: Model, inherited: Path | None, assets: Path) -> None:
    sizes = _read(inherited) if inherited else _of_checkpoint(model.clip) if model.clip else _of_recipe(model)
    size, patch = sizes["vision"]["image_size"], sizes["vision"]["patch_size"]
    if size % patch or size < 2 * patch:
        raise UserError(f"a picture of {size} pixels must be two or more whole patches of {patch} across")
    (assets / _FILE).write_text(json.dumps(sizes, indent=1) + "\n")


def _read(assets: Path) -> dict[str, Any]:
    return read_settings(own_asset(assets, _FILE, "touch-align"))


def _of_checkpoint(name: str) -> dict[str, Any]:
    config = CLIPConfig(**read_settings(pretrained_config(KEY, name, "whole CLIP", "clip")))
    return {
        "embedding": config.projection_dim,  # The towers' own can be stale.
        "vision": {key: getattr(config.vision_config, key) for key in _VISION_KEYS},
        "text": {key: getattr(config.text_config, key) for key in _TEXT_KEYS},
    }


def _of_recipe(model: Model) -> dict[str, Any]:
    def layers(tower: Tower) -> tuple[Any, ...]:
        return tower.width, tower.layers, tower.heads, 4 * tower.width, "gelu", 1e-5

    return {
        "embedding": model.embedding,
        "vision": dict(
            zip(_VISION_KEYS, (*layers(model.vision), model.vision.size, model.vision.patch), strict=True)
        ),
        "text": dict(zip(_TEXT_KEYS, (*layers(model.text), model.text.vocabulary, 77), strict=True)),
    }
