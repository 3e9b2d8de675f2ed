"""Sort a model's parameters into the optimizer's groups."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from data_tools.errors import UserError
from ds_train.config.optim import OptimizerName
from ds_train.modeling.blocks import find_blocks
from ds_train.modeling.lora import parameter_group_of
from ds_train.task import Engine, ParameterGroup
from ds_train.tensors.stored import matches

# In elements. No kernel gains from a wider alignment than 256 bytes.
_ALIGNMENT = 128
# A module whose name has one of these words is an output head, even among repeated blocks.
_HEAD = re.compile(r"(^|[._])(head|classifier|scorer)s?[._]")
# A parameter whose own name has one of these words is a table of vectors, and not a layer's weight.
_TABLE = re.compile(r"(^|_)(pos|positions?|embed\w*|table|bias|tokens?|queries|codebook)(_|$)")


@dataclass(frozen=True)
class Group:
    """Parameters that share their settings and their optimizer. ZeRO lays them end to end, in this order."""

    settings: ParameterGroup
    rule: OptimizerName
    parameters: dict[str, nn.Parameter]


def optimizer_groups(engine: Engine[Any], model: nn.Module) -> list[Group]:
    """Group the parameters that train, as the task and the `optim` keys say.

    Within a group, odd sizes come last. One of them would otherwise push all later parameters off the
    16-byte boundaries that a GPU's fast matrix kernels need. DeepSpeed's `parameter_alignment` is no way
    out, as it does nothing in bf16 at stage 1.

    Args:
        model: The model before ZeRO-3 has partitioned it. Its values are not read.
    """
    optim = engine.recipe.optim
    matrices = muon_matrices(engine, model)
    other_rule: OptimizerName = "sgd" if optim.name == "sgd" else "adamw"
    groups = []
    for settings, parameters in group_parameters(model, parameter_group_of(engine), optim.no_decay).items():
        by_rule: dict[OptimizerName, dict[str, nn.Parameter]] = {}
        for name in sorted(parameters, key=lambda name: -math.gcd(parameters[name].numel(), _ALIGNMENT)):
            by_rule.setdefault("muon" if name in matrices else other_rule, {})[name] = parameters[name]
        groups += [Group(settings, rule, members) for rule, members in by_rule.items()]
    return groups


def group_parameters(
    model: nn.Module, group_of: Callable[[str], ParameterGroup], no_decay: Sequence[str] = ()
) -> dict[ParameterGroup, dict[str, nn.Parameter]]:
    """Sort the parameters that train into the task's groups.

    Args:
        model: The model, whose values are not read.
        group_of: Gives the group for a parameter's name.
        no_decay: Patterns of names. Those parameters go into a copy of their group without weight decay.

    Raises:
        UserError: If a pattern matches no parameter.
    """
    undecayed = _matching(model, no_decay, "optim.no_decay")
    members: dict[ParameterGroup, dict[str, nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            group = replace(group_of(name), decay=False) if parameter in undecayed else group_of(name)
            members.setdefault(group, {})[name] = parameter
    return members


def muon_matrices(engine: Engine[Any], model: nn.Module) -> set[str]:
    """Name the parameters that Muon trains: the hidden layers' matrices, if `optim.name` is muon.

    Hidden layers are those in the model's repeated blocks. If those have no matrix that trains, as in a
    plain stack of linear layers, every layer but the last is hidden.

    Raises:
        UserError: If there is none, or a pattern in `optim.no_muon` matches no parameter.
    """
    optim = engine.recipe.optim
    if optim.name != "muon":
        return set()
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
    embeddings = _parameters_in(tables)  # With any output head that is tied to one.
    matrices = {
        name: parameter
        for name, parameter in model.named_parameters()
        if parameter.requires_grad and parameter.ndim == 2 and parameter not in embeddings
    }
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    listed = [layer for layers in lists for layer in layers.children()]
    blocks = [*engine.blocks(model), *find_blocks(model), *listed]
    in_blocks = _parameters_in(block for block in blocks if list(block.children()))
    hidden = [name for name, parameter in matrices.items() if parameter in in_blocks] or list(matrices)[:-1]
    left_out = _matching(model, optim.no_muon, "optim.no_muon")
    chosen = {
        name for name in hidden if _maps_features(name, matrices[name]) and matrices[name] not in left_out
    }
    if not chosen:
        raise UserError(
            "optim.name=muon would do nothing, because this model trains no matrix of a hidden layer. "
            "Muon leaves convolutions, embeddings, output heads and optim.no_muon to AdamW."
        )
    return chosen


def _maps_features(name: str, matrix: nn.Parameter) -> bool:
    """Whether a matrix is a layer's weight, and not a head's or a table of positions or queries."""
    is_table = _TABLE.search(name.rpartition(".")[2])
    return min(matrix.shape) > 1 and not is_table and not _HEAD.search(name)


def _parameters_in(modules: Iterable[nn.Module]) -> set[nn.Parameter]:
    return {parameter for module in modules for parameter in module.parameters()}


def _matching(model: nn.Module, patterns: Sequence[str], key: str) -> set[nn.Parameter]:
    """Return the parameters that the patterns of a recipe's `key` name. Each pattern must name some."""
    every_name = dict(model.named_parameters(remove_duplicate=False))
    for pattern in patterns:
        if not any(matches(name, [pattern]) for name in every_name):
            examples = ", ".join(list(every_name)[-3:])
            raise UserError(
                f"{key}: {pattern!r} matches no parameter. A pattern covers a whole name or a "
                f"module's, with * for any text, as in '*.bias'. This model has names such as {examples}."
            )
    return {parameter for name, parameter in every_name.items() if matches(name, patterns)}
