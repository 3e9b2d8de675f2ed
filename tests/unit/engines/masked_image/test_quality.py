"""Fréchet distance, precision and recall, and the features that they are measured on."""

import json

import numpy as np
import pytest
import torch

from data_tools.errors import UserError
from data_tools.reader import Dataset
from ds_train.distributed.ranks import Ranks
from ds_train.engines.masked_image import metrics as quality
from ds_train.engines.masked_image.metrics import frechet_distance, share_within
from ds_train.training.evaluation import DatasetPass
from tests.support.engines import lively_model


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    """A classifier's checkpoint, which has no pooler."""
    from transformers import ViTConfig, ViTForImageClassification

    folder = tmp_path_factory.mktemp("features") / "small-vit"
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    ViTForImageClassification(ViTConfig(**sizes, image_size=32, initializer_range=0.2)).save_pretrained(
        folder
    )
    (folder / "preprocessor_config.json").write_text(json.dumps({"size": {"height": 32, "width": 32}}))
    return folder


def test_frechet_distance():
    rng = np.random.default_rng(0)
    first, second = rng.normal(size=(50, 4)) @ rng.normal(size=(4, 4)), rng.normal(1, 2, size=(70, 4))
    spreads = np.cov(first.T), np.cov(second.T)
    roots = np.sqrt(np.linalg.eigvals(spreads[0] @ spreads[1]).real).sum()
    expected = ((first.mean(0) - second.mean(0)) ** 2).sum() + np.trace(sum(spreads)) - 2 * roots
    assert frechet_distance(torch.tensor(first), torch.tensor(second)) == pytest.approx(expected)
    few = torch.tensor(rng.normal(size=(5, 40)))  # Fewer samples than features.
    assert frechet_distance(few, few + 0.5) == pytest.approx(40 * 0.25, abs=1e-3)


def test_precision_counts_points_within_a_third_neighbours_distance():
    support = torch.tensor([0.0, 1, 2, 3, 10])[:, None]  # Their radii are 3, 2, 2, 3 and 9.
    assert share_within(torch.tensor([-3.5, -2.5, 18.5, 19.5, 50])[:, None], support) == 2 / 5


def metrics_of(engine, shapes, in_training=False):
    one = DatasetPass(
        engine, lively_model(engine), Dataset(shapes / "val"), Ranks(), print, in_training=in_training
    )
    return {name: value for name, value in one.metrics().items() if name.endswith(("-vit", "-small"))}


@pytest.mark.parametrize("recipe", ["tiny", "tiny-tokenizer"])
def test_metrics_bear_the_feature_models_name(make_engine, shapes, vit, recipe):
    engine = make_engine(f"quality.features={vit}", recipe=recipe)
    metrics = metrics_of(engine, shapes)
    assert metrics.keys() == {"frechet_distance/small-vit", "precision/small-vit", "recall/small-vit"}
    assert metrics["frechet_distance/small-vit"] > 0
    assert metrics_of(engine, shapes) == metrics  # A random pooler would differ.
    assert not metrics_of(engine, shapes, in_training=True)
    asked = make_engine(f"quality.features={vit}", "quality.in_training=true", recipe=recipe)
    assert metrics_of(asked, shapes, in_training=True) == metrics


def test_only_the_default_model_may_be_out_of_reach(make_engine, shapes, tmp_path, monkeypatch, caplog):
    engine = make_engine(f"quality.features={tmp_path}")
    with pytest.raises(UserError, match=r"quality\.features: cannot load"):
        metrics_of(engine, shapes)
    monkeypatch.setattr(quality, "DEFAULT_FEATURES", str(tmp_path))
    assert not metrics_of(engine, shapes) and "The Fréchet distance is left out" in caplog.text
