"""The full-size recipes with random weights and generated data, so that they run without a network."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch
import transformers

from data_tools.generators import GENERATORS
from data_tools.packing.writer import PackOptions, write_dataset
from data_tools.reader import Dataset
from ds_train.commands.write_cache import CacheOptions, write_cache
from ds_train.config import Recipe
from ds_train.distributed.ranks import Ranks
from ds_train.engines.chat.assets import save_byte_tokenizer
from ds_train.recipe.loading import load_recipe
from ds_train.recipe.registry import engine_type

_GPUS = 8
_SIGLIP = "size={width: 768, layers: 12, heads: 12, image: 224, patch: 16, vocabulary: 32000}"
_NO_SWIN_OR_TEXT = ["model.video.weights=null", "model.text.pretrained=null"]
# Each case's recipe, and the keys that take the place of its downloads.
CASES = {
    "chat/1b": ("chat/full", ["train.global_batch=512", "train.micro_batch=8"]),
    "masked-image/d16": ("masked-image/d16", ["tokenizer.weights=null"]),
    "masked-image/d20": ("masked-image/d20", ["tokenizer.weights=null"]),
    "masked-image/d24": ("masked-image/d24", ["tokenizer.weights=null"]),
    "masked-image/d30": ("masked-image/d30", ["tokenizer.weights=null"]),
    "masked-image/tokenizer": ("masked-image/tokenizer", []),
    "image-text/finetune": (
        "image-text/finetune",
        ["model=null", _SIGLIP, "objective.loss=sigmoid", "inputs.max_tokens=64"],
    ),
    "video-text/base": ("video-text/base", _NO_SWIN_OR_TEXT),
    "touch-align/vit-l14-stage1": ("touch-align/vit-l14-stage1", ["model.clip=null"]),
    "touch-align/vit-l14": ("touch-align/vit-l14", ["model.clip=null"]),
    "video-seg/joint": ("video-seg/joint", _NO_SWIN_OR_TEXT),
    "polygon/vit-s8": ("polygon/vit-s8", ["model.encoder.pretrained=null", "model.slots=192"]),
}


def offline_recipe(case: str, overrides: Sequence[str], folder: Path) -> Recipe:
    """Write a case's data into `folder`, and return its recipe for one GPU's share of the global batch."""
    name, keys = CASES[case]
    keys = [*keys, *overrides]
    whole = load_recipe(name, keys)
    batch = math.ceil(whole.train.micro_batches / _GPUS) * whole.train.micro_batch
    # A packed row holds about twenty generated conversations.
    records = batch * (40 if whole.task == "chat" else 2)
    data = folder / "data"
    write_dataset(GENERATORS[whole.task]("train", max(records, 64), 0), data, PackOptions())
    keys += [
        f"run.dir={folder / 'run'}",
        f"train.global_batch={batch}",
        "train.steps=1000",
        "train.epochs=null",
    ]
    keys += [
        "data.workers=0",
        "checkpoint={every: 0, keep_lowest: [], keep_highest: []}",
        "log.tensorboard=false",
    ]
    if whole.task == "chat":
        keys.append(f"model={_write_llama_1b(folder / 'model')}")
    if case.startswith("masked-image/d"):
        data = _write_token_cache(name, keys, data)
    return load_recipe(name, [*keys, f"data.train={data}"])


def _write_llama_1b(folder: Path) -> Path:
    """Save a model with random weights and the sizes of Llama 3.2 1B, and a tokenizer of bytes."""
    config = transformers.LlamaConfig(
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=128256,
        tie_word_embeddings=True,
    )
    with torch.device("cuda"):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    save_byte_tokenizer(folder)
    return folder


def _write_token_cache(name: str, keys: Sequence[str], pictures: Path) -> Path:
    """Tokenize the pictures once, as a user would before training a generator."""
    recipe = load_recipe(name, [*keys, "train.micro_batch=8", "train.global_batch=8"])
    cache = pictures.with_name("tokens")
    options = CacheOptions(crops=1, shard_samples=4096, overwrite=False)
    write_cache(
        engine_type(recipe), recipe, Dataset(pictures), cache, options, Ranks(device=torch.device("cuda"))
    )
    return cache
