"""Use a run, checkpoint or export without DeepSpeed: for `eval`, `predict` and `ds_train.load`."""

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
from ds_train.modeling.building import make_engine
from ds_train.modeling.first_weights import restored_model
from ds_train.modeling.precision import DTYPES, place_model
from ds_train.recipe.loading import load_recipe, split_overrides
from ds_train.recipe.registry import engine_type
from ds_train.recipe.validation import validate
from ds_train.run.folder import open_datasets
from ds_train.run.guard import watched
from ds_train.run.state import RunState
from ds_train.task import Engine
from ds_train.training.evaluation import DatasetPass
from ds_train.training.failure_limits import FailureLimits
from ds_train.training.oom_advice import with_oom_advice
from ds_train.util.global_generators import preserving_globals

log = logging.getLogger(__name__)

# On `predict`'s command line, these and all dotted keys change the recipe. The others are the task's own.
_RECIPE_KEYS = ("precision", "task")


class LoadedModel:
    """A trained model, as `ds_train.load` returns it.

    Attributes:
        model: A plain `nn.Module` in evaluation mode.
        recipe: The recipe that it was trained with.
        assets: The folder with its tokenizer, and whatever else it needs besides weights.
    """

    def __init__(self, engine: Engine[Any], saved: SavedModel, ranks: Ranks) -> None:
        self._engine = engine
        self._ranks = ranks
        self._saved = saved  # Its assets are read later, so it must not be pruned.
        self.recipe = engine.recipe
        self.assets = saved.assets
        require_sound(saved)
        self.model = restored_model(engine, saved.weights(), saved.path).whole().eval()
        place_model(self.model, ranks.device, DTYPES[engine.recipe.precision])

    @torch.no_grad()
    def predict(self, **options: Any) -> list[dict[str, Any]]:
        """Make the task's predictions, leaving the caller's random generators as they were.

        Args:
            options: The keys of `ds-train predict`, such as `text="a dog"` or `data="data/val"`.

        Returns:
            The rows that `ds-train predict` would print.
        """
        _require_predict(self._engine)
        limits = FailureLimits(self.recipe, RunState())
        passes: list[DatasetPass] = []

        def open_data(path: Location | str | None) -> DatasetPass:
            path = path or next((entry.path for entry in self.recipe.data.val.values()), None)
            if not path:
                raise UserError("no data to look through: pass data=DATASET")
            dataset = self._match_classes(Dataset(path, self.recipe.data.remote.options))
            passes.append(self._pass_over(dataset, limits))
            return passes[-1]

        checked = validate(self._engine.predict_options, options, "predict")
        with preserving_globals(self._ranks.device):
            rows = list(self._engine.predict(self.model, checked, open_data, RankTeam(self._ranks)))
        for dataset_pass in passes:
            coverage = dataset_pass.coverage()
            if coverage:
                path = dataset_pass.dataset.path
                log.info("%s: used %d samples, and left out %d bad ones", path, *coverage.values())
        return rows

    def _pass_over(self, dataset: Dataset, limits: FailureLimits) -> DatasetPass:
        return DatasetPass(
            self._engine,
            self.model,
            dataset,
            self._ranks,
            report=limits.note_bad_samples,
            match_classes=self._match_classes,
        )

    def _match_classes(self, dataset: Dataset) -> Dataset:
        return classes.matched(dataset, classes.table_of(self._saved), self._engine)


def load_saved(path: Path, device: str, precision: str) -> LoadedModel:
    """Load a run, checkpoint or export into this process, for `ds_train.load`."""
    saved = SavedModel.find(path)
    ranks = Ranks(device=torch.device(device))
    with preserving_globals(ranks.device):
        return LoadedModel(_engine_of(saved, [f"precision={precision}"]), saved, ranks)


def evaluate_saved(saved: SavedModel, overrides: Sequence[str], ranks: Ranks) -> dict[str, dict[str, float]]:
    """Compute each validation set's metrics, with how many samples they cover.

    Args:
        overrides: `key=value` changes to the saved recipe.
    """
    saved = ranks.on_rank_zero(lambda: saved)  # In a live run, each rank may have found another checkpoint.
    engine = _engine_of(saved, overrides)
    datasets = open_datasets(engine.recipe.data.val, engine.recipe)
    if not datasets:
        raise UserError("nothing to evaluate on: pass data.val=DATASET")
    for dataset in datasets.values():
        ranks.on_rank_zero(dataset.check_shards)
        engine.check_dataset(dataset)
    table = classes.table_of(saved)
    datasets = {name: classes.matched(dataset, table, engine) for name, dataset in datasets.items()}

    with watched(engine.recipe, ranks), with_oom_advice(engine.recipe, training=False):
        loaded = LoadedModel(engine, saved, ranks)
        limits = FailureLimits(engine.recipe, RunState())
        return {name: loaded._pass_over(dataset, limits).scores() for name, dataset in datasets.items()}


def predict_saved(saved: SavedModel, arguments: Sequence[str], ranks: Ranks) -> list[dict[str, Any]]:
    """Make the task's predictions.

    Args:
        arguments: `key=value` pairs: the task's own options, and changes to the saved recipe.
    """
    pairs = split_overrides(arguments)
    options = {key: value for key, value in pairs.items() if "." not in key and key not in _RECIPE_KEYS}
    overrides = [f"{key}={value}" for key, value in pairs.items() if key not in options]
    saved = ranks.on_rank_zero(lambda: saved)
    engine = _engine_of(saved, overrides)
    _require_predict(engine)
    validate(engine.predict_options, options, "command line")  # Before the weights are read.
    with watched(engine.recipe, ranks), with_oom_advice(engine.recipe, training=False):
        return LoadedModel(engine, saved, ranks).predict(**options)


def _require_predict(engine: Engine[Any]) -> None:
    if type(engine).predict is Engine.predict:
        raise UserError(f"the {engine.recipe.task} task makes no predictions: it defines no `predict`")


def _engine_of(saved: SavedModel, overrides: Sequence[str]) -> Engine[Any]:
    recipe = load_recipe(saved.recipe, overrides)
    return make_engine(engine_type(recipe), recipe, saved.assets)
