"""Take a training step while measuring each micro-batch's own loss and gradient."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ds_train.data.loader import MicroBatch, share
from ds_train.data.nested import map_tensors
from ds_train.task import Outcome
from ds_train.toolkit.contrastive import Step
from ds_train.tracking.step_results import StepResult, weighted_means
from ds_train.training.step import TrainingStep


@dataclass
class MicroBatchReport:
    """What one micro-batch brought to a step.

    Attributes:
        losses: Its own mean `loss`, and `loss/TERM` for each term. Empty if it had nothing to count.
        gradient_norms: By parameter group, the norm of its part of the step's gradient, before clipping.
        bad_samples: The error of each row that did not decode.
        non_finite_modules: The modules that gave NaN or an infinity, in the order in which they returned.
    """

    index: int
    losses: dict[str, float]
    gradient_norms: dict[str, float]
    bad_samples: dict[int, str]
    non_finite_modules: list[str] = field(default_factory=list)

    @property
    def loss(self) -> float:
        return self.losses.get("loss", 0.0)

    @property
    def gradient_norm(self) -> float:
        return math.hypot(*self.gradient_norms.values())

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.gradient_norm)


@dataclass
class _Pass:
    """What the hooks have seen of one micro-batch's forward and backward pass."""

    sums: dict[str, Tensor] = field(default_factory=dict)
    # What the step multiplied each sum by, and the gradient that the backward pass started from.
    scales: list[float] = field(default_factory=list)
    loss_gradient: float = 1.0
    squared_norms: dict[str, Tensor] = field(default_factory=dict)
    non_finite_modules: list[str] = field(default_factory=list)


class InspectedStep(TrainingStep):
    """A `TrainingStep` that can also take a step apart, without changing a bit of it."""

    _pass: _Pass | None = None

    def inspect(
        self, step: int, micro_batches: Sequence[MicroBatch]
    ) -> tuple[StepResult, list[MicroBatchReport]]:
        """Take a step, and return its result with a report on each micro-batch of every rank."""
        with self._recording() as passes, self._watching_gradients():
            result = self.run(step, micro_batches, dict)
        dealt = share(self._engine.recipe.train.micro_batches, self._ranks)
        reports = [
            self._report(index, micro_batch, passes[id(micro_batch)], result)
            for (index, is_filler), micro_batch in zip(dealt, micro_batches, strict=True)
            if not is_filler
        ]
        return result, [report for of_rank in self._ranks.gather(reports) for report in of_rank]

    def find_non_finite_modules(self, step: int, micro_batches: Sequence[MicroBatch]) -> dict[int, list[str]]:
        """Run a skipped step again, which has left the weights as they were, and check every module's output.

        This is a pass of its own, because hooks on modules would change what compiled blocks compute.

        Returns:
            The `non_finite_modules` of each micro-batch of every rank, by its index.
        """
        with self._recording() as passes, self._watching_outputs():
            self.run(step, micro_batches, dict)
        dealt = share(self._engine.recipe.train.micro_batches, self._ranks)
        own = {
            index: passes[id(micro_batch)].non_finite_modules
            for (index, is_filler), micro_batch in zip(dealt, micro_batches, strict=True)
            if not is_filler
        }
        return {index: names for of_rank in self._ranks.gather(own) for index, names in of_rank.items()}

    def _forward(
        self, micro_batch: MicroBatch, weights: Mapping[str, float], scales: Tensor, negatives: Step | None
    ) -> tuple[Outcome, Tensor]:
        if self._pass is None:
            return super()._forward(micro_batch, weights, scales, negatives)
        self._pass = self._passes[id(micro_batch)] = seen = _Pass(scales=scales.tolist())
        outcome, loss = super()._forward(micro_batch, weights, scales, negatives)
        seen.sums = {term: outcome.sums[term].detach() for term in weights}
        if loss.requires_grad:
            loss.register_hook(lambda gradient: setattr(seen, "loss_gradient", gradient.item()))
        return outcome, loss

    @contextmanager
    def _recording(self) -> Iterator[dict[int, _Pass]]:
        """Yield a dict that gets each micro-batch's pass, by the micro-batch's `id`."""
        self._passes: dict[int, _Pass] = {}
        self._pass = _Pass()  # For whatever runs before the first micro-batch.
        yield self._passes
        self._pass = None

    @contextmanager
    def _watching_gradients(self) -> Iterator[None]:
        """Add up squared gradients by group. A tensor's hook sees the whole local one at any ZeRO stage."""

        def add(group: str, gradient: Tensor) -> None:
            assert self._pass
            squared_norms = self._pass.squared_norms
            square = torch.linalg.vector_norm(gradient, dtype=torch.float64).square()
            squared_norms[group] = squared_norms.get(group, 0) + square

        optimizer = self._zero.optimizer
        parameters = dict(self._zero.module.named_parameters())
        with ExitStack() as hooks:
            for group, names in zip(optimizer.groups, optimizer.names, strict=True):
                for name in names:
                    hooks.enter_context(parameters[name].register_hook(partial(add, group.name)))
            yield

    @contextmanager
    def _watching_outputs(self) -> Iterator[None]:
        """Note each module whose output has NaN or an infinity, with compiling turned off."""

        def check(name: str, module: torch.nn.Module, inputs: Any, output: Any) -> None:
            def note(tensor: Tensor) -> Tensor:
                assert self._pass
                if tensor.is_floating_point() and not tensor.isfinite().all():
                    self._pass.non_finite_modules.append(f"{name or 'the model'} ({type(module).__name__})")
                return tensor

            map_tensors(note, output)

        with ExitStack() as hooks, torch.compiler.set_stance("force_eager"):
            for name, module in self._zero.module.named_modules():
                hooks.enter_context(module.register_forward_hook(partial(check, name)))
            yield

    def _report(
        self, index: int, micro_batch: MicroBatch, seen: _Pass, result: StepResult
    ) -> MicroBatchReport:
        """Turn what the hooks saw into figures that depend on neither the layout nor fp16's loss scale."""
        totals = {
            term: (total.item(), micro_batch.counts[term] * micro_batch.weight)
            for term, total in seen.sums.items()
        }
        # The step's loss is the sum of weight × sum / count. Whatever else a sum was multiplied by comes out.
        factors = [
            scale * result.merged.totals[term][1] / weight
            for (term, weight), scale in zip(result.weights.items(), seen.scales, strict=True)
            if scale
        ]
        factor = seen.loss_gradient * (factors[0] if factors else 1)
        groups = dict.fromkeys(group.name for group in self._zero.optimizer.groups)
        return MicroBatchReport(
            index=index,
            losses=weighted_means(totals, result.weights),
            gradient_norms={name: math.sqrt(seen.squared_norms.get(name, 0)) / factor for name in groups},
            bad_samples={sample["row"]: sample["error"] for sample in micro_batch.bad_samples},
        )
