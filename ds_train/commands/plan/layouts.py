"""Size each way to run a recipe on some GPUs, and choose one."""

import logging
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from itertools import product
from typing import Any

from pydantic import ValidationError

from data_tools.errors import UserError, first_line
from ds_train.commands.plan.footprint import Footprint
from ds_train.commands.plan.workload import Demand, Workload
from ds_train.config import Recipe
from ds_train.zero.ds_config import resolve_deepspeed

log = logging.getLogger(__name__)

# The rest is for the CUDA context, NCCL, kernels' workspaces and fragmentation.
USABLE_SHARE = 0.9
# Rough costs in time. They only put the choices in order.
_SLOWNESS = {"zero0": 1.01, "zero1": 1, "zero2": 1.05, "zero3": 1.25, "zero2-offload": 2, "zero3-offload": 3}
_RECOMPUTING = 1.33
_HALVING_THE_MICRO_BATCH = 1.1


@dataclass(frozen=True)
class Layout:
    """The keys of a recipe that trade memory for speed."""

    deepspeed: str
    micro_batch: int
    checkpoint_activations: bool


class Planner:
    """Compares the layouts of a workload on `gpus` GPUs, each with `memory` bytes."""

    def __init__(self, workload: Workload, gpus: int, memory: float) -> None:
        self.workload = workload
        self.recipe = workload.recipe
        self.gpus = gpus
        self.memory = memory
        train = self.recipe.train
        self.own = Layout(self.recipe.deepspeed, train.micro_batch, train.checkpoint_activations)

    def plan(self) -> dict[str, Any]:
        """Return the content of `plan --json`: the model's size, each preset's needs, and the best layout."""
        demand = self._demand()
        steps = self.workload.steps
        flops = demand.flops * self.recipe.train.micro_batches if demand else None
        return {
            "gpus": self.gpus,
            "memory": self.memory,
            "precision": self.recipe.precision,
            "parameters": self.workload.sizes.parameters,
            "trained_parameters": sum(self.workload.sizes.trained),
            "global_batch": self.recipe.train.global_batch,
            "generated_data": not self.recipe.data.train,
            "steps": steps,
            "flops_per_step": flops,
            "flops": flops and steps and flops * steps,
            "presets": {
                name: self.describe(replace(self.own, deepspeed=name), demand)
                for name in dict.fromkeys([*_SLOWNESS, self.own.deepspeed])
            },
            "recommended": self._recommend() if demand else None,
        }

    def footprint(self, layout: Layout) -> Footprint:
        """Size the model's states and traffic under a layout."""
        recipe = self._recipe_with(layout)
        config = resolve_deepspeed(recipe, self.gpus, self.workload.steps or 1, warns=False)
        return self.workload.footprint(config, recipe, self.gpus)

    def _demand(self) -> Demand | None:
        """Measure the recipe's own micro-batch, or return None if the task cannot be dry-run."""
        try:
            return self.workload.demand(self.own.micro_batch, self.own.checkpoint_activations)
        except (RuntimeError, TypeError) as error:
            cause = first_line(error)
            log.warning("activations are left out, as this task does not run on the meta device: %s", cause)
            return None

    def describe(self, layout: Layout, demand: Demand | None) -> dict[str, Any]:
        """Return a layout's entry in the plan: what it needs, and whether that fits."""
        footprint = self.footprint(layout)
        train = self._recipe_with(layout).train
        activations = demand.activation_bytes if demand else 0
        fixed = footprint.weights + footprint.gradients + footprint.optimizer + footprint.buffers
        room = USABLE_SHARE * self.memory - fixed
        host = footprint.offloaded + self.workload.loader_bytes(self.gpus)
        if self.recipe.optim.ema:  # The trained weights wait there while their average is evaluated.
            host += footprint.weights * sum(self.workload.sizes.trained) / self.workload.sizes.parameters
        if self.recipe.checkpoint.background:  # A rank copies its part of a checkpoint to the host first.
            host += (footprint.checkpoint - self.workload.sizes.frozen_bytes) / self.gpus
        return {
            **asdict(layout),
            **asdict(footprint),
            "activations": activations or None,
            "total": fixed + activations,
            # Without the activations, all that can be known is that the rest does not fit.
            "fits": activations <= room if demand or room < 0 else None,
            "largest_micro_batch": max(0, int(room / activations * layout.micro_batch)) if demand else None,
            "host": host,
            "accumulation": train.accumulation(self.gpus),
            "filler_share": train.filler_share(self.gpus),
        }

    def _recommend(self) -> dict[str, Any] | None:
        """Describe the fastest layout that fits, or return None.

        Activations are first guessed in proportion to the micro-batch, which spares most dry runs.
        """
        for layout in sorted(self._layouts(), key=self._slowness):
            whole = self.workload.demand(self.own.micro_batch, layout.checkpoint_activations)
            guess = Demand(whole.activation_bytes * layout.micro_batch / self.own.micro_batch, 0)
            if not self.describe(layout, guess)["fits"]:
                continue
            exact = self.workload.demand(layout.micro_batch, layout.checkpoint_activations)
            described = self.describe(layout, exact)
            if described["fits"]:
                return described
        return None

    def _layouts(self) -> Iterator[Layout]:
        """Yield the layouts to try. A larger micro-batch than the recipe's is never needed."""
        sizes = [size for size in range(1, self.own.micro_batch + 1) if self._allows(size)]
        return (Layout(*choice) for choice in product(_SLOWNESS, sizes, (False, True)))

    def _allows(self, micro_batch: int) -> bool:
        """Whether the recipe is valid with this micro-batch."""
        try:
            self._recipe_with(Layout("zero1", micro_batch, checkpoint_activations=False))
        except (ValidationError, UserError):
            return False
        return True

    def _slowness(self, layout: Layout) -> float:
        """Estimate a layout's time for a step, relative to ZeRO-1 with the recipe's micro-batch."""
        train = self.recipe.train.model_copy(update={"micro_batch": layout.micro_batch})
        return (
            _SLOWNESS[layout.deepspeed]
            * (_RECOMPUTING if layout.checkpoint_activations else 1)
            * _HALVING_THE_MICRO_BATCH ** math.log2(self.own.micro_batch / layout.micro_batch)
            / (1 - train.filler_share(self.gpus))
        )

    def _recipe_with(self, layout: Layout) -> Recipe:
        """Return a validated copy of the recipe with a layout's preset and micro-batch."""
        values = self.recipe.model_dump()
        values["train"]["micro_batch"] = layout.micro_batch
        return type(self.recipe).model_validate(values | {"deepspeed": layout.deepspeed})
