"""A generator carries its frozen tokenizer, so that every checkpoint and export can sample on its own."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
import xxhash
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from data_tools.errors import UserError
from data_tools.files import read_settings
from ds_train.engines.masked_image import published, tokenizer
from ds_train.engines.masked_image.config import Inputs, MaskedImageRecipe, TokenizerSizes
from ds_train.engines.masked_image.scales import Scales
from ds_train.seeds import derive_seed
from ds_train.task import Origins
from ds_train.tensors import Shapes, check_fit

log = logging.getLogger(__name__)

DESCRIPTION, WEIGHTS = "tokenizer.json", "tokenizer.safetensors"
Arrays = dict[str, np.ndarray]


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
    sizes, arrays = _choose(recipe, origins)
    describe(assets, sizes, recipe.inputs, _fingerprint(arrays))
    try:
        save_file(arrays, assets / WEIGHTS)
    except SafetensorError as error:
        raise UserError(f"{assets / WEIGHTS}: {error}") from None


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
        return recipe.tokenizer.sizes, _random(recipe.tokenizer.sizes)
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
    tensors = published.from_vqvae(tensors)
    check_fit(
        path, tensors, _shapes(sizes), "tokenizer.weights must be a VQVAE with the recipe's tokenizer sizes."
    )
    return sizes, {name: np.ascontiguousarray(tensor.whole(), np.float32) for name, tensor in tensors.items()}


def _random(sizes: TokenizerSizes) -> Arrays:
    tensors = {name: torch.empty(shape) for name, shape in _shapes(sizes).items()}
    for name, tensor in tensors.items():
        tokenizer.initialize(name, tensor, torch.Generator().manual_seed(derive_seed("tokenizer", name)))
    return {name: tensor.numpy() for name, tensor in tensors.items()}


def _shapes(sizes: TokenizerSizes) -> Shapes:
    with torch.device("meta"):
        model = tokenizer.Vqvae(sizes, Scales([1]))
    return {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}


def _fingerprint(arrays: Mapping[str, np.ndarray]) -> str:
    """Of what decides the tokens, so another decoder suits the same generator and cache."""
    digest = xxhash.xxh3_64()
    for name in sorted(arrays):
        if not name.startswith(("decoder.", "quantizer.usage")):
            digest.update(arrays[name].tobytes())
    return digest.hexdigest()
