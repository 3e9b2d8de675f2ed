"""The optimizer that ZeRO steps: AdamW, SGD or Muon for each group, and an average of the weights."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from data_tools.errors import UserError
from ds_train.checkpoint.zero.state import AVERAGE
from ds_train.config.optim import Optim, OptimizerName
from ds_train.distributed.ranks import Ranks
from ds_train.recipe.schedule import learning_rate, weight_decay
from ds_train.zero.groups import Group
from ds_train.zero.muon import Matrix, muon_step
from ds_train.zero.updates import Part, adamw_step, move_towards, sgd_step

log = logging.getLogger(__name__)

# After this many steps, or at the end of a shorter run, some parameter group must have been trained.
_UNTRAINED_STEPS = 50


class Stretch(NamedTuple):
    """Where a parameter's values lie in one of the tensors that the optimizer steps."""

    start: int
    stop: int
    name: str


def moments_of(rule: OptimizerName, config: Optim) -> tuple[str, ...]:
    """Name the tensors that an optimizer keeps for each parameter.

    Muon's momentum is a mean and SGD's a sum, so they have two names, and a branch cannot mix them up.
    """
    if rule == "sgd":
        return ("momentum_buffer",) if config.effective_momentum else ()
    return ("muon_momentum",) if rule == "muon" else ("exp_avg", "exp_avg_sq")


def state_bytes(rule: OptimizerName, config: Optim) -> int:
    """Return the size of the optimizer's state for one trained value, with its average."""
    return 4 * (len(moments_of(rule, config)) + bool(config.ema))


def _options_of(rule: OptimizerName, config: Optim) -> dict[str, Any]:
    """Return a group's fixed settings, under the names with which torch's optimizers would load them."""
    if rule == "adamw":
        return {"betas": config.betas, "eps": config.eps}
    return {"momentum": config.effective_momentum, "dampening": 0.0}


class Optimizer(torch.optim.Optimizer):
    """Steps on a schedule that depends only on the step, and can hold groups or single parameters still.

    `optimizer_state.create_state` gives it its state, once ZeRO has replaced the parameters with partitions.

    Args:
        total: The number of steps in the run.

    Attributes:
        groups: Each group's settings. `rules`, `names` and `moments` have an entry for each group too.
    """

    def __init__(self, groups: Sequence[Group], config: Optim, total: int, ranks: Ranks) -> None:
        if not groups:
            raise UserError("the model has no parameter that requires a gradient, so nothing would train")
        super().__init__(
            [
                {"params": list(group.parameters.values()), "id": index, **_options_of(group.rule, config)}
                for index, group in enumerate(groups)
            ],
            {"lr": config.lr, "weight_decay": 0.0, "fused": True},
        )
        self.config = config
        self.total = total
        self._ranks = ranks
        self.groups = [group.settings for group in groups]
        self.rules = [group.rule for group in groups]
        self.names = [list(group.parameters) for group in groups]
        self.moments = [moments_of(group.rule, config) for group in groups]
        # Called first in `step`, which ZeRO calls once for each group.
        self.before_step: Callable[[], object] = lambda: None
        # The indices of the groups that must not move in this step.
        self._held: set[int] = set()
        self._has_loss = True
        # The groups that some step of this run has trained, and the loss terms that this job has counted.
        self.trained: set[int] = set()
        self._counted_terms: set[str] = set()
        self._steps_done = 0
        # For each tensor that is stepped, in order. Under ZeRO one tensor holds many parameters.
        self.stretches: dict[Tensor, list[Stretch]] = {}
        # For each tensor of Muon's, the matrices that it holds a piece of on any rank.
        self.matrices: dict[Tensor, list[Matrix]] = {}
        # The names of the parameters that got no gradient in this step.
        self._idle: Collection[str] = ()
        # For each group, how many of its steps each parameter sat out.
        self.missed_steps = [Counter[str]() for _ in self.groups]
        self.set_rates(done=0)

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

        ZeRO gives such a group zero gradients, and a step would still decay it and apply its momentum.
        """
        self._held = {
            index
            for index, group in enumerate(self.groups)
            if not set(group.terms or terms).intersection(terms)
        }
        self._has_loss = bool(terms)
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
        """Skip these parameters in the coming step, as torch's optimizers skip one whose gradient is None."""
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
            if tensors and group not in self._held:
                self._update(group, tensors, options["lr"], options["weight_decay"])
                torch._foreach_add_([self.state[tensor]["step"] for tensor in tensors], 1)
            if self.config.ema and self._has_loss:
                for tensor in tensors:
                    move_towards(self.state[tensor][AVERAGE].view(-1), tensor.view(-1), 1 - self.config.ema)

    def _update(self, group: int, tensors: Sequence[Tensor], lr: float, decay: float) -> None:
        """Apply a group's optimizer to the parameters in these tensors that have a gradient."""
        config = self.config
        momentum = config.effective_momentum
        if self.rules[group] == "muon":
            matrices = [matrix for tensor in tensors for matrix in self.matrices[tensor]]
            moving = [matrix for matrix in matrices if matrix.name not in self._idle]
            pieces = {
                name: self._part(group, tensor, slice(start, stop))
                for tensor in tensors
                for start, stop, name in self.stretches[tensor]
                if name not in self._idle
            }
            muon_step(moving, pieces, self._ranks, lr=lr, momentum=momentum, weight_decay=decay)
            return
        parts = [part for tensor in tensors for part in self._moving_parts(tensor, group)]
        if not parts:
            return
        if self.rules[group] == "sgd":
            sgd_step(parts, lr=lr, momentum=momentum, weight_decay=decay)
        else:
            adamw_step(parts, lr=lr, betas=config.betas, eps=config.eps, weight_decay=decay)

    def _moving_parts(self, tensor: Tensor, group: int) -> Iterator[Part]:
        """Yield the stretches of a tensor that have a gradient, joining neighbours with equal step counts."""

        def steps_behind(stretch: Stretch) -> int | None:
            return None if stretch.name in self._idle else self.missed_steps[group][stretch.name]

        for behind, neighbours in groupby(self.stretches[tensor], steps_behind):
            if behind is not None and tensor.grad is not None:
                run = list(neighbours)
                yield self._part(group, tensor, slice(run[0].start, run[-1].stop), behind)

    def _part(self, group: int, tensor: Tensor, span: slice, steps_behind: int = 0) -> Part:
        """Return views of one stretch of a tensor, of its gradient and of its moments."""
        assert tensor.grad is not None
        state = self.state[tensor]
        return Part(
            weights=tensor.view(-1)[span],
            gradient=tensor.grad.reshape(-1)[span],
            moments=[state[name].view(-1)[span] for name in self.moments[group]],
            steps=state["step"] - steps_behind if steps_behind else state["step"],
        )
