"""Run any model with 16-bit weights.

Only parameters are rounded beforehand. Inputs, buffers and plain tensors stay in fp32 until they meet a
16-bit tensor in an operation that cannot mix the two. So pixels are cast at the first convolution, while
coordinates, timesteps and targets that a model keeps in fp32 lose nothing. An operation that has no 16-bit
kernel, such as `cdist` or an FFT, runs in fp32.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ds_train.modeling.constants import move_constants
from ds_train.modeling.spectral_norm import find_spectral_norms

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_NORMALIZATIONS = (functional.batch_norm, functional.instance_norm, torch.batch_norm, torch.instance_norm)
_LAYERS_WITH_WEIGHTS = (
    _ConvNd,
    nn.Bilinear,
    nn.EmbeddingBag,
    nn.GroupNorm,
    nn.LayerNorm,
    nn.Linear,
    nn.MultiheadAttention,
    nn.PReLU,
    nn.RNNBase,
    nn.RNNCellBase,
    nn.TransformerEncoder,
    nn.TransformerEncoderLayer,
)


def place_model(model: nn.Module, device: torch.device, dtype: torch.dtype) -> nn.Module:
    """Make a whole model ready to run without DeepSpeed, and return it.

    Args:
        model: It is changed in place.
        device: Where its parameters, buffers and plain tensors go.
        dtype: The type of its parameters.
    """
    move_constants(model, device)
    model.to(device)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    accept_fp32_inputs(model, dtype)
    return model


def accept_fp32_inputs(model: nn.Module, dtype: torch.dtype, custom_modules: bool = True) -> None:
    """Make a model whose parameters have this type cast fp32 tensors wherever it would otherwise fail.

    Args:
        model: It is changed in place.
        dtype: The type of its parameters. For fp32 there is nothing to do.
        custom_modules: Whether to cast in the model's own code too, and not only at torch's layers.
    """
    if dtype == torch.float32:
        return
    for norm in find_spectral_norms(model):
        for name in norm.vectors:
            norm.module._buffers[name] = norm.module.get_buffer(name).to(dtype)
    for module in model.modules():
        is_stock = type(module).forward.__module__.startswith("torch.")
        if isinstance(module, _NormBase):
            wrapper = partial(_with_fp32_statistics, module.forward)
        elif is_stock and isinstance(module, _LAYERS_WITH_WEIGHTS) and _has_parameters(module):
            if "forward" not in vars(module):
                # One function for all layers, or torch.compile would compile each block anew.
                module.forward = MethodType(_CASTING_FORWARDS[dtype], module)  # type: ignore[method-assign]
                continue
            wrapper = partial(_with_cast_inputs, module.forward, dtype)
        elif custom_modules and not is_stock:
            wrapper = partial(_with_casts_if_needed, module.forward, dtype, module, {})
        else:
            continue
        module.forward = update_wrapper(wrapper, module.forward)


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _cast(values: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(
        Tensor, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, values
    )


def _with_cast_inputs(forward: Callable[..., Any], dtype: torch.dtype, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and not kwargs and getattr(args[0], "dtype", None) == dtype:
        return forward(*args)
    # MultiheadAttention takes a faster path if its query, key and value are one tensor.
    distinct = {id(value): _cast(value, dtype) for value in args}
    return forward(*(distinct[id(value)] for value in args), **_cast(kwargs, dtype))


def _casting_forward(dtype: torch.dtype) -> Callable[..., Any]:
    """Return a method that casts a layer's inputs, and calls its class's `forward`."""

    def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return _with_cast_inputs(partial(type(module).forward, module), dtype, *args, **kwargs)

    return forward


_CASTING_FORWARDS = {dtype: _casting_forward(dtype) for dtype in DTYPES.values()}


def _with_fp32_statistics(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _NormalizeInFp32():
        return forward(*args, **kwargs)


def _with_casts_if_needed(
    forward: Callable[..., Any],
    dtype: torch.dtype,
    module: nn.Module,
    needs_casts: dict[bool, bool],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Watch a module's first call in training and in evaluation, and later ones if that needed a cast."""
    if torch.compiler.is_compiling() or needs_casts.get(module.training) is False:
        return forward(*args, **kwargs)
    with _CastOnMismatch(dtype) as mode:
        result = forward(*args, **kwargs)
    needs_casts.setdefault(module.training, mode.has_cast)
    return result


class _NormalizeInFp32(TorchFunctionMode):
    """Give a norm layer fp32 weights to go with its running statistics, which 16 bits could not average."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _NORMALIZATIONS or not args:
            return func(*args, **kwargs)
        return func(args[0], *_cast(args[1:], torch.float32), **_cast(kwargs, torch.float32))


class _CastOnMismatch(TorchFunctionMode):
    """Repeat an operation that refuses its tensors' types, with all of them in one type."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype
        self.has_cast = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        try:
            return func(*args, **kwargs)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            for dtype in self._types_to_try(func.__name__, args, kwargs):
                try:
                    result = func(*_cast(args, dtype), **_cast(kwargs, dtype))
                except torch.OutOfMemoryError:
                    raise
                except RuntimeError:
                    continue
                self.has_cast = True
                return result
            raise

    def _types_to_try(self, name: str, args: Any, kwargs: dict[str, Any]) -> list[torch.dtype]:
        """Prefer 16 bits for a mix of types, and then fp32, for an operation that has no 16-bit kernel."""
        dtypes = {leaf.dtype for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)}
        if self._dtype not in dtypes or "out" in kwargs:
            return []
        is_mixed = torch.float32 in dtypes
        if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
            return [args[0].dtype] if is_mixed else []  # The tensor that is written to keeps its type.
        return [self._dtype, torch.float32] if is_mixed else [torch.float32]


@contextmanager
def tf32_products(allowed: bool) -> Iterator[None]:
    """Allow or forbid TF32 in this block. It makes a GPU's fp32 products faster by rounding their inputs."""
    before = torch.backends.cuda.matmul.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = allowed
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


@contextmanager
def tf32_convolutions(allowed: bool) -> Iterator[None]:
    """Allow or forbid TF32 in cuDNN's convolutions and recurrent layers, where torch allows it by default."""
    before = torch.backends.cudnn.allow_tf32
    torch.backends.cudnn.allow_tf32 = allowed
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = before
