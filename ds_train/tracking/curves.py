"""Read the curves in runs' metrics.jsonl, and draw them with matplotlib."""

import logging
import math
from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from data_tools.errors import UserError
from ds_train.checkpoint.header import RUN_HEADER
from ds_train.recipe.registry import suggest
from ds_train.run.folder import METRICS
from ds_train.tracking.metrics_file import read_rows

log = logging.getLogger(__name__)

MAX_PANELS = 60
_USUAL_EVALUATIONS = 8
_COLUMNS = 3
_PANEL_INCHES = (4.6, 3.2)
# A longer curve is drawn as this many means, in a band from each stretch's lowest value to its highest.
_MAX_POINTS = 400
_MAX_MARKED_POINTS = 30
_LINE_STYLES = ("-", "--", ":", "-.")


@dataclass
class Curve:
    """One metric's values, and the step of each."""

    steps: "array[float]" = field(default_factory=lambda: array("d"))
    values: "array[float]" = field(default_factory=lambda: array("d"))


def read_curves(run: Path) -> dict[str, Curve]:
    """Return a run's curves by their metric's name, in the order in which they were first logged."""
    if not ((run / METRICS).is_file() or (run / RUN_HEADER).is_file()):
        raise UserError(f"{run}: is not a run folder" if run.exists() else f"{run}: no such run")
    curves: dict[str, Curve] = defaultdict(Curve)
    for row in read_rows(run / METRICS):
        for name, value in row.items():
            if name != "step" and isinstance(value, int | float):
                curves[name].steps.append(row["step"])
                curves[name].values.append(value)
    if not curves:
        log.warning("%s: has logged nothing yet", run)
    return dict(curves)


def choose_metrics(runs: Iterable[Mapping[str, Curve]], patterns: Sequence[str]) -> list[str]:
    """Name the metrics to draw: those that match `patterns`, or the usual ones if there are no patterns."""
    logged = list(dict.fromkeys(name for curves in runs for name in curves))
    if not logged:
        raise UserError("there is nothing to draw")
    if not patterns:
        return _usual(logged) or logged[:MAX_PANELS]
    chosen = []
    for pattern in patterns:
        matching = [name for name in logged if name == pattern or fnmatchcase(name, pattern)]
        if not matching:
            raise UserError(f"--metric: no run has logged {pattern!r}; {suggest(pattern, logged)}")
        chosen += [name for name in matching if name not in chosen]
    if len(chosen) > MAX_PANELS:
        raise UserError(f"--metric: {len(chosen)} metrics match, and a picture holds at most {MAX_PANELS}")
    return chosen


def _usual(logged: Sequence[str]) -> list[str]:
    """Choose the loss, the first few evaluation metrics, one learning rate, the gradient norm and speed."""
    not_scores = ("eval/*/samples", "eval/*/bad_samples", "eval/*/loss/*")
    evaluations = [
        name
        for name in logged
        if name.startswith("eval/") and not any(fnmatchcase(name, pattern) for pattern in not_scores)
    ]
    rates = [name for name in logged if name.startswith("lr/")]
    usual = ["loss", *evaluations[:_USUAL_EVALUATIONS], *rates[:1], "grad_norm", "samples_per_second"]
    return [name for name in usual if name in logged]


def draw(runs: Mapping[str, Mapping[str, Curve]], names: Sequence[str], out: Path) -> None:
    """Save a picture with a panel for each of the metrics `names`, and a colour for each run.

    Args:
        runs: Each run's curves, by its label.
        out: The file. Its suffix chooses the format.
    """
    columns = min(_COLUMNS, len(names))
    rows = math.ceil(len(names) / columns)
    styles: list[dict[str, Any]] = [
        {"color": f"C{index}", "linestyle": _LINE_STYLES[index // 10 % len(_LINE_STYLES)]}
        for index in range(len(runs))
    ]
    width, height = _PANEL_INCHES
    legend_inches = 0.25 * math.ceil(len(runs) / columns)
    # Names are plain text, even with a dollar sign.
    with matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none"}):
        figure = Figure((columns * width, rows * height + legend_inches), layout="constrained")
        for position, name in enumerate(names, 1):
            axes = figure.add_subplot(rows, columns, position, title=name, xlabel="step")
            axes.grid(alpha=0.3)
            for curves, style in zip(runs.values(), styles, strict=True):
                if name in curves:
                    _draw_curve(axes, curves[name], style)
        handles = [Line2D([], [], **style) for style in styles]
        figure.legend(handles, list(runs), loc="outside upper center", ncols=columns, frameon=False)
        figure.savefig(out, dpi=120)


def _draw_curve(axes: Any, curve: Curve, style: Mapping[str, Any]) -> None:
    """Draw every point of a short curve. A long one becomes means, in a band that still shows its spikes."""
    steps = np.asarray(curve.steps)
    values = np.asarray(curve.values)
    if len(values) <= _MAX_POINTS:
        axes.plot(steps, values, marker="." if len(values) <= _MAX_MARKED_POINTS else "", **style)
        return
    middles = [stretch.mean() for stretch in np.array_split(steps, _MAX_POINTS)]
    stretches = np.array_split(values, _MAX_POINTS)
    lowest = [stretch.min() for stretch in stretches]
    highest = [stretch.max() for stretch in stretches]
    axes.fill_between(middles, lowest, highest, color=style["color"], alpha=0.2, linewidth=0)
    axes.plot(middles, [stretch.mean() for stretch in stretches], **style)
