"""Files of a pretrained transformers model, from a folder or from Hugging Face."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from huggingface_hub import errors, hf_hub_download, is_offline_mode

from data_tools.errors import UserError, first_line
from data_tools.util.files import read_settings, too_large

MAX_TOKENIZER_BYTES = 256 << 20
_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_PROCESSOR_FILES = (
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "normalizer.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "spm.model",
    "source.spm",
    "target.spm",
)
_ENCODER_KEYS = (
    "vocab_size",
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "intermediate_size",
    "hidden_act",
    "max_position_embeddings",
    "type_vocab_size",
    "layer_norm_eps",
    "pad_token_id",
)


def find_file(key: str, model: str, *names: str) -> Path | None:
    """The first of `names` that the model has. `key` is the recipe's, for messages."""
    found = _locate(key, model, names)
    if found and found.suffix in (".json", ".txt") and found.stat().st_size > MAX_TOKENIZER_BYTES:
        raise too_large(found, MAX_TOKENIZER_BYTES)
    return found


def _locate(key: str, model: str, names: tuple[str, ...]) -> Path | None:
    folder = Path(model).expanduser()
    if folder.is_dir():
        return next((folder / name for name in names if (folder / name).is_file()), None)
    if model.startswith(("/", ".", "~")):
        raise UserError(f"{key}: there is no folder {model}")
    for name in names:
        try:
            return Path(hf_hub_download(model, name))
        except errors.RemoteEntryNotFoundError:
            continue
        except (OSError, ValueError, errors.HfHubHTTPError) as error:
            cause = first_line(error)
            raise UserError(f"{key}: cannot fetch {name} of {model!r}: {cause}") from None
    return None


def pretrained_file(key: str, model: str, *names: str) -> Path:
    if not (found := find_file(key, model, *names)):
        raise UserError(f"{key}: {model} has no {' or '.join(names)}")
    return found


def processor_files(key: str, model: str) -> list[Path]:
    """The files of a model's tokenizer, processor and generation config, as far as it has them."""

    def find(name: str) -> Path | None:
        try:
            return find_file(key, model, name)
        except UserError:
            if is_offline_mode():  # The cache cannot tell a file that is absent from one never fetched.
                return None
            raise

    with ThreadPoolExecutor(8) as pool:
        return [path for path in pool.map(find, _PROCESSOR_FILES) if path]


def pretrained_config(key: str, model: str, noun: str, *types: str) -> Path:
    """Its config.json, if it is of one of these types. The earliest models, BERTs, name none."""
    path = pretrained_file(key, model, "config.json")
    if (kind := read_settings(path).get("model_type", "bert")) not in types:
        raise UserError(f"{key}: {model} is a {kind} model, not a {noun}")
    return path


def pretrained_weights(key: str, model: str) -> Path:
    """The weights file, or the index of several, which are then fetched too."""
    found = pretrained_file(key, model, *_WEIGHTS)
    places = read_settings(found).get("weight_map") if found.suffix == ".json" else None
    for name in sorted(set(map(str, places.values()))) if isinstance(places, dict) else ():
        pretrained_file(key, model, name)
    return found


def new_encoder_sizes(vocabulary: int, section: Any, **others: int) -> str:
    """As JSON, for one that starts from scratch with a recipe's width, layers and heads."""
    sizes = {
        "vocab_size": vocabulary,
        "hidden_size": section.width,
        "num_hidden_layers": section.layers,
        "num_attention_heads": section.heads,
        "intermediate_size": 4 * section.width,
    }
    return json.dumps(sizes | others, indent=1) + "\n"


def encoder_sizes(path: Path, dropout: float) -> dict[str, Any]:
    """The arguments of a BERT's or RoBERTa's configuration. Nothing else in its file is obeyed."""
    stored = read_settings(path)
    return {key: stored[key] for key in _ENCODER_KEYS if key in stored} | {
        "hidden_dropout_prob": dropout,
        "attention_probs_dropout_prob": dropout,
        "attn_implementation": "sdpa",
    }
