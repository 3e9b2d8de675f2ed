"""Keep what modules return from `get_extra_state` among their tensors, so that every file can hold it."""

import io
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from data_tools.errors import UserError, first_line
from ds_train.tensors.stored import EXTRA_STATE, StoredTensor

# How the output of `torch.save` begins.
_SIGNATURE = b"PK\x03\x04"


def save_extra_state_as_tensors(model: nn.Module) -> None:
    """Make the model's `state_dict` give each extra state that is not a tensor as a tensor of bytes.

    Raises:
        UserError: If a state holds objects that could not be read back without running code.
    """
    for key, module in _owners(model):
        try:
            _decode(_encode(module.get_extra_state()))
        except (pickle.PickleError, AttributeError, TypeError) as error:
            raise UserError(
                f"{key} cannot be saved: {first_line(error)}\n"
                "Return only tensors, numbers, strings, lists and dicts from get_extra_state."
            ) from None
        module.register_state_dict_post_hook(_encode_in_state_dict)


def load_extra_state(model: nn.Module, stored: Mapping[str, StoredTensor]) -> None:
    """Call `set_extra_state` on each module whose state is among the stored tensors."""
    for key, module in _owners(model):
        if key in stored:
            module.set_extra_state(_decode(torch.tensor(stored[key].whole())))


def copy_extra_state(model: nn.Module, twin: nn.Module) -> None:
    """Give a second build of a model the first one's extra state."""
    for (_, module), (_, twin_module) in zip(_owners(model), _owners(twin), strict=True):
        twin_module.set_extra_state(module.get_extra_state())


def read_extra_state(model: nn.Module) -> dict[str, list[Any]]:
    """Return each module's extra state as plain values, which can be compared with later ones."""
    return {
        key: [
            leaf.tolist() if isinstance(leaf, Tensor) else leaf
            for leaf in tree_leaves(module.get_extra_state())
        ]
        for key, module in _owners(model)
    }


def _owners(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, module in model.named_modules():
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            yield f"{name}.{EXTRA_STATE}".lstrip("."), module


def _encode_in_state_dict(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    state[prefix + EXTRA_STATE] = _encode(state[prefix + EXTRA_STATE])


def _encode(state: Any) -> Tensor:
    if isinstance(state, Tensor):
        return state
    content = io.BytesIO()
    torch.save(state, content)
    return torch.frombuffer(bytearray(content.getvalue()), dtype=torch.uint8)


def _decode(tensor: Tensor) -> Any:
    content = tensor.cpu().numpy().tobytes() if tensor.dtype == torch.uint8 else b""
    if not content.startswith(_SIGNATURE):
        return tensor
    return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
