"""A generator carries its frozen tokenizer, so that every checkpoint and export can sample on its own."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import xxhash
from safetensors.numpy import load_file

from data_tools.errors import UserError
from data_tools.util.files import read_settings
from ds_train.engines.masked_image import convert_weights, tokenizer
from ds_train.engines.masked_image.config import Inputs, MaskedImageRecipe, TokenizerSizes
from ds_train.engines.masked_image.scales import Scales
from ds_train.frozen import Arrays, random_arrays, save_arrays, shapes_of, stored_arrays
from ds_train.task import Origins
from ds_train.tensors.stored import Shapes, check_fit

log = logging.getLogger(__name__)

DESCRIPTION, WEIGHTS = "tokenizer.json", "tokenizer.safetensors"


def describe(assets: Path, sizes: TokenizerSizes, inputs: Inputs, fingerprint: str | None = None) -> None:
    if inputs.size != sizes.stride * inputs.sides[-1]:
        raise UserError(
            f"this tokenizer gives one cell per {sizes.stride} pixels, so inputs.scales ending in "
            f"{inputs.sides[-1]} needs inputs.size={sizes.stride * inputs.sides[-1]}, not {inputs.size}"
        )
    (assets / DESCRIPTION).write_text(json.dumps({"sizes": sizes.model_dump(), "fingerprint": fingerprint}))


def read_sizes(assets: Path) -> TokenizerSizes:
    if not (assets / DESCRIPTION).is_file() or "sizes" not in (found := read_settings(assets / DESCRIPTION)):
        raise UserError(f"{assets.parent}: is not a masked-image model")
    return TokenizerSizes(**found["sizes"])


def read_fingerprint(assets: Path) -> str:
    return read_settings(assets / DESCRIPTION)["fingerprint"]


def write_frozen_tokenizer(recipe: MaskedImageRecipe, origins: Origins, assets: Path) -> None:
    if origins.shapes_only:
        path = recipe.tokenizer.weights
        source = origins.inherited or (origins.open_model(path)[1] if path and path.is_dir() else None)
        describe(assets, read_sizes(source) if source else recipe.tokenizer.sizes, recipe.inputs)
        return
    sizes, arrays = _choose(recipe, origins)
    describe(assets, sizes, recipe.inputs, _fingerprint(arrays))
    save_arrays(arrays, assets / WEIGHTS)


def _choose(recipe: MaskedImageRecipe, origins: Origins) -> tuple[TokenizerSizes, Arrays]:
    path, inherited = recipe.tokenizer.weights, origins.inherited
    if inherited:
        sizes = read_sizes(inherited)
        if not (inherited / WEIGHTS).is_file():
            raise UserError(
                f"{recipe.init.weights}: is a tokenizer; pass it as tokenizer.weights, not init.weights"
            )
        if not (path and path.exists()):
            return sizes, load_file(inherited / WEIGHTS)
    if not path:
        log.warning("tokenizer.weights is not set, so the tokenizer is random and samples will be noise")
        sizes = recipe.tokenizer.sizes
        return sizes, random_arrays(_shapes(sizes), tokenizer.initialize, "tokenizer")
    sizes, arrays = _open(path, recipe.tokenizer.sizes, origins)
    if inherited and _fingerprint(arrays) != read_fingerprint(inherited):
        raise UserError(
            f"{path}: is not the tokenizer that {recipe.init.weights} was trained with; "
            "set tokenizer.weights=null to keep that one"
        )
    return sizes, arrays


def _open(path: Path, sizes: TokenizerSizes, origins: Origins) -> tuple[TokenizerSizes, Arrays]:
    """A run or export brings its own sizes."""
    if not path.exists():
        raise UserError(
            f"{path}: no such tokenizer. Point tokenizer.weights at the published VQVAE, or at a run of "
            "masked-image/tokenizer"
        )
    tensors, assets = origins.open_model(path)
    sizes = read_sizes(assets) if assets else sizes
    if assets and (assets / WEIGHTS).is_file():
        return sizes, load_file(assets / WEIGHTS)
    tensors = convert_weights.from_vqvae(tensors)
    check_fit(
        path, tensors, _shapes(sizes), "tokenizer.weights must be a VQVAE with the recipe's tokenizer sizes."
    )
    return sizes, stored_arrays(tensors)


def _shapes(sizes: TokenizerSizes) -> Shapes:
    return shapes_of(lambda: tokenizer.Vqvae(sizes, Scales([1])))


def _fingerprint(arrays: Mapping[str, np.ndarray]) -> str:
    """Of what decides the tokens, so another decoder suits the same generator and cache."""
    digest = xxhash.xxh3_64()
    for name in sorted(arrays):
        if not name.startswith(("decoder.", "quantizer.usage")):
            digest.update(arrays[name].tobytes())
    return digest.hexdigest()
