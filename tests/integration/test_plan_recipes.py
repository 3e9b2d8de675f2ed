"""Plans and dry runs of the built-in tasks, up to their published sizes."""

import json

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from typer.testing import CliRunner

from benchmarks.costs import with_gigaflops
from ds_train.commands.main import app
from ds_train.commands.plan.layouts import Planner
from ds_train.commands.plan.report import report
from ds_train.commands.plan.workload import open_workload
from ds_train.data.loader import moved
from ds_train.modeling.first_weights import whole_model
from ds_train.recipe.loading import built_in_recipes, load_recipe
from ds_train.tracking.dry_run import META, FusedKernels, backpropagate, dry_run, meta_model
from tests.support.helpers import SMALL_OF, command

# Without these, a recipe's sizes would have to be fetched.
OFFLINE = {
    "polygon": ["model.encoder.pretrained=null"],
    "touch-align": ["model.clip=null"],
    "video-seg": ["model.text.pretrained=null"],
    "video-text": ["model.text.pretrained=null"],
}


def plan(*arguments):
    result = CliRunner().invoke(app, ["plan", *arguments, "--json"], catch_exceptions=False)
    return json.loads(result.stdout)


def test_d30_on_1024_gpus_needs_no_data_weights_or_memory():
    script = (
        "import atexit, sys; from ds_train.commands.main import main; from ds_train.tracking import meter; "
        "atexit.register(lambda: print(meter.peak_host_bytes(), 'deepspeed' in sys.modules)); main()"
    )
    arguments = ["plan", "masked-image/d30", "--gpus=1024", "--memory=80GB"]
    *text, peak, has_deepspeed = command("python", "-c", script, *arguments).stdout.split()
    assert "Filler waste 94% 94%" in " ".join(text) and "train.micro_batch=1" in text
    assert int(text[0].replace(",", "")) == pytest.approx(2.01e9, rel=0.002)
    assert 1e8 < int(peak) < 1.5e9 and has_deepspeed == "False"  # Its weights alone are 4 GB.


@pytest.fixture(scope="module")
def d16():
    with open_workload(load_recipe("masked-image/d16", ["train.micro_batch=4"])) as workload:
        yield workload


def test_less_memory_leads_through_the_stages_to_nothing(d16):
    def choice(gigabytes):
        best = Planner(d16, 64, gigabytes * 1e9).plan()["recommended"]
        assert not best or best["total"] <= 0.9e9 * gigabytes
        return best and (best["deepspeed"], best["micro_batch"], best["checkpoint_activations"])

    assert choice(80) == ("zero1", 4, False)
    assert choice(4.6) == ("zero2", 4, False)
    assert choice(2.2) not in (None, choice(4.6)) and choice(0.5) is None
    assert list(report(Planner(d16, 64, 0.5e9).plan()))[-1].startswith("Nothing fits")


def test_states_and_traffic_follow_the_number_of_gpus(d16):
    alone, many = (Planner(d16, gpus, 80e9).plan()["presets"] for gpus in (1, 8))
    size = d16.sizes.parameters
    assert [many["zero3"][key] for key in ("weights", "gradients", "optimizer")] == [
        size / 4,
        size / 2,
        1.5 * size,
    ]
    assert alone["zero3"]["sent_per_step"] == 0 and many["zero1"]["sent_per_step"] == 10 * size * 7 / 8
    assert many["zero2-offload"]["host"] - many["zero2"]["host"] == pytest.approx(18 * size / 8, rel=0.03)


@pytest.mark.full
@pytest.mark.parametrize("name", built_in_recipes())
def test_every_recipe_has_a_plan(name):
    offline = OFFLINE.get(name.partition("/")[0], [])
    best = plan(name, *offline, "--gpus=8")["recommended"]
    assert best["activations"] > 0
    if "tiny" not in name and "demo" not in name:
        recipe = load_recipe(name)
        assert (recipe.precision, recipe.train.compile) == ("bf16", "gpu")
        assert (recipe.deepspeed, recipe.train.checkpoint_activations) == (
            best["deepspeed"],
            best["checkpoint_activations"],
        )
        # These cannot fill eight GPUs: one's negatives are its micro-batch, and the other's batch is four.
        if name not in ("touch-align/vit-l14", "video-seg/a2d"):
            assert (recipe.train.micro_batch, 0) == (best["micro_batch"], best["filler_share"])


@pytest.fixture(scope="module", params=SMALL_OF)
def small(request, data_of):
    task = request.param
    with open_workload(load_recipe(f"{task}/tiny", [*SMALL_OF[task], data_of(task)[0]])) as workload:
        yield workload


@pytest.mark.parametrize("small", ["polygon", "video-text"], indirect=True)
def test_flops_are_those_that_torch_counts_on_real_tensors(small):
    engine, (one,) = small.engine, small.micro_batches(2)
    counted = with_gigaflops(lambda: backpropagate(engine, whole_model(engine, {}).train(), one.batch))[1]
    assert dry_run(engine, meta_model(engine), one.batch).flops == pytest.approx(1e9 * counted, rel=0.01)


def test_negatives_from_a_whole_step_cost_one_more_forward_pass(data_of):
    def flops(negatives):
        keys = [*SMALL_OF["touch-align"], data_of("touch-align")[0], f"objective.negatives={negatives}"]
        with open_workload(load_recipe("touch-align/tiny", keys)) as workload:
            return workload.demand(2, False).flops

    assert 1.02 < flops("global") / flops("micro-batch") < 4 / 3


class Waits(TorchDispatchMode):
    """Notes copies that would make the host wait for a GPU. Reading a value fails here by itself."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        from_host = any(
            isinstance(one, torch.Tensor) and one.is_cpu and one.ndim for one in tree_leaves(args)
        )
        if from_host and getattr(result, "is_meta", False) and not (kwargs or {}).get("non_blocking"):
            self.found.append(str(operation))
        return result


def test_no_engine_waits_for_the_device(small):
    model = meta_model(small.engine)
    for one in small.micro_batches(2):
        with FusedKernels(on_gpu=True):
            backpropagate(small.engine, model, moved(one.batch, META))  # Constants are copied once.
            with Waits() as waits:
                backpropagate(small.engine, model, moved(one.batch, META))
        assert waits.found == []
