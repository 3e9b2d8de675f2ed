"""Draw the README's picture: a run that is killed and moved three times, over one that is left alone."""

import json
import math
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.launcher import BIN, started
from data_tools.generators import buildings
from data_tools.packing.writer import PackOptions, write_dataset
from ds_train.checkpoint.saved import SavedModel

_STEPS = 200
_LEG = 50
_SAVE_EVERY = 10
_WIDTH = 860
_HEIGHT = 300
_LEFT = 50
_RIGHT = 845
_TOP = 50
_BOTTOM = 260


class Layout(NamedTuple):
    """The hardware settings of one leg of the moved run, and its colour in the picture."""

    ranks: int
    preset: str
    workers: int
    colour: str


_LAYOUTS = [
    Layout(1, "zero1", 0, "#0072b2"),
    Layout(2, "zero3", 1, "#d55e00"),
    Layout(3, "zero2", 0, "#009e73"),
    Layout(4, "zero1", 0, "#a04f9b"),
]


def _logged(run: Path, key: str = "loss") -> list[Any]:
    lines = (run / "metrics.jsonl").read_text().split("\n")[:-1] if (run / "metrics.jsonl").exists() else []
    return [row[key] for row in map(json.loads, lines) if key in row]


def _train(data: Path, run: Path, layout: Layout, killed_at: int) -> int:
    """Train on one layout, kill the job at step `killed_at`, and return its latest checkpoint's step."""
    keys = [
        f"data.train={data}",
        f"run.dir={run}",
        f"train.steps={_STEPS}",
        f"checkpoint.every={_SAVE_EVERY}",
        "train.global_batch=16",
        "train.micro_batch=4",
        "precision=bf16",
        "run.deterministic=true",
    ]
    own = [f"deepspeed={layout.preset}", f"data.workers={layout.workers}", f"--ranks={layout.ranks}"]
    options = ["optim.lr=5e-4", "model.dropout=0.1", "checkpoint={keep_lowest: [], keep_highest: []}"]
    with started([str(BIN / "ds-train"), "train", "polygon/tiny", *keys, *own, *options]) as job:
        while job.poll() is None and len(_logged(run)) < killed_at:
            time.sleep(0.2)
        if job.returncode:
            sys.exit("".join(job.stdout or ()))
    return SavedModel.find(run).header["step"]


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def _svg(alone: list[float], moved: list[float], ends: list[int], verdict: str) -> Iterator[str]:
    """Yield the picture's SVG elements. `ends` has the last step of each leg of the moved run."""
    low = math.floor(2 * min(alone)) / 2
    high = math.ceil(2 * max(alone)) / 2

    def x(step: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * step / _STEPS, 1)

    def y(loss: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (loss - low) / (high - low), 1)

    def curve(losses: list[float], steps: range, colour: str, width: float) -> str:
        points = " ".join(f"{x(step)},{y(losses[step - 1])}" for step in steps)
        return f'<polyline points="{points}" stroke="{colour}" stroke-width="{width}" fill="none"/>'

    def text(across: float, down: float, words: object, colour: str = "#555", anchor: str = "middle") -> str:
        return f'<text x="{across}" y="{down}" fill="{colour}" text-anchor="{anchor}">{words}</text>'

    yield (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" font-family="sans-serif" '
        'font-size="13" stroke-linejoin="round">\n<rect width="100%" height="100%" fill="white"/>'
    )
    for loss in (half / 2 for half in range(round(2 * low), round(2 * high) + 1)):
        yield f'<path d="M{_LEFT} {y(loss)}H{_RIGHT}" stroke="#eee"/>' + text(_LEFT - 12, y(loss) + 4, loss)
    yield from (text(x(step), _BOTTOM + 18, step) for step in range(0, _STEPS + 1, _LEG // 2))
    yield text(x(_STEPS / 2), _HEIGHT - 6, "step") + text(_LEFT - 20, _TOP - 14, "loss")
    yield curve(alone, range(1, _STEPS + 1), "#d4d4d4", 8)
    for layout, (start, end) in zip(_LAYOUTS, pairwise([0, *ends]), strict=True):
        middle = x((start + end) / 2)
        yield curve(moved, range(max(start, 1), end + 1), layout.colour, 1.8)
        yield text(middle, 20, f"{_counted(layout.ranks, 'rank')}, {layout.preset}", layout.colour)
        yield text(middle, 37, _counted(layout.workers, "loader worker"), layout.colour)
        if start:
            yield f'<path d="M{x(start)} 8V{_BOTTOM}" stroke="#999" stroke-dasharray="4"/>'
            yield text(x(start) + 5, _TOP + 16, "kill -9", anchor="start")
    yield text(_RIGHT, _TOP + 80, "grey: never interrupted", anchor="end")
    yield text(_RIGHT, _TOP + 98, verdict, anchor="end")
    yield "</svg>"


def draw(out: Path) -> None:
    """Make both runs, write the picture to `out`, and say whether they are the same."""
    with tempfile.TemporaryDirectory() as temporary:
        data, alone, moved = (Path(temporary, name) for name in ("data", "alone", "moved"))
        write_dataset(buildings.source("train", 2048, 0), data, PackOptions())
        _train(data, alone, _LAYOUTS[0], _STEPS + 1)
        ends = [
            _train(data, moved, layout, leg * _LEG + _SAVE_EVERY // 2)
            for leg, layout in enumerate(_LAYOUTS, 1)
        ]
        curves = [_logged(run) for run in (alone, moved)]
        fingerprints = [_logged(run, "fingerprint") for run in (alone, moved)]
    if curves[0] != curves[1] or fingerprints[0] != fingerprints[1]:
        sys.exit("The two runs differ.")
    verdict = f"both end with the weights {fingerprints[0][-1]}"
    out.write_text("\n".join(_svg(curves[0], curves[1], ends, verdict)) + "\n")
    print(f"All {len(curves[0])} losses and fingerprints are equal; {verdict}.")


if __name__ == "__main__":
    draw(Path(sys.argv[1]))
