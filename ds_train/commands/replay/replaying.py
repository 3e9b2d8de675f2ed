"""Train from the checkpoint before a step up to that step, in memory, and compare with what was logged."""

import logging
import math
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from data_tools.errors import UserError
from ds_train.checkpoint.header import DamagedHeader
from ds_train.checkpoint.saved import SavedModel
from ds_train.commands.replay.inspection import InspectedStep, MicroBatchReport
from ds_train.commands.replay.samples import samples_of
from ds_train.commands.replay.stored_run import StoredRun
from ds_train.data.loader import training_batches
from ds_train.data.mixture import Mixture
from ds_train.distributed.ranks import Ranks
from ds_train.modeling.building import make_engine
from ds_train.recipe.registry import engine_type
from ds_train.run.folder import METRICS
from ds_train.run.state import RunState
from ds_train.tracking.meter import Meter
from ds_train.tracking.metrics_file import read_rows
from ds_train.tracking.step_results import StepResult
from ds_train.training import datasets
from ds_train.training.checking import first_problem, open_on_rank_zero
from ds_train.training.oom_advice import with_oom_advice
from ds_train.training.resume import Start, load_model

log = logging.getLogger(__name__)

# The relative gap between losses that rounding may explain in a run that is not exact.
_ROUNDING = {"fp32": 2e-3, "bf16": 2e-2, "fp16": 2e-2}
_SECONDS_PER_MESSAGE = 30


@dataclass(frozen=True)
class Figures:
    """A step's loss, which is NaN if it had none that is finite, and the weights' fingerprint after it."""

    loss: float
    fingerprint: str | None

    @classmethod
    def of(cls, row: Mapping[str, Any]) -> "Figures":
        loss = row.get("loss")
        return cls(loss if loss is not None and math.isfinite(loss) else math.nan, row.get("fingerprint"))

    def gap(self, logged: "Figures") -> float:
        """Return the relative gap between this loss and the logged one."""
        if math.isnan(self.loss) or math.isnan(logged.loss):
            return 0.0 if math.isnan(self.loss) and math.isnan(logged.loss) else math.inf
        return abs(self.loss - logged.loss) / (abs(logged.loss) or 1)


@dataclass
class Replay:
    """What a replay found.

    Attributes:
        source: The checkpoint that it started from, or None for the first weights.
        logged: The figures in metrics.jsonl of each replayed step that has a row there.
        replayed: The replay's figures for those steps, and for its last.
        tolerance: The relative gap in the loss that counts as the same. It is 0 for an exact run.
        micro_batches: Those of the last step, worst first.
    """

    step: int
    source: Path | None
    layout: str
    logged: dict[int, Figures]
    replayed: dict[int, Figures]
    tolerance: float
    result: StepResult
    micro_batches: list[MicroBatchReport]
    samples: list[dict[str, Any]]

    @property
    def first_difference(self) -> int | None:
        """The first step that did not come out as it was logged, if any."""
        for step, logged in self.logged.items():
            replayed = self.replayed[step]
            has_other_bits = not self.tolerance and replayed.fingerprint != logged.fingerprint
            if has_other_bits or replayed.gap(logged) > self.tolerance:
                return step
        return None


def replay_to(stored: StoredRun, step: int, ranks: Ranks) -> Replay:
    """Replay a run up to and including a step. Every rank calls this, and gets the same result."""
    run = stored.run
    recipe = run.recipe
    ranks = replace(ranks, is_exact=recipe.run.deterministic)
    with ranks.roll_call.sharing_errors(), with_oom_advice(recipe):
        start = _find_start(stored, step, ranks)
        saved = start.saved
        steps = range(start.state.step + 1, step + 1)
        logged = ranks.on_rank_zero(lambda: _logged_figures(run.folder, steps))
        if start.first_weights:
            init = recipe.init.model_copy(update={"weights": start.first_weights.path})
            run.recipe = recipe.model_copy(update={"init": init})
        datasets.number_classes(run, ranks)
        engine = make_engine(engine_type(recipe), run.recipe, run.assets)
        datasets.prepare(run, start, engine, ranks)
        state = stored.state
        mixture = Mixture(recipe, run.train, state.mixture_start, engine.training_rows, state.order_version)
        stored.check_step(step, mixture.total_steps)

    log.info("replaying steps %d to %d from %s", steps[0], step, saved.path if saved else "the first weights")
    with (
        with_oom_advice(recipe),
        closing(load_model(engine, start, ranks, mixture.total_steps)) as zero,
        closing(training_batches(engine, mixture, steps, ranks)) as batches,
        ranks.roll_call.sharing_errors(),
    ):
        stepper = InspectedStep(engine, zero, ranks, Meter(ranks.device))
        replayed = {}
        next_message = time.monotonic() + _SECONDS_PER_MESSAGE
        for number, micro_batches in zip(steps, batches, strict=True):
            ranks.expect_all()
            if number == step:
                result, reports = stepper.inspect(number, micro_batches)
            elif micro_batches:
                result = stepper.run(number, micro_batches, dict)
            if number == step or number in logged:
                replayed[number] = Figures.of({**result.means, "fingerprint": result.fingerprint})
            if time.monotonic() > next_message:
                next_message = time.monotonic() + _SECONDS_PER_MESSAGE
                log.info("at step %d of %d", number, step)
        if result.skipped:
            _blame_modules(reports, stepper.find_non_finite_modules(step, micro_batches))
        layout = f"ZeRO-{zero.stage} on {ranks.world} × {ranks.device.type}"

    # A resume may change `run.deterministic`. Only the steps that were exact have logged a fingerprint.
    is_exact = ranks.is_exact and all(figures.fingerprint for figures in logged.values())
    return Replay(
        step=step,
        source=saved.path if saved else None,
        layout=layout,
        logged=logged,
        replayed=replayed,
        tolerance=0.0 if is_exact else _ROUNDING[recipe.precision],
        result=result,
        micro_batches=worst_first(reports),
        samples=ranks.on_rank_zero(lambda: samples_of(mixture, step, engine)),
    )


def _find_start(stored: StoredRun, step: int, ranks: Ranks) -> Start:
    """Open the nearest sound checkpoint before a step, or else the run's first weights."""
    for path in ranks.on_rank_zero(partial(stored.checkpoints_before, step)):
        try:
            saved = open_on_rank_zero(partial(_open_held, path), ranks)
        except (DamagedHeader, FileNotFoundError) as error:  # A live job may just have pruned it.
            problem: str | None = str(error)
        else:
            problem = first_problem(saved, ranks)
        if not problem:
            return Start(RunState(**saved.header["state"]), saved)
        log.warning("%s, so the replay starts earlier", problem)
    if stored.parent:
        raise UserError(
            f"{stored.run.folder}: has no checkpoint before step {step}, and the one that it branched from, "
            f"{stored.parent['checkpoint']}, is gone or damaged"
        )
    weights = stored.run.recipe.init.weights
    first_weights = ranks.on_rank_zero(partial(SavedModel.find, weights)) if weights else None
    return Start(RunState(), first_weights=first_weights)


def _open_held(path: Path) -> SavedModel:
    return SavedModel.open(path).held()


def _logged_figures(folder: Path, steps: range) -> dict[int, Figures]:
    """Read the training rows of these steps."""
    rows = (row for row in read_rows(folder / METRICS) if row["step"] in steps and "grad_norm" in row)
    return {row["step"]: Figures.of(row) for row in rows}


def _blame_modules(reports: Sequence[MicroBatchReport], found: Mapping[int, list[str]]) -> None:
    """Give each report its non-finite modules, without those that are so in sound micro-batches too.

    Such a module means it, as one does that masks logits with minus infinity.
    """
    usual = {name for report in reports if report.is_finite for name in found[report.index]}
    for report in reports:
        report.non_finite_modules = [name for name in dict.fromkeys(found[report.index]) if name not in usual]


def worst_first(reports: Sequence[MicroBatchReport]) -> list[MicroBatchReport]:
    """Sort micro-batches: the non-finite ones, and then by how far loss or gradient is above the median."""
    finite = [report for report in reports if report.is_finite]
    usual_loss = median([abs(report.loss) for report in finite] or [0]) or 1
    usual_norm = median([report.gradient_norm for report in finite] or [0]) or 1

    def badness(report: MicroBatchReport) -> tuple[float, ...]:
        excess = max(report.loss / usual_loss, report.gradient_norm / usual_norm) if report.is_finite else 0
        has_bad_module = bool(report.non_finite_modules)
        return has_bad_module, not math.isfinite(report.loss), not report.is_finite, excess, -report.index

    return sorted(reports, key=badness, reverse=True)
