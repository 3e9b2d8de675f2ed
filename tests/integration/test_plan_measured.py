"""The plan against the tensors of real runs."""

import gc
import json
import time
import warnings

import pytest
import torch

from benchmarks.costs import with_peak_bytes
from ds_train.commands.plan.layouts import Planner
from ds_train.commands.plan.workload import open_workload
from ds_train.data.loader import training_batches
from ds_train.data.mixture import Mixture
from ds_train.modeling.blocks import recompute_blocks
from ds_train.modeling.first_weights import whole_model
from ds_train.modeling.precision import DTYPES, place_model
from ds_train.recipe.loading import load_recipe
from ds_train.recipe.registry import engine_type, task_names
from ds_train.run.folder import Run
from ds_train.tracking.dry_run import backpropagate
from ds_train.training.resume import begin
from ds_train.zero.ds_config import PRESETS
from tests.support.engines import engine_of
from tests.support.helpers import DEVICE, at_most
from tests.support.many_runs import on_each, open_trainer

ON_GPU = DEVICE.type == "cuda"
# Buckets of this size are told from model states by it.
BUCKET = 1_000_036
QUICK = {
    "masked-image": "zero1 bf16",
    "polygon": "zero0 fp32",
    "touch-align": "zero3 fp16",
    "video-seg": "zero2 fp32",
    "video-text": "zero2-offload bf16",
}
OPTIMIZERS = [
    "zero0 fp32 optim.name=muon",
    "zero1 bf16 optim.name=muon optim.ema=0.9",
    "zero2-offload bf16 optim.name=sgd optim.ema=0.9",
    "zero3 fp32 optim.name=sgd optim.momentum=0",
    "zero3 fp16 optim.ema=0.9",
]
EVERY = [f"{preset} {precision}" for preset in sorted(PRESETS) for precision in ("fp32", "bf16", "fp16")]


def all_tensors():
    gc.collect()
    with warnings.catch_warnings(action="ignore"):
        tensors = [one for one in gc.get_objects() if issubclass(type(one), torch.Tensor) and not one.is_meta]
        return tensors + [one.grad for one in tensors if one.grad is not None]


def tensor_bytes():
    """Of every tensor that Python can reach, but for buckets."""
    storages = {one.untyped_storage().data_ptr(): one for one in all_tensors()}
    sizes = ((one.untyped_storage().nbytes(), one.element_size()) for one in storages.values())
    return sum(size for size, width in sizes if size != BUCKET * width)


def settled_bytes():
    """Gloo's thread lets go of what it has reduced only when it next runs, later on a busy machine."""
    time.sleep(0.1)
    return tensor_bytes()


def measure(recipe, ranks):
    """The most that is held after a micro-batch, in a step of any stream: each has its own gradients."""
    run, kind, held = Run(recipe), engine_type(recipe), []
    begin(run, kind, ranks)
    engine = kind(recipe, run.assets)
    mixture = Mixture(recipe, run.train)
    by_stream = {mixture.draw(step)[0].name: step for step in range(1, mixture.total_steps + 1)}
    assert len(by_stream) == len(mixture.streams)
    steps = [
        batches
        for step in (1, *by_stream.values())
        for batches in training_batches(engine, mixture, range(step, step + 1), ranks)
    ]
    model = place_model(whole_model(engine, {}), ranks.device, DTYPES[recipe.precision])
    engine.losses(model, steps[0][0].on(ranks.device))  # Fills caches, such as those of attention masks.
    ranks.gather(None)
    # This freezes the objects so far, which are then not listed.
    with open_trainer(recipe, ranks) as trainer:
        built = tensor_bytes()
        for network in trainer.engine.frozen():
            network.on(ranks.device)
        others = tensor_bytes() - built + sum(one.nbytes for one in trainer.zero.module.buffers())
        trainer.take_steps(steps[:1])
        for name in ("next_micro_batch", "step"):
            method = getattr(trainer.zero, name)
            setattr(
                trainer.zero, name, lambda *given, own=method: held.append(settled_bytes()) or own(*given)
            )
        trainer.take_steps(steps[1:])
        trainer.saver.save(trainer.state)
    (saved,) = (recipe.run.dir / "checkpoints").glob("step-*")
    files = sum(path.stat().st_size for path in saved.rglob("*") if path.is_file())
    return {"states": max(ranks.gather(max(held) - others)), "checkpoint": files}


def recipe_of(task, layout, folder, data):
    preset, precision, *keys = layout.split()
    config = json.loads(PRESETS[preset].read_text()) | {"fp16": {"initial_scale_power": 1}}
    # What ZeRO-3 keeps gathered counts among the plan's buffers.
    config["zero_optimization"] |= {"reduce_bucket_size": BUCKET, "stage3_param_persistence_threshold": 0}
    (path := folder / f"{task} {layout}.json").write_text(json.dumps(config))
    batch = ["train.steps=100", "train.global_batch=8", "train.micro_batch=2"]
    own = [f"deepspeed={path}", f"precision={precision}", f"run.dir={path.with_suffix('')}", *keys]
    saving = "checkpoint={every: 0, background: false, keep_lowest: [], keep_highest: []}"
    return load_recipe(f"{task}/tiny", [data[0], *batch, *own, "log.tensorboard=false", saving])


@pytest.mark.parametrize(
    "cases",
    [
        pytest.param(list(QUICK.items()), id="quick"),
        pytest.param([("chat", one) for one in OPTIMIZERS], id="optimizers", marks=pytest.mark.full),
        *(pytest.param([(task, one) for one in EVERY], id=task, marks=pytest.mark.full) for task in QUICK),
    ],
)
def test_model_states_and_checkpoints_are_within_5_percent(cases, data_of, tmp_path):
    recipes, world = [recipe_of(task, layout, tmp_path, data_of(task)) for task, layout in cases], at_most(2)
    ratios = {}
    for recipe, measured in zip(recipes, on_each(world, measure, recipes), strict=True):
        with open_workload(recipe, ON_GPU) as workload:
            planner = Planner(workload, world, 0)
            planned = planner.footprint(planner.own)
        states = planned.weights + planned.gradients + planned.optimizer + planned.offloaded
        name = recipe.run.dir.name
        ratios[f"{name} states"] = states / measured["states"]
        ratios[f"{name} checkpoint"] = planned.checkpoint / measured["checkpoint"]
    print(json.dumps(ratios, indent=1))
    assert ratios == pytest.approx(dict.fromkeys(ratios, 1), rel=0.05)


@pytest.mark.parametrize("task", task_names())
@pytest.mark.parametrize(
    ("precision", "recomputes"),
    [
        ("fp32", False),
        *(pytest.param(*one, marks=pytest.mark.full) for one in [("fp32", True), ("bf16", False)]),
    ],
)
def test_activations_are_within_20_percent(task, precision, recomputes, data_of, tmp_path):
    data = data_of(task)[0]
    engine = engine_of(f"{task}/tiny", [data, f"precision={precision}"], data.partition("=")[2], tmp_path)
    with open_workload(engine.recipe, ON_GPU) as workload:
        size = engine.recipe.train.micro_batch
        planned, batches = workload.demand(size, recomputes), workload.micro_batches(size)
    model = whole_model(engine, {}).to(DEVICE).train()
    place_model(model, DEVICE, DTYPES[precision])
    recompute_blocks(engine.blocks(model) if recomputes else [])
    peaks = []
    for batch in (one.on(DEVICE) for one in batches):
        backpropagate(engine, model, batch)  # Creates the gradients, and reads frozen networks.
        peaks.append(with_peak_bytes(lambda batch=batch: backpropagate(engine, model, batch), DEVICE)[1])
    print(f"{task} {precision} {recomputes=}: {planned.activation_bytes / max(peaks):.3f}")
    assert planned.activation_bytes == pytest.approx(max(peaks), rel=0.2)
