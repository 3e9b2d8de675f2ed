"""Open a weights file, or a folder of them, as named tensors that stay on disk until they are read."""

from pathlib import Path

from data_tools.errors import UserError
from data_tools.util.files import read_settings
from ds_train.tensors.formats.safetensors_file import open_safetensors
from ds_train.tensors.formats.torch_reader import TorchFile
from ds_train.tensors.stored import StoredTensor

SAFETENSORS = "model.safetensors"
INDEX = "model.safetensors.index.json"
STATE_DICT = "model.pt"
# What ds-ckpt and transformers call the weights in a folder.
_USUAL_NAMES = (SAFETENSORS, INDEX, STATE_DICT, "pytorch_model.bin", "pytorch_model.bin.index.json")
# The keys under which training programs keep the state dict, from the outermost to the innermost.
_WRAPPERS = ("trainer", "transformer_wo_ddp", "state_dict", "model_state_dict", "model", "module")


def weights_in(folder: Path) -> Path | None:
    """Return the weights file or index in a folder, or None if it has none under a usual name."""
    return next((folder / name for name in _USUAL_NAMES if (folder / name).is_file()), None)


def open_tensors(path: Path) -> dict[str, StoredTensor]:
    """Open a safetensors file, a PyTorch file or an index of shards, and return its tensors by name."""
    if path.name.endswith(".index.json"):
        return _open_index(path)
    if path.suffix.lower() == ".safetensors":
        return open_safetensors(path)
    content = TorchFile(path).content
    for wrapper in _WRAPPERS:
        if isinstance(content, dict) and isinstance(content.get(wrapper), dict):
            content = content[wrapper]
    items = content.items() if isinstance(content, dict) else ()
    return {str(name): value for name, value in items if isinstance(value, StoredTensor)}


def _open_index(path: Path) -> dict[str, StoredTensor]:
    """Open the shards that a transformers index lists, and return their tensors by name."""
    weight_map = read_settings(path).get("weight_map")
    if not isinstance(weight_map, dict) or not all(map(_is_weights_name, weight_map.values())):
        raise UserError(f"{path}: weight_map must give each tensor a weights file in the same folder")
    files = {name: open_tensors(path.with_name(name)) for name in set(weight_map.values())}
    for name, file in weight_map.items():
        if name not in files[file]:
            raise UserError(f"{path.with_name(file)}: lacks {name}, which {path.name} puts there")
    return {name: files[file][name] for name, file in weight_map.items()}


def _is_weights_name(name: object) -> bool:
    return isinstance(name, str) and "/" not in name and name.endswith((".safetensors", ".bin", ".pt"))
