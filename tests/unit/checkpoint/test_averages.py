import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from data_tools.errors import UserError
from ds_train.checkpoint.averages import mean_weights
from ds_train.tensors.stored import CHUNK, zeros
from tests.support.other_writers import ds_ckpt


def write_models(folder, count, width=CHUNK + 3):
    models = []
    for index in range(count):
        values = np.random.default_rng(index).normal(size=width).astype(np.float32)
        models.append({"weight": values, "half": values[:5].astype(np.float16), "count": np.array([index])})
        save_file(models[-1], folder / f"{index}-{width}.safetensors")
    return models, [folder / f"{index}-{width}.safetensors" for index in range(count)]


def test_average_is_the_plain_mean_with_the_last_models_integers(tmp_path):
    models, paths = write_models(tmp_path, 3)
    assert not ds_ckpt("average", *paths, tmp_path / "mean.safetensors")
    found = load_file(tmp_path / "mean.safetensors")
    for name in ("weight", "half"):
        expected = np.mean([model[name] for model in models], axis=0, dtype=np.float64)
        np.testing.assert_array_equal(found[name], expected.astype(np.float32))
    assert found["count"].tolist() == [2]


def test_the_mean_keeps_ties_and_takes_a_few_chunks_of_memory():
    tensors = [zeros(20 * CHUNK, np.dtype(np.float32)) for _ in range(3)]
    mean = mean_weights([{"words": tensor, "head": tensor} for tensor in tensors])
    assert mean["words"] is mean["head"]
    tracemalloc.start()
    assert sum(map(len, mean["words"].chunks())) == 20 * CHUNK
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * 4 * CHUNK


def test_models_that_cannot_be_averaged_are_refused_and_nothing_is_lost(tmp_path):
    _, (first, second) = write_models(tmp_path, 2, width=6)
    _, (wider,) = write_models(tmp_path, 1, width=7)
    with pytest.raises(UserError, match=r"weight: \[6\] in the file, \[7\] in the model"):
        ds_ckpt("average", first, wider, tmp_path / "mean")
    with pytest.raises(UserError, match="two or more"):
        ds_ckpt("average", first, tmp_path / "mean")
    before = second.read_bytes()
    with pytest.raises(UserError, match=second.name):
        ds_ckpt("average", first, first, second)  # The output was forgotten.
    with pytest.raises(UserError, match="--ema needs a run"):
        ds_ckpt("export", first, tmp_path / "mean", "--ema")
    assert second.read_bytes() == before and not (tmp_path / "mean").exists()
