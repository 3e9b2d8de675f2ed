"""What the first release wrote still opens, whole. `write.py` made the files, and they never change."""

import gzip
import json
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file

import ds_train
from data_tools.inspect.verify import problems
from data_tools.reader import Dataset
from ds_train.commands.plan.workload import open_workload
from ds_train.modeling.building import model_shapes
from ds_train.recipe.loading import load_recipe
from tests.released import task, write  # noqa: F401 (a saved recipe may name only a task that is imported)
from tests.support.helpers import curve
from tests.support.many_runs import train
from tests.support.other_writers import ds_ckpt

FILES = Path(__file__).parents[1] / "released" / "files"
EXPECTED = json.loads((FILES / "expected.json").read_text())
SHAPES = json.loads(gzip.decompress((FILES / "shapes.json.gz").read_bytes()))
WEIGHTS = EXPECTED["exports"] | {name: run["weights"] for name, run in EXPECTED["runs"].items()}
# Each run goes on at the stage and precision that it was saved with. bf16 kernels differ between machines.
TOLERANCES = {"stage0": 1e-5, "stage1-bf16": 1e-2, "stage3": 1e-5}


@pytest.mark.parametrize("name", EXPECTED["datasets"])
def test_a_dataset_has_the_same_samples(name):
    assert write.dataset_contents(FILES / name) == EXPECTED["datasets"][name]
    assert list(problems(Dataset(FILES / name), True, 1)) == []


@pytest.mark.parametrize("name", WEIGHTS)
def test_a_run_or_an_export_has_the_same_weights(name, tmp_path):
    assert ds_ckpt("verify", FILES / name) == ds_ckpt("info", FILES / name) == 0
    ds_ckpt("export", FILES / name, tmp_path / "whole.safetensors")
    assert write.array_contents(load_file(tmp_path / "whole.safetensors")) == WEIGHTS[name]


@pytest.mark.parametrize("name", WEIGHTS)
def test_a_run_or_an_export_loads_in_python(name):
    state = ds_train.load(FILES / name).model.state_dict()
    assert write.array_contents({key: tensor.numpy() for key, tensor in state.items()}) == WEIGHTS[name]


@pytest.mark.parametrize("name", EXPECTED["runs"])
def test_a_checkpoint_reshards(name, tmp_path):
    ds_ckpt("reshard", FILES / name, tmp_path / "out", "--stage", 2, "--ranks", 3)
    assert ds_ckpt("diff", FILES / name, tmp_path / "out", "--optimizer") == 0


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A folder in which each released run has been resumed, and a generator trained on the token cache."""
    folder = tmp_path_factory.mktemp("released")
    recipes = []
    for name in EXPECTED["runs"]:
        run = shutil.copytree(FILES / name, folder / name)
        data = [f"data.{split}={FILES / 'packed' / split}" for split in ("train", "val")]
        recipes.append(load_recipe(run / "recipe.yaml", [*data, f"run.dir={run}", "run.stop_after=null"]))
    inputs = [f"data.train={FILES / 'tokens'}", f"tokenizer.weights={FILES / 'tokenizer'}"]
    generator = [*write.SMALL_IMAGES, *inputs, f"run.dir={folder / 'generator'}"]
    train(2, [*recipes, load_recipe("masked-image/tiny", generator)])
    return folder


@pytest.mark.parametrize("name", EXPECTED["runs"])
def test_a_run_resumes_with_the_same_losses(trained, name):
    for key in ("loss", "eval/val/loss"):
        assert curve(trained / name, key) == pytest.approx(EXPECTED["runs"][name][key], rel=TOLERANCES[name])
    assert len(curve(trained / name, "bad_sample")) == len(curve(FILES / name, "bad_sample")) == 1


def test_the_token_cache_trains_with_the_same_losses(trained):
    assert curve(trained / "generator") == pytest.approx(EXPECTED["losses on tokens"], rel=1e-4)


@pytest.mark.parametrize(
    "name",
    [name if name.endswith("/tiny") else pytest.param(name, marks=pytest.mark.full) for name in SHAPES],
)
def test_a_built_in_model_has_the_same_tensor_names_and_shapes(name):
    recipe = load_recipe(name, write.OFFLINE[name.partition("/")[0]])
    with open_workload(recipe) as workload:
        shapes = model_shapes(workload.engine)
    assert {key: list(shape) for key, shape in shapes.items()} == SHAPES[name]
