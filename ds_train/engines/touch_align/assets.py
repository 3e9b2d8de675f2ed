"""Save and read CLIP's sizes, and a stage 2 model's tokenizer and frozen text tower."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from transformers.models.clip.configuration_clip import CLIPConfig, CLIPTextConfig, CLIPVisionConfig
from transformers.models.clip.modeling_clip import CLIPTextModelWithProjection
from transformers.models.clip.tokenization_clip import CLIPTokenizer

from data_tools.errors import UserError
from ds_train.engines.touch_align import convert_weights, model
from ds_train.engines.touch_align.config import Model, TouchAlignRecipe
from ds_train.frozen import Arrays, random_arrays, save_arrays, shapes_of, stored_arrays
from ds_train.task import Origins
from ds_train.toolkit.sizes import pretrained_sizes, read_sizes, save_sizes, transformer_sizes
from ds_train.toolkit.text import TOKENIZER, bpe_tokenizer, word_tokenizer
from ds_train.toolkit.weight_files import check_fit, find_file, pretrained_weights

# The recipe key that names a pretrained CLIP.
KEY = "model.clip"
TEXT_WEIGHTS = "text.safetensors"
_SIZES_FILE = "clip.json"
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
    """CLIP's saved sizes, as transformers' configs.

    Attributes:
        embedding: The width of the space that all towers project into.
        vision: The config of the touch and vision towers.
        text: The config of the text tower.
        size: The side of an image, in pixels.
        patch: The side of a patch, in pixels.
    """

    def __init__(self, assets: Path) -> None:
        stored = read_sizes(assets, _SIZES_FILE, "touch-align")
        self.embedding: int = stored["embedding"]
        self.vision: Any = CLIPVisionConfig(**stored["vision"], attn_implementation="sdpa")
        # A caption is read at its last token, so the tower needs no special token's id.
        special_ids = {"bos_token_id": None, "eos_token_id": 2, "pad_token_id": None}
        self.text: Any = CLIPTextConfig(
            **stored["text"], **special_ids, projection_dim=self.embedding, attn_implementation="sdpa"
        )
        self.size: int = self.vision.image_size
        self.patch: int = self.vision.patch_size

    def text_tower(self) -> Any:
        """Build the text tower, without its weights."""
        tower = CLIPTextModelWithProjection(self.text)
        # No file has these, so they must be real even if the rest is built on the meta device.
        positions = torch.arange(self.text.max_position_embeddings, device="cpu")
        tower.text_model.embeddings.position_ids = positions[None]
        return tower


def write_sizes(config: Model, inherited: Path | None, assets: Path) -> None:
    """Save the sizes of the run that this one starts from, or else the pretrained CLIP's or the recipe's."""
    if inherited:
        sizes = read_sizes(inherited, _SIZES_FILE, "touch-align")
    elif config.clip:
        sizes = _sizes_of_pretrained(config.clip)
    else:
        sizes = _sizes_of_recipe(config)
    size, patch = sizes["vision"]["image_size"], sizes["vision"]["patch_size"]
    if size % patch or size < 2 * patch:
        raise UserError(f"a picture of {size} pixels must be two or more whole patches of {patch} across")
    save_sizes(assets, _SIZES_FILE, sizes)


def _sizes_of_pretrained(name: str) -> dict[str, Any]:
    """Take the sizes from a pretrained CLIP's config."""
    config = CLIPConfig(**pretrained_sizes(KEY, name, "whole CLIP", "clip"))
    return {
        "embedding": config.projection_dim,  # The towers' own can be stale.
        "vision": {key: getattr(config.vision_config, key) for key in _VISION_KEYS},
        "text": {key: getattr(config.text_config, key) for key in _TEXT_KEYS},
    }


def _sizes_of_recipe(config: Model) -> dict[str, Any]:
    """Size a CLIP that starts from scratch."""
    common = {"hidden_act": "gelu", "layer_norm_eps": 1e-5}
    vision = {"image_size": config.vision.size, "patch_size": config.vision.patch}
    text = {"vocab_size": config.text.vocabulary, "max_position_embeddings": 77}
    return {
        "embedding": config.embedding,
        "vision": transformer_sizes(config.vision) | common | vision,
        "text": transformer_sizes(config.text) | common | text,
    }


def write_text_tower(recipe: TouchAlignRecipe, origins: Origins, assets: Path) -> None:
    """Save the tokenizer and the frozen text tower, which stays outside ZeRO."""
    if origins.inherited and (origins.inherited / TEXT_WEIGHTS).is_file():
        for name in (TOKENIZER, TEXT_WEIGHTS):
            with suppress(FileNotFoundError):
                shutil.copyfile(origins.inherited / name, assets / name)
        return
    sizes = ClipSizes(assets)
    clip = recipe.model.clip
    if not origins.shapes_only:
        save_arrays(_text_weights(recipe, sizes, origins), assets / TEXT_WEIGHTS)
    if not clip:
        word_tokenizer(origins.datasets, sizes.text.vocab_size).save(str(assets / TOKENIZER))
        return
    vocabulary = find_file(KEY, clip, TOKENIZER, "vocab.json")
    if vocabulary:  # A CLIP without one can still read datasets that hold token ids.
        bpe_tokenizer(CLIPTokenizer, KEY, clip, vocabulary).save(str(assets / TOKENIZER))


def _text_weights(recipe: TouchAlignRecipe, sizes: ClipSizes, origins: Origins) -> Arrays:
    """Take the text tower from the published checkpoint, or else from CLIP, or else draw a random one."""
    shapes = shapes_of(sizes.text_tower)
    config = recipe.model
    path = config.weights
    tensors = {}
    if path and not recipe.init.weights:
        tensors = convert_weights.text_of(origins.open_model(path)[0])
    if not tensors and config.clip:
        path = pretrained_weights(KEY, config.clip)
        tensors = convert_weights.text_of(origins.open_model(path)[0])
    if tensors or config.clip:
        check_fit(path, tensors, shapes, f"{KEY} must name the CLIP that this model was made from.")
        return stored_arrays(tensors)
    return random_arrays(shapes, model.initialize, recipe.run.seed, "text")
