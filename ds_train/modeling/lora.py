"""Decide which parameters train: freeze those in `train.freeze`, and add the adapters of `lora.rank`."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import Any

from torch import nn

from data_tools.errors import UserError
from ds_train.checkpoint.adapters import LoraFacts, plain_name
from ds_train.config import Lora
from ds_train.recipe.registry import suggest
from ds_train.task import Engine, ParameterGroup
from ds_train.tensors.stored import matches

# Layers of transformers that have a `forward` of their own, and still only multiply by their weight.
_TRANSPOSED_LINEAR = "transformers.pytorch_utils.Conv1D"
_OTHER_LINEARS = (_TRANSPOSED_LINEAR, "transformers.models.falcon.modeling_falcon.FalconLinear")


def freeze(model: nn.Module, patterns: Iterable[str]) -> None:
    """Stop the parameters that `train.freeze` names from training."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for name in _select("train.freeze", patterns, parameters, "parameter"):
        parameters[name].requires_grad_(False)


def add_adapters(model: nn.Module, engine: Engine[Any], settings: Lora) -> None:
    """Put adapters on a model's linear layers, and freeze all else that is not to train in full.

    What the task or `train.freeze` has frozen stays as it is, and gets no adapter.
    """
    from ds_train.modeling.peft_layers import with_adapter

    if any(hasattr(module, "base_layer") for module in model.modules()):
        raise UserError(f"lora.rank is {settings.rank}, but the task's model has peft's adapters already")
    parameters = dict(model.named_parameters(remove_duplicate=False))
    trainable = {name: parameter for name, parameter in parameters.items() if parameter.requires_grad}
    in_full = _select("lora.train", settings.train, trainable, "parameter that is not frozen")
    in_full += LoraFacts.read(engine.assets).new_parameters
    in_full += [name for name in trainable if matches(name, engine.recipe.init.replace)]
    fully_trained = {trainable[name] for name in in_full if name in trainable}

    layers = _targets(model, settings, set(trainable.values()) - fully_trained)
    adapted = {layer: with_adapter(layer, settings, is_transposed=is_transposed(layer)) for layer in layers}
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if module in adapted:
            parent, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(parent), attribute, adapted[module])
    for parameter in parameters.values():
        parameter.requires_grad_(parameter in fully_trained)


def parameter_group_of(engine: Engine[Any]) -> Callable[[str], ParameterGroup]:
    """Return the task's `parameter_group`, made to put an adapter in the group of its layer's weight."""
    if not engine.recipe.active_lora:
        return engine.parameter_group
    return lambda name: engine.parameter_group(plain_name(name))


def is_transposed(layer: nn.Module) -> bool:
    """Whether this is a linear layer whose weight is [inputs, outputs], as in GPT-2."""
    return _class_path(layer) == _TRANSPOSED_LINEAR


def _targets(model: nn.Module, settings: Lora, open_weights: Collection[nn.Parameter]) -> list[nn.Module]:
    """Choose the layers to adapt, in the model's order.

    Args:
        open_weights: The parameters that are neither frozen nor trained in full.
    """
    modules = list(model.modules())
    # A weight that two modules share could not stay shared once an adapter is merged into it.
    owners = Counter(parameter for module in modules for parameter in module.parameters(recurse=False))
    never_called = {module.out_proj for module in modules if isinstance(module, nn.MultiheadAttention)}
    candidates = {
        f"{name}.weight": layer
        for name, layer in model.named_modules(remove_duplicate=False)
        if name and _is_plain_linear(layer) and layer not in never_called
        if layer.weight in open_weights and owners[layer.weight] == 1
    }
    noun = "plain linear layer that is not frozen, tied or trained in full"
    if settings.targets:
        chosen = {candidates[name] for name in _select("lora.targets", settings.targets, candidates, noun)}
    else:
        with_head = [module for module in modules if hasattr(type(module), "get_output_embeddings")]
        heads = [module.get_output_embeddings() for module in with_head]  # type: ignore[operator]
        chosen = {layer for layer in candidates.values() if layer not in heads}
    if not chosen:
        raise UserError(f"lora.rank is {settings.rank}, but the model has no {noun}")
    return [module for module in modules if module in chosen]


def _is_plain_linear(layer: nn.Module) -> bool:
    """Whether a layer only multiplies by a weight of its own, so that an adapter can be merged into it."""
    is_linear = type(layer).forward is nn.Linear.forward or _class_path(layer) in _OTHER_LINEARS
    has_hooks = bool(layer._forward_pre_hooks or layer._forward_hooks)
    return is_linear and "weight" in layer._parameters and not has_hooks


def _class_path(layer: nn.Module) -> str:
    return f"{type(layer).__module__}.{type(layer).__name__}"


def _select(key: str, patterns: Iterable[str], names: Collection[str], noun: str) -> list[str]:
    """Return the tensor names that the patterns match, or raise UserError for one that matches none.

    A pattern that matches no name from its start may match from any dot on, as `q_proj` does.

    Args:
        key: The recipe's key, for the message.
        noun: What the names stand for, for the message.
    """
    selected = []
    for pattern in patterns:
        found = [name for name in names if matches(name, [pattern])]
        found = found or [name for name in names if matches(name, [f"*.{pattern}"])]
        if not found:
            parts = {part for name in names for part in name.split(".")[:-1] if not part.isdigit()}
            hint = f"; {suggest(pattern, parts)}" if parts else ""
            raise UserError(f"{key}: {pattern!r} matches no {noun}{hint}")
        selected += found
    return selected
