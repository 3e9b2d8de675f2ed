"""The masked-image task has one engine for its tokenizer, and one for both phases of its generator."""

from ds_train.engines.masked_image.config import MaskedImageRecipe
from ds_train.engines.masked_image.generator_engine import GeneratorEngine
from ds_train.engines.masked_image.tokenizer_engine import TokenizerEngine
from ds_train.task import Engine


def engine_for(recipe: MaskedImageRecipe) -> type[Engine[MaskedImageRecipe]]:
    """Choose the engine by `objective.phase`."""
    return TokenizerEngine if recipe.objective.phase == "tokenizer" else GeneratorEngine


ENGINE = engine_for
