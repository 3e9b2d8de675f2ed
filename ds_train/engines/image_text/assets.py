"""Save what a dual encoder needs besides its weights: its config, tokenizer and image processor."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import transformers

from data_tools.errors import UserError
from data_tools.reader import Dataset
from ds_train import pretrained
from ds_train.engines.image_text.config import ImageTextRecipe
from ds_train.task import Origins, own_asset
from ds_train.toolkit.sizes import transformer_sizes
from ds_train.toolkit.text import word_tokenizer


def write_model_assets(recipe: ImageTextRecipe, origins: Origins, folder: Path) -> None:
    """Save those of the run that `init.weights` names, or else of `model`, or else of a new model."""
    if origins.inherited:
        own_asset(origins.inherited, "config.json", "image-text")
        shutil.copytree(origins.inherited, folder, dirs_exist_ok=True)
    elif recipe.model:
        pretrained.write_config("model", recipe.model, folder)
    elif origins.datasets:
        _write_new_model(recipe, origins.datasets, folder)
    else:
        raise UserError("this recipe takes its vocabulary from the data: pass data.train=DATASET")


def _write_new_model(recipe: ImageTextRecipe, datasets: Sequence[Dataset], folder: Path) -> None:
    """Describe a SigLIP for the sigmoid loss, and otherwise a CLIP. Its tokens are the commonest words."""
    size = recipe.size
    words = word_tokenizer(datasets, size.vocabulary, reserved=["<pad>"])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", unk_token="<unknown>", model_input_names=["input_ids"]
    ).save_pretrained(folder)

    vision = transformer_sizes(size) | {"image_size": size.image, "patch_size": size.patch}
    text = transformer_sizes(size) | {
        "vocab_size": size.vocabulary,
        "max_position_embeddings": recipe.inputs.max_tokens,
        "pad_token_id": words.token_to_id("<pad>"),
        "bos_token_id": size.vocabulary - 2,
        "eos_token_id": size.vocabulary - 1,
    }
    square = {"height": size.image, "width": size.image}
    if recipe.objective.loss == "sigmoid":
        config = transformers.SiglipConfig(text_config=text, vision_config=vision)
        images = transformers.SiglipImageProcessorPil(size=square)
    else:
        config = transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=size.width)
        images = transformers.CLIPImageProcessorPil(size={"shortest_edge": size.image}, crop_size=square)
    config.save_pretrained(folder)
    images.save_pretrained(folder)
