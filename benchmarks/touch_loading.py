"""Loading touch clips, against four full-size files that are resized and augmented on the CPU."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from benchmarks.corpus import generated
from benchmarks.timing import Comparison, race
from data_tools.packing.conversion import Conversion
from data_tools.packing.writer import PackOptions, write_dataset
from data_tools.reader import Dataset
from data_tools.sources import touch
from ds_train.data.loader import Job, load
from ds_train.data.mixture import Pick
from ds_train.distributed.ranks import Ranks
from ds_train.engines.touch_align import colours
from ds_train.engines.touch_align.engine import TouchAlignEngine
from ds_train.modeling.assets import write_assets
from ds_train.recipe.loading import load_recipe
from ds_train.task import Context

_FRAMES, _BATCH, _SIZE = 99, 16, 224


def plain_clip(paths: list[Path], rng: np.random.Generator) -> Tensor:
    """It uses our colour jitter, on one clip at a time."""
    frames = [
        Image.open(path).convert("RGB").resize((_SIZE, _SIZE), Image.Resampling.BILINEAR) for path in paths
    ]
    pixels = torch.from_numpy(np.stack(list(map(np.asarray, frames)))).flip(
        [axis for axis in (1, 2) if rng.random() < 0.5]
    )
    images = colours.jittered(colours.to_images(pixels[None]), colours.collate([colours.draw("full", rng)]))
    return colours.normalised(images, colours.TOUCH)


def measure(folder: Path) -> Iterator[str]:
    (folder / "press").mkdir()
    paths = [folder / "press" / f"{at:03d}.jpg" for at in range(_FRAMES)]
    for at, path in enumerate(paths):
        path.write_bytes(generated((at,), (640, 480), 90))
    (folder / "press.csv").write_text("touch,sensor,item\npress,gelsight,one\n")
    write_dataset(
        touch.source([folder / "press.csv"]), folder / "resized", PackOptions(conversion=Conversion(_SIZE))
    )
    dataset, rng = Dataset(folder / "resized"), np.random.default_rng(0)
    recipe: Any = load_recipe("touch-align/vit-l14-stage1", ["model.clip=null"])
    write_assets(TouchAlignEngine, recipe, [dataset], folder / "stage1")
    engine = TouchAlignEngine(recipe, folder / "stage1")
    batches = rng.permutation(_FRAMES - 3).reshape(-1, _BATCH).tolist()
    jobs = [Job([Pick(0, row) for row in rows], Context(True, "clips"), 0, 0) for rows in batches]

    def ours(augmenting: bool) -> None:
        for part in load(engine, [dataset], jobs, 0, Ranks()):
            if augmenting:
                engine.touch_patches(part.batch)

    def plain() -> None:
        for rows in batches:
            torch.cat([plain_clip(paths[row : row + 4], rng) for row in rows])

    times = race({"ours": lambda: ours(False), "augmented": lambda: ours(True), "plain": plain}, rounds=7)
    yield Comparison("Loading touch clips", times["ours"], "files", times["plain"], _FRAMES - 3).row()
    yield Comparison(
        "… augmented on that core too", times["augmented"], "files", times["plain"], _FRAMES - 3
    ).row()
