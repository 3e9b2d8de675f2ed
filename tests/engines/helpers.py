import numpy as np
import torch

from data_tools.reader import Dataset
from ds_train.checkpoint.export import ExportOptions, write_weights
from ds_train.checkpoint.header import copy_assets
from ds_train.recipe import dump_recipe
from ds_train.task import Context
from ds_train.tensors import in_memory
from ds_train.weights import whole_model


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


def batch_of(engine, path, rows=range(4), training=True, seed=0):
    dataset, context = Dataset(path), Context(training, "stills")
    examples = [engine.prepare(dataset[row], np.random.default_rng([seed, row]), context) for row in rows]
    return engine.collate(examples, np.random.default_rng(seed), context)
