"""`eval` and `predict`: use a run, checkpoint or export without DeepSpeed."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from data_tools.errors import UserError
from data_tools.reader import Dataset
from data_tools.storage.location import Location
from ds_train.checkpoint.saved import SavedModel
from ds_train.checkpoint.verify import require_sound
from ds_train.data import classes
from ds_train.distributed.ranks import Ranks
from ds_train.distributed.team import RankTeam
from ds_train.modeling.building import model_shapes
from ds_train.modeling.first_weights import whole_model
from ds_train.modeling.precision import DTYPES, place_model
from ds_train.recipe.loading import load_recipe, split_overrides
from ds_train.recipe.registry import engine_type
from ds_train.recipe.validation import validate
from ds_train.run.folder import open_datasets
from ds_train.run.state import RunState
from ds_train.task import Engine
from ds_train.tensors.stored import check_fit
from ds_train.training.evaluation import DatasetPass
from ds_train.training.failure_limits import FailureLimits
from ds_train.training.oom_advice import with_oom_advice
from ds_train.util.global_generators import preserving_globals

log = logging.getLogger(__name__)

_RECIPE_KEYS = ("precision", "task")


def evaluate_saved(saved: SavedModel, overrides: Sequence[str], ranks: Ranks) -> dict[str, dict[str, float]]:
    """Return each validation set's metrics, with how many samples they cover."""
    saved = ranks.on_rank_zero(lambda: saved)  # In a live run, each rank may have found another checkpoint.
    engine = _engine(saved, overrides)
    datasets = open_datasets(engine.recipe.data.val, engine.recipe)
    if not datasets:
        raise UserError("nothing to evaluate on: pass data.val=DATASET")
    for dataset in datasets.values():
        ranks.on_rank_zero(dataset.check_shards)
        engine.check_dataset(dataset)
    table = classes.table_of(saved)
    datasets = {name: classes.matched(dataset, table, engine) for name, dataset in datasets.items()}
    with with_oom_advice(engine.recipe, training=False):
        loaded = LoadedModel(engine, saved, ranks)
        faults = FailureLimits(engine.recipe, RunState())
        return {name: loaded._pass_over(dataset, faults).scores() for name, dataset in datasets.items()}


def predict_saved(saved: SavedModel, arguments: Sequence[str], ranks: Ranks) -> list[dict[str, Any]]:
    """Dotted keys, `precision` and `task` override the recipe. The others are the task's own."""
    pairs = split_overrides(arguments)
    overrides = [f"{key}={pairs.pop(key)}" for key in list(pairs) if "." in key or key in _RECIPE_KEYS]
    saved = ranks.on_rank_zero(lambda: saved)
    engine = _engine(saved, overrides)
    _require_predict(engine)
    validate(engine.predict_options, pairs, "command line")  # Before the weights are read.
    with with_oom_advice(engine.recipe, training=False):
        return LoadedModel(engine, saved, ranks).predict(**pairs)


def load_saved(path: Path, device: str, precision: str) -> "LoadedModel":
    saved = SavedModel.find(path)
    ranks = Ranks(device=torch.device(device))
    with preserving_globals(ranks.device):
        return LoadedModel(_engine(saved, [f"precision={precision}"]), saved, ranks)


class LoadedModel:
    """`model` is a plain module in evaluation mode. `assets` is the folder with its tokenizer."""

    def __init__(self, engine: Engine[Any], saved: SavedModel, ranks: Ranks) -> None:
        self._engine, self._ranks = engine, ranks
        self._saved = saved  # Its assets are read later, so it must not be pruned.
        self.recipe, self.assets = engine.recipe, saved.assets
        require_sound(saved)
        weights = saved.weights()
        check_fit(saved.path, weights, model_shapes(engine))
        self.model = whole_model(engine, weights).eval()
        place_model(self.model, ranks.device, DTYPES[engine.recipe.precision])

    @torch.no_grad()
    def predict(self, **options: Any) -> list[dict[str, Any]]:
        """Takes the keys of `ds-train predict`, and returns the rows that it prints."""
        _require_predict(self._engine)
        faults = FailureLimits(self.recipe, RunState())
        passes: list[DatasetPass] = []

        def open_data(path: Location | str | None) -> DatasetPass:
            path = path or next((entry.path for entry in self.recipe.data.val.values()), None)
            if not path:
                raise UserError("no data to look through: pass data=DATASET")
            dataset = self._match_classes(Dataset(path, self.recipe.data.remote.options))
            passes.append(self._pass_over(dataset, faults))
            return passes[-1]

        chosen = validate(self._engine.predict_options, options, "predict")
        with preserving_globals(self._ranks.device):
            rows = list(self._engine.predict(self.model, chosen, open_data, RankTeam(self._ranks)))
        for one in passes:
            coverage = one.coverage()
            if coverage:
                used, bad = coverage["samples"], coverage["bad_samples"]
                log.info("%s: used %d samples, and left out %d bad ones", one.dataset.path, used, bad)
        return rows

    def _pass_over(self, dataset: Dataset, faults: FailureLimits) -> DatasetPass:
        report = faults.note_bad_samples
        return DatasetPass(
            self._engine, self.model, dataset, self._ranks, report, match_classes=self._match_classes
        )

    def _match_classes(self, dataset: Dataset) -> Dataset:
        return classes.matched(dataset, classes.table_of(self._saved), self._engine)


def _require_predict(engine: Engine[Any]) -> None:
    if type(engine).predict is Engine.predict:
        raise UserError(f"the {engine.recipe.task} task makes no predictions: it defines no `predict`")


def _engine(saved: SavedModel, overrides: Sequence[str]) -> Engine[Any]:
    recipe = load_recipe(saved.recipe, overrides)
    return engine_type(recipe)(recipe, saved.assets)
