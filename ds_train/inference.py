"""`eval` and `predict`: use a run, checkpoint or export without DeepSpeed."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from data_tools.errors import UserError
from data_tools.reader import Dataset
from ds_train.checkpoint.folder import SavedModel
from ds_train.evaluate import DatasetPass, evaluate
from ds_train.faults import Faults
from ds_train.recipe import load_recipe, split_overrides, validate
from ds_train.registry import engine_type
from ds_train.run import open_datasets
from ds_train.runtime.ranks import DTYPES, Ranks
from ds_train.state import RunState
from ds_train.task import Engine
from ds_train.weights import check_fit, model_shapes, whole_model

log = logging.getLogger(__name__)


def evaluate_saved(saved: SavedModel, overrides: Sequence[str], ranks: Ranks) -> dict[str, dict[str, float]]:
    engine = _engine(saved, overrides)
    datasets = open_datasets(engine.recipe.data.val)
    if not datasets:
        raise UserError("nothing to evaluate on: pass data.val=DATASET")
    for dataset in datasets.values():
        engine.check_dataset(dataset)
    return evaluate(engine, _model(engine, saved, ranks), datasets, ranks, _faults(engine).note_bad_samples)


def predict_saved(saved: SavedModel, arguments: Sequence[str], ranks: Ranks) -> list[dict[str, Any]]:
    """Dotted keys and `precision` override the recipe. The others are the task's own."""
    pairs = split_overrides(arguments)
    overrides = [f"{key}={pairs.pop(key)}" for key in list(pairs) if "." in key or key == "precision"]
    engine = _engine(saved, overrides)
    options = validate(engine.predict_options, pairs, "command line")
    model, report = _model(engine, saved, ranks), _faults(engine).note_bad_samples

    def open_data(path: Path) -> DatasetPass:
        return DatasetPass(engine, model, Dataset(path), ranks, report)

    with torch.no_grad():
        return list(engine.predict(model, options, open_data))


def _engine(saved: SavedModel, overrides: Sequence[str]) -> Engine[Any]:
    recipe = load_recipe(saved.recipe, overrides)
    return engine_type(recipe.task)(recipe, saved.assets)


def _model(engine: Engine[Any], saved: SavedModel, ranks: Ranks) -> nn.Module:
    weights = saved.weights()
    check_fit(saved.path, weights, model_shapes(engine))
    model = whole_model(engine, weights).to(ranks.device)
    for parameter in model.parameters():  # Buffers stay fp32, as they do under DeepSpeed.
        parameter.data = parameter.data.to(DTYPES[engine.recipe.precision])
    return model.eval()


def _faults(engine: Engine[Any]) -> Faults:
    return Faults(
        engine.recipe,
        RunState(),
        lambda sample: log.warning("left out %(key)s in %(shard)s: %(error)s", sample),
    )
