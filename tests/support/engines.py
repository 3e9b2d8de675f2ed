import tempfile
from pathlib import Path

import numpy as np
import torch

from data_tools.reader import Dataset
from ds_train.checkpoint.export import ExportOptions, write_weights
from ds_train.checkpoint.header import copy_assets
from ds_train.modeling.assets import write_assets
from ds_train.modeling.first_weights import whole_model
from ds_train.recipe.loading import dump_recipe, load_recipe
from ds_train.recipe.registry import engine_type
from ds_train.task import Context
from ds_train.tensors.stored import in_memory


def engine_of(recipe, overrides, data, parent):
    """A new run's engine, with its assets in `folder`."""
    loaded = load_recipe(recipe, overrides)
    kind, assets = engine_type(loaded), Path(tempfile.mkdtemp(dir=parent))
    write_assets(kind, loaded, [Dataset(data)] if data else [], assets)
    engine = kind(loaded, assets)
    engine.folder = assets
    return engine


def lively_model(engine):
    """Fresh weights give nearly equal logits everywhere, which would hide most mistakes."""
    model, generator = whole_model(engine, {}).eval(), torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator)
    return model


def export_of(engine, out):
    out.mkdir()
    copy_assets(engine.folder, out / "assets")
    (out / "recipe.yaml").write_text(dump_recipe(engine.recipe))
    weights = {name: in_memory(tensor.numpy()) for name, tensor in lively_model(engine).state_dict().items()}
    write_weights(out, weights, ExportOptions())
    return out


def batch_of(engine, path, rows=range(4), training=True, seed=0, kind="stills"):
    dataset, context = Dataset(path), Context(training, kind)
    examples = [engine.prepare(dataset[row], np.random.default_rng([seed, row]), context) for row in rows]
    return engine.collate(examples, np.random.default_rng(seed), context)
