"""AdamW over an engine's parameter groups."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor, nn

from data_tools.errors import UserError
from ds_train.config import Optim
from ds_train.recipe.schedule import learning_rate, weight_decay
from ds_train.task import ParameterGroup
from ds_train.tensors.stored import matches
from ds_train.zero.updates import Part, adamw_step

log = logging.getLogger(__name__)

# After this many steps, or at the end of a shorter run, some parameter group must have been trained.
_UNTRAINED_STEPS = 50
# The entry of AdamW's saved state that says how many of a group's steps each parameter sat out.
MISSED_STEPS = "missed_steps"


class Stretch(NamedTuple):
    """Where a parameter's values lie in one of the tensors that AdamW steps."""

    start: int
    stop: int
    name: str


def group_parameters(
    model: nn.Module, group_of: Callable[[str], ParameterGroup], no_decay: Sequence[str] = ()
) -> dict[ParameterGroup, dict[str, nn.Parameter]]:
    """Sort the parameters that train into their groups.

    Args:
        model: The model, whose values are not read.
        group_of: Gives the group for a parameter's name.
        no_decay: Patterns of names. Those parameters go into a copy of their group without weight decay.

    Raises:
        UserError: If a pattern matches no parameter.
    """
    every_name = dict(model.named_parameters(remove_duplicate=False))
    for pattern in no_decay:
        if not any(matches(name, [pattern]) for name in every_name):
            examples = ", ".join(list(every_name)[-3:])
            raise UserError(
                f"optim.no_decay: {pattern!r} matches no parameter. A pattern covers a whole name or a "
                f"module's, with * for any text, as in '*.bias'. This model has names such as {examples}."
            )
    undecayed = {parameter for name, parameter in every_name.items() if matches(name, no_decay)}
    members: dict[ParameterGroup, dict[str, nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            group = replace(group_of(name), decay=False) if parameter in undecayed else group_of(name)
            members.setdefault(group, {})[name] = parameter
    return members


class Optimizer(torch.optim.Optimizer):
    """AdamW with a schedule that depends only on the step, which can hold groups or single parameters still.

    Args:
        group_of: Gives the group for a parameter's name.
        total: The number of steps in the run.
    """

    def __init__(
        self, model: nn.Module, group_of: Callable[[str], ParameterGroup], config: Optim, total: int
    ) -> None:
        self.config = config
        self.total = total
        members = group_parameters(model, group_of, config.no_decay)
        if not members:
            raise UserError("the model has no parameter that requires a gradient, so nothing would train")
        self.groups = list(members)
        self.names = [list(parameters) for parameters in members.values()]
        super().__init__(
            [
                {"params": list(members[group].values()), "id": index}
                for index, group in enumerate(self.groups)
            ],
            {
                "lr": config.lr,
                "betas": config.betas,
                "eps": config.eps,
                "weight_decay": config.weight_decay,
                "fused": True,
            },
        )
        # Called first in `step`, which ZeRO calls once for each group.
        self.before_step: Callable[[], object] = lambda: None
        # The indices of the groups that must not move in this step.
        self._held: set[int] = set()
        # The groups that some step of this run has trained, and the loss terms that this job has counted.
        self.trained: set[int] = set()
        self._counted_terms: set[str] = set()
        self._steps_done = 0
        # For each tensor that AdamW steps, in order. Under ZeRO one tensor holds many parameters.
        self.stretches: dict[Tensor, list[Stretch]] = {}
        # The names of the parameters that got no gradient in this step.
        self._idle: Collection[str] = ()
        # For each group, how many of its steps each parameter sat out.
        self.missed_steps = [Counter[str]() for _ in self.groups]

    def set_rates(self, done: int) -> dict[str, float]:
        """Set the learning rate and weight decay that follow `done` steps. Return the rates by group name."""
        self._steps_done = done
        rates = {}
        decay = weight_decay(self.config, done, self.total)
        for group, options in zip(self.groups, self.param_groups, strict=True):
            rates[group.name] = options["lr"] = learning_rate(self.config, done, self.total, group.lr_scale)
            options["weight_decay"] = decay if group.decay else 0.0
        return rates

    def move_only(self, terms: Collection[str]) -> None:
        """Hold still every group that none of these loss terms trains.

        ZeRO gives such a group zero gradients, and AdamW would still decay it and apply its momentum.
        """
        self._held = {
            index
            for index, group in enumerate(self.groups)
            if not set(group.terms or terms).intersection(terms)
        }
        self.trained |= set(range(len(self.groups))) - self._held
        self._counted_terms.update(terms)

    def check_groups_train(self) -> None:
        """After a step, refuse a run whose loss trains no group, and name the groups that it leaves out.

        One untrained group is no error: its terms may belong to a kind of sample that this run's data lacks.
        """
        step = self._steps_done + 1
        if step not in (_UNTRAINED_STEPS, self.total) or not self._counted_terms:
            return
        untrained = [group for index, group in enumerate(self.groups) if index not in self.trained]
        waiting = "; ".join(f"{group.name!r} waits for {', '.join(group.terms)}" for group in untrained)
        cause = f"{waiting}, but the loss terms counted were {', '.join(sorted(self._counted_terms))}"
        if not self.trained:
            raise UserError(
                f"no parameter was trained in {step} steps: the group {cause}. "
                "Check the `terms` that the task's `parameter_group` returns."
            )
        if untrained:
            log.info("some parameters have not been trained in %d steps: the group %s", step, cause)

    def leave_alone(self, names: Collection[str]) -> None:
        """Skip these parameters in the coming step, as AdamW skips one whose gradient is None."""
        self._idle = names

    def count_missed_steps(self) -> None:
        """Count the step as missed by each parameter that was left alone. Call this after an applied step."""
        for index, names in enumerate(self.names):
            if self._idle and index not in self._held:
                self.missed_steps[index].update(name for name in names if name in self._idle)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update the tensors that are now in `param_groups`, from their `grad`. DeepSpeed calls this."""
        self.before_step()
        for options in self.param_groups:
            group = options["id"]  # ZeRO steps one group at a time, so its position says nothing.
            tensors = options["params"]
            if group in self._held or not tensors:
                continue
            parts = [part for tensor in tensors for part in self._moving_parts(tensor, group)]
            if parts:
                adamw_step(parts, **{key: options[key] for key in ("lr", "betas", "eps", "weight_decay")})
            torch._foreach_add_([self.state[tensor]["step"] for tensor in tensors], 1)

    def _moving_parts(self, tensor: Tensor, group: int) -> Iterator[Part]:
        """Yield the stretches of a tensor that have a gradient, joining neighbours with equal step counts."""

        def steps_behind(stretch: Stretch) -> int | None:
            return None if stretch.name in self._idle else self.missed_steps[group][stretch.name]

        state = self.state[tensor]
        for behind, neighbours in groupby(self.stretches[tensor], steps_behind):
            if behind is None or tensor.grad is None:
                continue
            run = list(neighbours)
            span = slice(run[0].start, run[-1].stop)
            yield Part(
                weights=tensor.view(-1)[span],
                gradient=tensor.grad.reshape(-1)[span],
                moments=[state[name].view(-1)[span] for name in ("exp_avg", "exp_avg_sq")],
                steps=state["step"] - behind if behind else state["step"],
            )
