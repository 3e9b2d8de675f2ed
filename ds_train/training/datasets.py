"""Get a run's datasets ready before its first step: one numbering of classes, and no missing shard."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from data_tools.reader import Dataset
from ds_train.data import classes
from ds_train.distributed.ranks import Ranks
from ds_train.run.folder import Run
from ds_train.task import Engine
from ds_train.training.resume import Start


def number_classes(run: Run, ranks: Ranks) -> None:
    """Give the training datasets one numbering of classes, from which a new run's assets are made."""
    table = ranks.on_rank_zero(partial(_new_table, run))
    run.train = {name: classes.renumbered(dataset, table) for name, dataset in run.train.items()}


def prepare(run: Run, start: Start, engine: Engine[Any], ranks: Ranks) -> Callable[[Dataset], Dataset]:
    """Give all of a run's datasets its model's classes, and refuse those that would end the job later.

    Returns:
        A function that gives any other dataset the same numbering of classes.
    """
    table = ranks.on_rank_zero(partial(_save_class_table, run, start))

    def match_classes(dataset: Dataset) -> Dataset:
        return classes.matched(dataset, table, engine)

    run.train = {name: match_classes(dataset) for name, dataset in run.train.items()}
    for dataset in [*run.train.values(), *run.val.values()]:
        ranks.on_rank_zero(dataset.check_shards)
        engine.check_dataset(dataset)
    engine.start_training(list(run.train.values()))
    run.val = {name: match_classes(dataset) for name, dataset in run.val.items()}
    return match_classes


def _new_table(run: Run) -> list[str]:
    weights = run.recipe.init.weights  # A URL has by now been replaced with its download.
    return classes.new_table(run.train.values(), weights if isinstance(weights, Path) else None)


def _save_class_table(run: Run, start: Start) -> list[str]:
    """Store the class names among the run's assets: the checkpoint's, or else the training data's."""
    table = classes.table_of(start.saved) if start.saved else []
    table = table or _new_table(run)
    if table:
        classes.write_table(table, run.assets)
    return table
