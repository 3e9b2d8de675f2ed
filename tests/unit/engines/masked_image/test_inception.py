"""The Inception network, FID and the Inception Score."""

import json
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import linalg, special

from data_tools.errors import UserError
from data_tools.reader import Dataset
from ds_train.distributed.ranks import Ranks
from ds_train.engines.masked_image import metrics
from ds_train.engines.masked_image.networks.inception import Inception, load_inception
from ds_train.frozen import shapes_of
from ds_train.training.evaluation import DatasetPass
from tests.support.engines import lively_model


def generated_weights(shapes):
    """Values that depend only on each tensor's name and shape, and keep the activations near 1."""
    weights = {}
    for name, shape in shapes.items():
        uniform = np.random.default_rng(zlib.crc32(name.encode())).random(shape, np.float32) - 0.5
        if len(shape) > 1:
            weights[name] = torch.tensor(uniform * (24 / np.prod(shape[1:])) ** 0.5).float()
        elif shape:
            weights[name] = torch.tensor(0.2 * uniform + name.endswith(("weight", "var"))).float()
    return weights


def noise(side):
    return torch.tensor(np.random.default_rng(side).integers(0, 256, (1, side, side, 3), np.uint8))


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """In torch's older format, as the published file is."""
    path = tmp_path_factory.mktemp("inception") / "inception.pth"
    torch.save(generated_weights(shapes_of(Inception)), path, _use_new_zipfile_serialization=False)
    return path


def test_features_and_logits_are_those_of_torch_fidelity(weights):
    """The file has every 32nd output of torch-fidelity 0.4.0's network, on these weights and inputs."""
    network = load_inception(weights)
    for side, expected in json.loads(Path(__file__).with_name("inception.json").read_text()).items():
        (features,) = network(noise(int(side)))
        assert features[::32].tolist() == pytest.approx(expected["features"], abs=1e-4)
        assert (network.fc.weight @ features)[::32].tolist() == pytest.approx(expected["logits"], abs=1e-4)


def test_other_weights_are_refused(tmp_path):
    torch.save({"fc.weight": torch.zeros(1000, 2048)}, tmp_path / "torchvision.pth")
    with pytest.raises(UserError, match="FID needs pt_inception-2015-12-05"):
        load_inception(tmp_path / "torchvision.pth")
    with pytest.raises(UserError, match="there is no file"):
        load_inception(tmp_path / "absent.pth")


def test_inception_score():
    logits = np.random.default_rng(0).normal(0, 2, (300, 12))
    probabilities = special.softmax(logits, 1)
    expected = np.exp(special.rel_entr(probabilities, probabilities.mean(0)).sum(1).mean())
    assert metrics.inception_score(torch.tensor(logits)) == pytest.approx(expected)
    # Unshuffled, each group of 5,000 would have only five of the ten classes.
    by_class = 50 * torch.eye(10).repeat_interleave(1000, 0)
    assert metrics.inception_score(by_class) == pytest.approx(10, abs=0.05)


def test_fid_is_measured_from_the_reference_statistics_if_there_are_any(weights, tmp_path, monkeypatch):
    monkeypatch.setattr(metrics, "FEATURES", 6)  # A matrix root of the full size takes seconds.
    rng = np.random.default_rng(0)
    real, samples, published = (rng.normal(mean, 1 + mean, (40, 6)).astype(np.float32) for mean in range(3))
    np.savez(tmp_path / "published.npz", mu=published.mean(0), sigma=np.cov(published.T))
    for statistics, reference in ((None, real), (tmp_path / "published.npz", published)):
        extractor = metrics.InceptionExtractor(weights, statistics, torch.device("cpu"))
        extractor._network.fc = torch.nn.Linear(6, 5).requires_grad_(False)
        found = extractor.compare([real[:7], real[7:]], [samples])
        spreads = np.cov(reference.T), np.cov(samples.T)
        expected = ((reference.mean(0) - samples.mean(0)) ** 2).sum()
        expected += np.trace(sum(spreads) - 2 * linalg.sqrtm(spreads[0] @ spreads[1]))
        assert found["fid"] == pytest.approx(expected, rel=1e-5)
    np.savez(tmp_path / "samples.npz", samples)
    with pytest.raises(UserError, match=r"samples\.npz: .* `mu` and `sigma`"):
        metrics.InceptionExtractor(weights, tmp_path / "samples.npz", torch.device("cpu"))


@pytest.mark.full
@pytest.mark.parametrize("recipe", ["tiny", "tiny-tokenizer"])
def test_evaluation_reports_them(make_engine, shapes, weights, recipe):
    engine = make_engine(f"quality.inception={weights}", "quality.samples=5", recipe=recipe)
    found = DatasetPass(engine, lively_model(engine), Dataset(shapes / "val"), Ranks(), print).metrics()
    assert found["fid"] > 0 and 1 <= found["inception_score"] <= 5
    assert {"precision/inception", "recall/inception"} <= found.keys()
