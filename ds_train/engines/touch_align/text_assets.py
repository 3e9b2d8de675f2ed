"""A stage 2 model carries its tokenizer and its frozen text tower, which stays outside ZeRO."""

import shutil
from contextlib import suppress
from pathlib import Path

from transformers.models.clip.tokenization_clip import CLIPTokenizer

from data_tools.errors import UserError
from ds_train.engines.touch_align import convert_weights, model
from ds_train.engines.touch_align.clip import KEY, ClipSizes
from ds_train.engines.touch_align.config import TouchAlignRecipe
from ds_train.frozen import Arrays, random_arrays, save_arrays, shapes_of, stored_arrays
from ds_train.modeling.hub import find_file, pretrained_weights
from ds_train.task import Origins
from ds_train.tensors.stored import check_fit
from ds_train.toolkit.text import TOKENIZER, word_tokenizer

WEIGHTS = "text.safetensors"


def write(recipe: TouchAlignRecipe, origins: Origins, assets: Path) -> None:
    if origins.inherited and (origins.inherited / WEIGHTS).is_file():
        for name in (TOKENIZER, WEIGHTS):
            with suppress(FileNotFoundError):
                shutil.copyfile(origins.inherited / name, assets / name)
        return
    sizes, clip = ClipSizes(assets), recipe.model.clip
    if not origins.shapes_only:
        save_arrays(_weights(recipe, sizes, origins), assets / WEIGHTS)
    if not clip:
        word_tokenizer(origins.datasets, sizes.text.vocab_size).save(str(assets / TOKENIZER))
    elif found := find_file(KEY, clip, TOKENIZER, "vocab.json"):  # Token files need none.
        if found.name != TOKENIZER and not find_file(KEY, clip, "merges.txt"):
            raise UserError(f"{KEY}: {clip} has vocab.json, but no merges.txt")
        CLIPTokenizer.from_pretrained(found.parent).backend_tokenizer.save(str(assets / TOKENIZER))


def _weights(recipe: TouchAlignRecipe, sizes: ClipSizes, origins: Origins) -> Arrays:
    """From the published checkpoint if it has them, or else from CLIP."""
    shapes = shapes_of(sizes.text_tower)
    config, path, tensors = recipe.model, recipe.model.weights, {}
    if path and not recipe.init.weights:
        tensors = convert_weights.text_of(origins.open_model(path)[0])
    if not tensors and config.clip:
        path = pretrained_weights(KEY, config.clip)
        tensors = convert_weights.text_of(origins.open_model(path)[0])
    if tensors or config.clip:
        check_fit(path, tensors, shapes, f"{KEY} must name the CLIP that this model was made from.")
        return stored_arrays(tensors)
    return random_arrays(shapes, model.initialize, recipe.run.seed, "text")
