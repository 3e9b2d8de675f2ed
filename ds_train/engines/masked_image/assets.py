"""Choose a run's tokenizer, and save it among the assets, so that every checkpoint and export can sample."""

import logging
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import xxhash
from safetensors.numpy import load_file

from data_tools.errors import UserError
from ds_train.engines.masked_image import convert_weights
from ds_train.engines.masked_image.config import Inputs, MaskedImageRecipe, TokenizerSizes
from ds_train.engines.masked_image.networks.vqvae import Vqvae, initialize_vqvae
from ds_train.engines.masked_image.scales import Scales
from ds_train.frozen import Arrays, random_arrays, save_arrays, shapes_of, stored_arrays
from ds_train.task import Origins
from ds_train.toolkit.sizes import read_sizes, save_sizes
from ds_train.toolkit.weight_files import Shapes, check_fit

log = logging.getLogger(__name__)

DESCRIPTION = "tokenizer.json"
WEIGHTS = "tokenizer.safetensors"


def write_description(
    assets: Path, sizes: TokenizerSizes, inputs: Inputs, fingerprint: str | None = None
) -> None:
    """Save the tokenizer's sizes and fingerprint, after checking that they suit `inputs`."""
    if inputs.size != sizes.stride * inputs.sides[-1]:
        raise UserError(
            f"this tokenizer gives one cell per {sizes.stride} pixels, so inputs.scales ending in "
            f"{inputs.sides[-1]} needs inputs.size={sizes.stride * inputs.sides[-1]}, not {inputs.size}"
        )
    save_sizes(assets, DESCRIPTION, {"sizes": sizes.model_dump(), "fingerprint": fingerprint})


def tokenizer_sizes(assets: Path) -> TokenizerSizes:
    """Read the tokenizer's sizes from the assets of a generator or a tokenizer."""
    description = read_sizes(assets, DESCRIPTION, "masked-image")
    if "sizes" not in description:  # A text task's tokenizer has the same file name.
        raise UserError(f"{assets.parent}: is not a masked-image model")
    return TokenizerSizes(**description["sizes"])


def read_fingerprint(assets: Path) -> str:
    """Read the fingerprint of a generator's frozen tokenizer."""
    return read_sizes(assets, DESCRIPTION, "masked-image")["fingerprint"]


def write_frozen_tokenizer(recipe: MaskedImageRecipe, origins: Origins, assets: Path) -> None:
    """Save a new generator's tokenizer. For `ds-train plan`, save only its sizes."""
    if origins.shapes_only:
        path = recipe.tokenizer.weights
        source = origins.inherited
        if not source and path and path.is_dir():
            _, source = origins.open_model(path)
        write_description(
            assets, tokenizer_sizes(source) if source else recipe.tokenizer.sizes, recipe.inputs
        )
        return
    sizes, arrays = _choose_tokenizer(recipe, origins)
    write_description(assets, sizes, recipe.inputs, _fingerprint(arrays))
    save_arrays(arrays, assets / WEIGHTS)


def _choose_tokenizer(recipe: MaskedImageRecipe, origins: Origins) -> tuple[TokenizerSizes, Arrays]:
    """Return the tokenizer of `tokenizer.weights`, else of `init.weights`, else a random one."""
    path = recipe.tokenizer.weights
    inherited = origins.inherited
    if inherited:
        sizes = tokenizer_sizes(inherited)
        if not (inherited / WEIGHTS).is_file():
            raise UserError(
                f"{recipe.init.weights}: is a tokenizer; pass it as tokenizer.weights, not init.weights"
            )
        if not (path and path.exists()):
            return sizes, load_file(inherited / WEIGHTS)
    if not path:
        log.warning("tokenizer.weights is not set, so the tokenizer is random and samples will be noise")
        sizes = recipe.tokenizer.sizes
        return sizes, random_arrays(_shapes(sizes), initialize_vqvae, "tokenizer")
    sizes, arrays = _open_tokenizer(path, recipe.tokenizer.sizes, origins)
    if inherited and _fingerprint(arrays) != read_fingerprint(inherited):
        raise UserError(
            f"{path}: is not the tokenizer that {recipe.init.weights} was trained with; "
            "set tokenizer.weights=null to keep that one"
        )
    return sizes, arrays


def _open_tokenizer(path: Path, sizes: TokenizerSizes, origins: Origins) -> tuple[TokenizerSizes, Arrays]:
    """Read a tokenizer's sizes and weights. `sizes` serves for a file that has none of its own."""
    if not path.exists():
        raise UserError(
            f"{path}: no such tokenizer. Point tokenizer.weights at the published VQVAE, or at a run of "
            "masked-image/tokenizer"
        )
    tensors, assets = origins.open_model(path)
    sizes = tokenizer_sizes(assets) if assets else sizes
    if assets and (assets / WEIGHTS).is_file():
        return sizes, load_file(assets / WEIGHTS)
    tensors = convert_weights.from_vqvae(tensors)
    check_fit(
        path, tensors, _shapes(sizes), "tokenizer.weights must be a VQVAE with the recipe's tokenizer sizes."
    )
    return sizes, stored_arrays(tensors)


def _shapes(sizes: TokenizerSizes) -> Shapes:
    return shapes_of(lambda: Vqvae(sizes, Scales([1])))


def _fingerprint(arrays: Mapping[str, np.ndarray]) -> str:
    """Hash the weights that decide the tokens, so that a cache also suits another decoder."""
    digest = xxhash.xxh3_64()
    for name in sorted(arrays):
        if not name.startswith(("decoder.", "quantizer.usage")):
            digest.update(arrays[name].tobytes())
    return digest.hexdigest()
