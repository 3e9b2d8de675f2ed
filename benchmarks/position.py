"""Time finding a rank's samples late in a run over a billion, against finding its first ones."""

from functools import partial
from types import SimpleNamespace
from typing import Any

from benchmarks.timing import Comparison, race
from data_tools.shards.manifest import Manifest
from ds_train.data.loader import step_jobs
from ds_train.data.mixture import Mixture
from ds_train.distributed.ranks import Ranks
from ds_train.recipe.loading import load_recipe


def compare() -> Comparison:
    """Compare step 10⁷ with step 0.

    The dataset is a stand-in, because the order depends only on a dataset's size and fingerprint.
    """
    settings = [
        "data.train=billion",
        "train.steps=20000000",
        "train.global_batch=4096",
        "train.micro_batch=32",
    ]
    recipe = load_recipe("video-text/base", settings)
    dataset: Any = SimpleNamespace(path="billion", groups={"clips": range(10**9)}, manifest=Manifest())

    def find(done: int) -> None:
        step_jobs(Mixture(recipe, {"billion": dataset}), done + 1, Ranks(rank=3, world=8))

    times = race({"late": partial(find, 10**7), "first": partial(find, 0)}, rounds=50)
    name = "Data position at step 10⁷ of 10⁹ samples"
    return Comparison(name, times["late"], "step 0", times["first"], None, is_cost=True)
