"""Files of a pretrained transformers model, from a folder or from Hugging Face."""

from pathlib import Path

from huggingface_hub import errors, hf_hub_download

from data_tools.errors import UserError
from data_tools.files import read_settings

_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def find_file(key: str, model: str, *names: str) -> Path | None:
    """The first of `names` that the model has. `key` is the recipe's, for messages."""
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
            cause = str(error).strip().splitlines()[0]
            raise UserError(f"{key}: cannot fetch {name} of {model!r}: {cause}") from None
    return None


def pretrained_file(key: str, model: str, *names: str) -> Path:
    if not (found := find_file(key, model, *names)):
        raise UserError(f"{key}: {model} has no {' or '.join(names)}")
    return found


def pretrained_weights(key: str, model: str) -> Path:
    """The weights file, or the index of several, which are then fetched too."""
    found = pretrained_file(key, model, *_WEIGHTS)
    places = read_settings(found).get("weight_map") if found.suffix == ".json" else None
    for name in sorted(set(map(str, places.values()))) if isinstance(places, dict) else ():
        pretrained_file(key, model, name)
    return found
