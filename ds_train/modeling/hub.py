"""Find the files of a pretrained transformers model, from a folder or from Hugging Face."""

import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import errors, hf_hub_download
from huggingface_hub.utils import tqdm

from data_tools.errors import UserError, first_line
from data_tools.util.files import read_settings, too_large
from ds_train.util.byte_progress import ByteCounter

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


def find_file(key: str, model: str, *names: str) -> Path | None:
    """Return the first of these files that a model has, downloading it if need be, or None.

    Args:
        key: The recipe's key for the model, for messages.
        model: A folder, or a model on Hugging Face.
    """
    folder = Path(model).expanduser()
    if folder.is_dir():
        found = next((folder / name for name in names if (folder / name).is_file()), None)
    elif model.startswith(("/", ".", "~")):
        raise UserError(f"{key}: there is no folder {model}")
    else:
        found = _download(key, model, names)
    if found and found.suffix in (".json", ".txt") and found.stat().st_size > MAX_TOKENIZER_BYTES:
        raise too_large(found, MAX_TOKENIZER_BYTES)
    return found


class _Unreachable(UserError):
    """The hub gave no answer about a file. Offline, an absent file looks the same."""


class _DownloadBar(tqdm):
    """The hub's progress bar, which shows only on a terminal, with lines of ours for a job's log."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        label = f"Hugging Face, {options.get('desc')}"
        self._lines = ByteCounter(label, options.get("total") or 0)
        self._lines.add(options.get("initial") or 0)

    def update(self, n: float | None = 1) -> bool | None:
        if not sys.stderr.isatty():
            self._lines.add(int(n or 0))
        return super().update(n)


def _download(key: str, model: str, names: Sequence[str]) -> Path | None:
    """Fetch the first of these files that the hub has for a model, or find it in the cache."""
    unreachable = None
    for name in names:
        try:
            return Path(hf_hub_download(model, name, tqdm_class=_DownloadBar))
        except errors.RemoteEntryNotFoundError:
            continue
        except (OSError, ValueError, errors.HfHubHTTPError) as error:
            cause = error.__cause__
            if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404:
                continue  # A mirror says that a file is absent with a bare 404.
            message = f"{key}: cannot fetch {name} of {model!r}: {first_line(error)}"
            if not isinstance(error, errors.LocalEntryNotFoundError):
                raise UserError(message) from None
            unreachable = unreachable or _Unreachable(message)
    if unreachable:
        raise unreachable
    return None


def pretrained_file(key: str, model: str, *names: str) -> Path:
    """Return the first of these files that a model has, as `find_file` does, or raise UserError."""
    found = find_file(key, model, *names)
    if not found:
        raise UserError(f"{key}: {model} has no {' or '.join(names)}")
    return found


def processor_files(key: str, model: str) -> list[Path]:
    """Return the files of a model's tokenizer, processor and generation config, as far as it has them."""

    def find(name: str) -> Path | None:
        with suppress(_Unreachable):
            return find_file(key, model, name)
        return None

    with ThreadPoolExecutor(8) as pool:
        return [path for path in pool.map(find, _PROCESSOR_FILES) if path]


def pretrained_config(key: str, model: str, noun: str, *types: str) -> Path:
    """Return a model's config.json, or raise UserError unless its `model_type` is one of `types`.

    Args:
        noun: What the message calls a model of those types.
    """
    path = pretrained_file(key, model, "config.json")
    model_type = read_settings(path).get("model_type", "bert")  # The earliest models name no type.
    if model_type not in types:
        raise UserError(f"{key}: {model} is a {model_type} model, not a {noun}")
    return path


def pretrained_weights(key: str, model: str) -> Path:
    """Return a model's weights file, or the index of its several files, which are then fetched too."""
    found = pretrained_file(key, model, *_WEIGHTS)
    places = read_settings(found).get("weight_map") if found.suffix == ".json" else None
    if isinstance(places, dict):
        for name in sorted(set(map(str, places.values()))):
            pretrained_file(key, model, name)
    return found
