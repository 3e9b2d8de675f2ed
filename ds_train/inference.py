"""`eval` and `predict`: use a run, checkpoint or export without DeepSpeed."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from data_tools.errors import UserError
from data_tools.reader import Dataset
from ds_train.advice import advising
from ds_train.checkpoint.saved import SavedModel
from ds_train.checkpoint.verify import require_sound
from ds_train.evaluate import DatasetPass
from ds_train.faults import Faults
from ds_train.recipe import load_recipe, split_overrides, validate
from ds_train.registry import engine_type
from ds_train.run import open_datasets
from ds_train.runtime.ranks import Ranks
from ds_train.state import RunState
from ds_train.task import Engine
from ds_train.team import RankTeam
from ds_train.tensors import check_fit
from ds_train.weights import model_shapes, set_precision, whole_model

_RECIPE_KEYS = ("precision", "task")


def evaluate_saved(saved: SavedModel, overrides: Sequence[str], ranks: Ranks) -> dict[str, dict[str, float]]:
    engine = _engine(saved, overrides)
    datasets = open_datasets(engine.recipe.data.val, engine.recipe)
    if not datasets:
        raise UserError("nothing to evaluate on: pass data.val=DATASET")
    for dataset in datasets.values():
        engine.check_dataset(dataset)
    with advising(engine.recipe, training=False):
        loaded = LoadedModel(engine, saved, ranks)
        return {name: loaded._pass_over(dataset).metrics() for name, dataset in datasets.items()}


def predict_saved(saved: SavedModel, arguments: Sequence[str], ranks: Ranks) -> list[dict[str, Any]]:
    """Dotted keys, `precision` and `task` override the recipe. The others are the task's own."""
    pairs = split_overrides(arguments)
    overrides = [f"{key}={pairs.pop(key)}" for key in list(pairs) if "." in key or key in _RECIPE_KEYS]
    engine = _engine(saved, overrides)
    validate(engine.predict_options, pairs, "command line")  # Before the weights are read.
    with advising(engine.recipe, training=False):
        return LoadedModel(engine, saved, ranks).predict(**pairs)


def load_saved(path: Path, device: str, precision: str) -> "LoadedModel":
    saved = SavedModel.find(path)
    return LoadedModel(_engine(saved, [f"precision={precision}"]), saved, Ranks(device=torch.device(device)))


class LoadedModel:
    """`model` is a plain module in evaluation mode. `assets` is the folder with its tokenizer."""

    def __init__(self, engine: Engine[Any], saved: SavedModel, ranks: Ranks) -> None:
        self._engine, self._ranks, self._faults = engine, ranks, Faults(engine.recipe, RunState())
        self.recipe, self.assets = engine.recipe, saved.assets
        require_sound(saved)
        weights = saved.weights()
        check_fit(saved.path, weights, model_shapes(engine))
        self.model = whole_model(engine, weights).to(ranks.device).eval()
        set_precision(self.model, engine.recipe.precision)

    @torch.no_grad()
    def predict(self, **options: Any) -> list[dict[str, Any]]:
        """Takes the keys of `ds-train predict`, and returns the rows that it prints."""

        def open_data(path: Path | str | None) -> DatasetPass:
            if not (path := path or next((entry.path for entry in self.recipe.data.val.values()), None)):
                raise UserError("no data to look through: pass data=DATASET")
            return self._pass_over(Dataset(path, self.recipe.data.remote.options))

        chosen = validate(self._engine.predict_options, options, "predict")
        return list(self._engine.predict(self.model, chosen, open_data, RankTeam(self._ranks)))

    def _pass_over(self, dataset: Dataset) -> DatasetPass:
        return DatasetPass(self._engine, self.model, dataset, self._ranks, self._faults.note_bad_samples)


def _engine(saved: SavedModel, overrides: Sequence[str]) -> Engine[Any]:
    recipe = load_recipe(saved.recipe, overrides)
    return engine_type(recipe)(recipe, saved.assets)
