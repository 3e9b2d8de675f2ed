"""Size each way to run a recipe on some GPUs, and choose one."""

import logging
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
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
_RECOMPUTING, _HALVING = 1.33, 1.1


@dataclass(frozen=True)
class Layout:
    deepspeed: str
    micro_batch: int
    checkpoint_activations: bool


class Planner:
    def __init__(self, workload: Workload, gpus: int, memory: float) -> None:
        self.workload, self.recipe, self.gpus, self.memory = workload, workload.recipe, gpus, memory
        train = self.recipe.train
        self.own = Layout(self.recipe.deepspeed, train.micro_batch, train.checkpoint_activations)

    def plan(self) -> dict[str, Any]:
        recipe, own, sizes = self.recipe, self.own, self.workload.sizes
        demand, steps = self._demand(), self.workload.steps
        flops = demand and demand.flops * recipe.train.micro_batches
        best = self._recommend() if demand else None
        return {
            "gpus": self.gpus,
            "memory": self.memory,
            "precision": recipe.precision,
            "parameters": sizes.parameters,
            "trained_parameters": sum(sizes.trained),
            "global_batch": recipe.train.global_batch,
            "generated_data": not recipe.data.train,
            "steps": steps,
            "flops_per_step": flops,
            "flops": flops and steps and flops * steps,
            "presets": {
                name: self._describe(Layout(name, own.micro_batch, own.checkpoint_activations), demand)
                for name in dict.fromkeys([*_SLOWNESS, own.deepspeed])
            },
            "recommended": best,
        }

    def footprint(self, layout: Layout) -> Footprint:
        recipe = self._changed(layout)
        config = resolve_deepspeed(recipe, self.gpus, self.workload.steps or 1, warns=False)
        return self.workload.footprint(config, recipe, self.gpus)

    def _demand(self) -> Demand | None:
        try:
            return self.workload.demand(self.own.micro_batch, self.own.checkpoint_activations)
        except (RuntimeError, TypeError) as error:
            cause = first_line(error)
            log.warning("activations are left out, as this task does not run on the meta device: %s", cause)
            return None

    def _describe(self, layout: Layout, demand: Demand | None) -> dict[str, Any]:
        kept, train = self.footprint(layout), self._changed(layout).train
        activations = demand.activation_bytes if demand else 0
        fixed = kept.weights + kept.gradients + kept.optimizer + kept.buffers
        room = USABLE_SHARE * self.memory - fixed
        copy = (kept.checkpoint - self.workload.sizes.frozen_bytes) / self.gpus
        host = (
            kept.offloaded + self.workload.loader_bytes(self.gpus) + copy * self.recipe.checkpoint.background
        )
        return {
            **asdict(layout),
            **asdict(kept),
            "activations": activations or None,
            "total": fixed + activations,
            "fits": activations <= room,
            "largest_micro_batch": max(0, int(room / activations * layout.micro_batch)) if demand else None,
            "host": host,
            "accumulation": train.accumulation(self.gpus),
            "filler_share": train.filler_share(self.gpus),
        }

    def _recommend(self) -> dict[str, Any] | None:
        """A guess in proportion to the micro-batch spares most dry runs. One confirms the choice."""
        for layout in sorted(self._layouts(), key=self._slowness):
            whole = self.workload.demand(self.own.micro_batch, layout.checkpoint_activations)
            guess = Demand(whole.activation_bytes * layout.micro_batch / self.own.micro_batch, 0)
            if not self._describe(layout, guess)["fits"]:
                continue
            exact = self.workload.demand(layout.micro_batch, layout.checkpoint_activations)
            if (described := self._describe(layout, exact))["fits"]:
                return described
        return None

    def _layouts(self) -> Iterator[Layout]:
        """A larger micro-batch than the recipe's is never needed, and would change the run."""
        sizes = [size for size in range(1, self.own.micro_batch + 1) if self._allows(size)]
        return (Layout(*choice) for choice in product(_SLOWNESS, sizes, (False, True)))

    def _allows(self, micro_batch: int) -> bool:
        try:
            self._changed(Layout("zero1", micro_batch, False))
        except (ValidationError, UserError):
            return False
        return True

    def _slowness(self, layout: Layout) -> float:
        train = self.recipe.train.model_copy(update={"micro_batch": layout.micro_batch})
        return (
            _SLOWNESS[layout.deepspeed]
            * _RECOMPUTING**layout.checkpoint_activations
            * _HALVING ** math.log2(self.own.micro_batch / layout.micro_batch)
            / (1 - train.filler_share(self.gpus))
        )

    def _changed(self, layout: Layout) -> Recipe:
        values = self.recipe.model_dump()
        values["train"]["micro_batch"] = layout.micro_batch
        return type(self.recipe).model_validate(values | {"deepspeed": layout.deepspeed})
