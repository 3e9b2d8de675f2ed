"""AdamW over an engine's parameter groups."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn

from ds_train.config import Optim
from ds_train.schedule import learning_rate, weight_decay
from ds_train.task import ParameterGroup


def group_parameters(
    model: nn.Module, group_of: Callable[[str], ParameterGroup]
) -> dict[ParameterGroup, dict[str, nn.Parameter]]:
    members: dict[ParameterGroup, dict[str, nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            members.setdefault(group_of(name), {})[name] = parameter
    return members


class Optimizer:
    """Sets rates from the step alone, and can hold groups still while DeepSpeed steps the rest."""

    def __init__(
        self, model: nn.Module, group_of: Callable[[str], ParameterGroup], config: Optim, total: int
    ) -> None:
        self.config, self.total = config, total
        members = group_parameters(model, group_of)
        self.groups = list(members)
        self.names = [list(parameters) for parameters in members.values()]
        self.adamw = torch.optim.AdamW(
            [
                {
                    "params": list(members[group].values()),
                    "weight_decay": config.weight_decay * group.decay,
                    "id": at,
                }
                for at, group in enumerate(self.groups)
            ],
            lr=config.lr,
            betas=config.betas,
            eps=config.eps,
            fused=True,
        )
        # Called as AdamW is about to step, which ZeRO has it do once for each group.
        self.before_step: Callable[[], object] = lambda: None
        self._held: set[int] = set()
        self._hidden: list[tuple[dict[str, Any], list[nn.Parameter]]] = []
        self.adamw.register_step_pre_hook(self._hide_held)
        self.adamw.register_step_post_hook(self._restore_held)

    def set_rates(self, done: int) -> dict[str, float]:
        rates, decay = {}, weight_decay(self.config, done, self.total)
        for group, options in zip(self.groups, self.adamw.param_groups, strict=True):
            rates[group.name] = options["lr"] = learning_rate(self.config, done, self.total, group.lr_scale)
            options["weight_decay"] = decay * group.decay
        return rates

    def move_only(self, terms: Collection[str]) -> None:
        """Hold still every group that none of these loss terms trains.

        ZeRO gives such a group zero gradients, and AdamW would still decay it and apply its momentum.
        """
        self._held = {
            at for at, group in enumerate(self.groups) if not set(group.terms or terms).intersection(terms)
        }

    def _hide_held(self, adamw: torch.optim.Optimizer, *_: Any) -> None:
        self.before_step()
        # ZeRO steps one group at a time, so groups are known by id and not by position.
        self._hidden = [(group, group["params"]) for group in adamw.param_groups if group["id"] in self._held]
        for group, _parameters in self._hidden:
            group["params"] = []

    def _restore_held(self, *_: Any) -> None:
        for group, parameters in self._hidden:
            group["params"] = parameters
