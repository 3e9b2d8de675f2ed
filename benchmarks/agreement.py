"""Measure how far the loss curve moves between layouts in each precision, and between two seeds."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from data_tools.generators import moving_shapes
from data_tools.packing.writer import PackOptions, write_dataset
from ds_train.distributed.ranks import Ranks
from ds_train.recipe.loading import load_recipe
from ds_train.recipe.registry import engine_type

_PRECISIONS = ("fp32", "bf16", "fp16")
_SETTINGS = [
    "train.steps=20",
    "train.global_batch=8",
    "train.micro_batch=4",
    "inputs.frames=2",
    "inputs.crop=frame",
    "model.text.dropout=0.1",
    "log.tensorboard=false",
]


def generate_data(folder: Path) -> None:
    write_dataset(moving_shapes.source("train", 256, 0), folder / "shapes", PackOptions())


def table(folder: Path) -> Iterator[str]:
    """Tabulate the largest relative gaps between the runs that this module left in `folder`."""

    def losses(run: str) -> np.ndarray:
        lines = (folder / run / "metrics.jsonl").read_text().splitlines()
        return np.array([json.loads(line)["loss"] for line in lines])

    def gap(first: str, second: str) -> str:
        return f"{np.abs(losses(second) / losses(first) - 1).max():.1e}"

    yield "\n| Largest relative gap in 20 losses | |\n|---|---|"
    for precision in _PRECISIONS:
        between_layouts = gap(f"{precision}-1", f"{precision}-2")
        yield f"| {precision}: 1 rank at ZeRO-1 against 2 ranks at ZeRO-3 | {between_layouts} |"
    yield f"| fp32: two seeds | {gap('fp32-2', 'reseeded')} |"


def _train(folder: Path, ranks: Ranks) -> None:
    """Train in each precision: at ZeRO-1 on one rank, or at ZeRO-3 on several with a second seed too."""
    from ds_train.trainer import train

    runs = {f"{precision}-{ranks.world}": f"precision={precision}" for precision in _PRECISIONS}
    if ranks.world > 1:
        runs["reseeded"] = "run.seed=1"
    for name, change in runs.items():
        own = [change, f"deepspeed={'zero3' if ranks.world > 1 else 'zero1'}", f"run.dir={folder / name}"]
        recipe = load_recipe("video-text/tiny", [*_SETTINGS, *own, f"data.train={folder / 'shapes'}"])
        train(recipe, engine_type(recipe), ranks)


if __name__ == "__main__":
    with Ranks.join() as joined:
        _train(Path(sys.argv[-1]), joined)
