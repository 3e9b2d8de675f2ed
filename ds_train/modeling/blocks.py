"""Find a model's repeated blocks, and change how they run but not what they compute."""

import copy
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_MOST_GRAPHS = 64


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """Return the modules to recompute or compile one at a time. None of them lies inside another.

    They are the layers that a transformers model names, or else the outermost modules with parameters whose
    class is repeated: first among the members of one container, and failing that anywhere in the model,
    where torch's own single layers do not count.
    """
    named = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    layers = _outermost(model, lambda module: type(module).__name__ in named and _can_be_block(module))
    members = {
        member
        for container in model.modules()
        if isinstance(container, _CONTAINERS)
        for member in _repeated(container.children())
    }
    composites = set(_repeated(module for module in model.modules() if not _is_stock_layer(module)))
    return layers or _outermost(model, members.__contains__) or _outermost(model, composites.__contains__)


def _is_stock_layer(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.") and not list(module.children())


def _can_be_block(module: nn.Module) -> bool:
    is_callable = type(module).forward is not nn.Module.forward
    return is_callable and next(module.parameters(), None) is not None


def _repeated(modules: Iterable[nn.Module]) -> list[nn.Module]:
    candidates = [module for module in modules if _can_be_block(module)]
    counts = Counter(map(type, candidates))
    return [module for module in candidates if counts[type(module)] > 1]


def _outermost(parent: nn.Module, is_block: Callable[[nn.Module], bool]) -> list[nn.Module]:
    found = []
    for child in parent.children():
        found += [child] if is_block(child) else _outermost(child, is_block)
    return list(dict.fromkeys(found))


def recompute_blocks(blocks: Iterable[nn.Module]) -> None:
    """Make each block drop its activations, and run again in the backward pass."""
    for block in blocks:
        block.forward = partial(_recomputed, block.forward)


def _recomputed(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a block's `forward` under activation checkpointing."""
    # A block appends its keys and values to a cache, so its second run needs the cache as the first found it.
    caches = {id(value): _copy_cache(value) for value in (*args, *kwargs.values()) if _is_cache(value)}
    has_run = False

    def run(*args: Any) -> Any:
        nonlocal has_run
        earlier = {key: _copy_cache(cache) for key, cache in caches.items()} if has_run else {}
        has_run = True
        return forward(
            *(earlier.get(id(value), value) for value in args),
            **{name: earlier.get(id(value), value) for name, value in kwargs.items()},
        )

    return checkpoint(run, *args, use_reentrant=False)


def _is_cache(value: Any) -> bool:
    caches = sys.modules.get("transformers.cache_utils")
    return caches is not None and isinstance(value, caches.Cache)


def _copy_cache(value: Any) -> Any:
    """Copy a cache's lists, dicts and layers, and share its tensors."""
    if isinstance(value, list):
        return [_copy_cache(item) for item in value]
    if isinstance(value, dict):
        return {key: _copy_cache(item) for key, item in value.items()}
    if not _is_cache(value) and type(value).__module__ != "transformers.cache_utils":
        return value
    twin = copy.copy(value)
    vars(twin).update(_copy_cache(vars(value)))
    return twin


def cache_configs(model: nn.Module) -> list[Any]:
    """Return the configs of those transformers models in it that cache keys and values by default."""
    configs = {id(config): config for config in (vars(module).get("config") for module in model.modules())}
    return [config for config in configs.values() if getattr(config, "use_cache", False) is True]


@contextmanager
def caches_off(configs: list[Any]) -> Iterator[None]:
    """Turn those caches off for a while. They would keep much of what recomputation is meant to drop."""
    for config in configs:
        config.use_cache = False
    try:
        yield
    finally:
        for config in configs:
            config.use_cache = True


def compile_blocks(blocks: Iterable[nn.Module]) -> None:
    """Compile each block for inputs of any size. Equal blocks share their code."""
    # All of transformers' layers enter through one function, and so share one limit.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _MOST_GRAPHS)
    # Otherwise sizes that happen to be equal in the first batch are taken to be always equal.
    torch.fx.experimental._config.use_duck_shape = False
    torch._dynamo.config.specialize_float = True  # A dropout rate or an epsilon is a constant.
    for block in blocks:
        # Inductor's own random numbers would give other dropout, and so another run.
        compiled = torch.compile(block.forward, dynamic=True, options={"fallback_random": True})
        block.forward = partial(_by_mode, block, compiled, block.forward)


def _by_mode(
    block: nn.Module, training: Callable[..., Any], other: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Evaluation has many shapes, and each would be compiled anew."""
    return (training if block.training else other)(*args, **kwargs)
