"""Write what a replay found as text."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from ds_train.commands.replay.inspection import MicroBatchReport
from ds_train.commands.replay.replaying import Figures, Replay


def describe(replay: Replay) -> str:
    """Return the whole report: the verdict, a table of the micro-batches, and their samples."""
    sections = [_verdict(replay), _non_finite(replay), _table(replay.micro_batches), _samples(replay)]
    return "\n\n".join(filter(None, map("\n".join, sections)))


def _verdict(replay: Replay) -> Iterator[str]:
    """Say whether the log was reproduced, and show the figures that say so."""
    step = replay.step
    yield f"Step {step}, replayed from {replay.source or 'the first weights'} at {replay.layout}"
    shown = sorted({replay.first_difference or step, step})
    rows = [("step", "", "loss", "fingerprint")]
    for number in shown:
        for label, figures in (("logged", replay.logged), ("replayed", replay.replayed)):
            if number in figures:
                rows.append((str(number), label, *_cells(figures[number])))
    yield from _aligned(rows)

    if step not in replay.logged:
        yield f"Step {step} has no row in metrics.jsonl to compare with."
    if replay.tolerance and replay.logged:
        yield (
            "The run was not exact (run.deterministic), so only its losses are compared, "
            f"to rounding: a relative gap of {replay.tolerance:g}."
        )
    if replay.first_difference:
        yield f"NOT REPRODUCED: the first logged step that differs is {replay.first_difference}."
        yield (
            "Look for a change in the task's code, the first weights, or the packages and the device model "
            "in run.json. If there is none, suspect the hardware of the run or of this replay."
        )
    elif replay.logged:
        which = "" if step in replay.logged else f" up to step {max(replay.logged)}"
        gap = max(replay.replayed[number].gap(logged) for number, logged in replay.logged.items())
        how = f"rounding; the largest gap is {gap:.2g}" if replay.tolerance else "the bit"
        yield f"Reproduced{which} to {how}."


def _cells(figures: Figures) -> tuple[str, str]:
    return "none" if math.isnan(figures.loss) else repr(figures.loss), figures.fingerprint or "none"


def _non_finite(replay: Replay) -> Iterator[str]:
    """For a skipped step, say where its worst micro-batch first left the finite numbers."""
    if not replay.result.skipped:
        return
    yield f"The step was skipped: {replay.result.skipped}."
    worst = replay.micro_batches[0]
    if worst.non_finite_modules:
        module = worst.non_finite_modules[0]
        yield f"The first module with a non-finite output is {module}, in micro-batch {worst.index}."
    elif not worst.is_finite:
        place = "backward pass" if math.isfinite(worst.loss) else "task's loss"
        yield f"No module's output explains it, so it arises in the {place}, in micro-batch {worst.index}."


def _table(reports: Sequence[MicroBatchReport]) -> Iterator[str]:
    """List each micro-batch's losses and gradient norms."""
    yield "Micro-batches, worst first, with the norm of their part of the gradient in each parameter group:"
    terms = list(dict.fromkeys(name for report in reports for name in report.losses if name != "loss"))
    losses = ["loss", *terms] if len(terms) > 1 else ["loss"]
    groups = list(reports[0].gradient_norms)
    rows = [("micro-batch", *losses, "grad_norm", *(f"grad_norm/{group}" for group in groups))]
    for report in reports:
        values = [*map(report.losses.get, losses), report.gradient_norm, *report.gradient_norms.values()]
        rows.append((str(report.index), *("-" if value is None else f"{value:.4g}" for value in values)))
    yield from _aligned(rows)


def _samples(replay: Replay) -> Iterator[str]:
    """List the samples of each micro-batch, in the table's order."""
    by_micro_batch: dict[int, list[dict[str, Any]]] = defaultdict(list)
    for sample in replay.samples:
        by_micro_batch[sample["micro_batch"]].append(sample)
    rows = [("micro-batch", "row", "id", "shard", "")]
    for report in replay.micro_batches:
        for sample in by_micro_batch[report.index]:
            error = report.bad_samples.get(sample["row"])
            sample_id = json.dumps(sample["id"], ensure_ascii=False)  # It may hold control characters.
            note = f"left out: {error}" if error else ""
            rows.append((str(report.index), str(sample["row"]), sample_id, sample["shard"], note))
    yield "Samples:"
    yield from _aligned(rows)


def _aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
