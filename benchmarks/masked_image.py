"""Both training phases and sampling at depth 16, against the plain formulation."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.costs import with_gigaflops, with_peak_bytes
from benchmarks.plain_generator import plain_loss, plain_sample
from benchmarks.timing import Comparison, race
from data_tools.generators import labelled_shapes
from data_tools.packing.writer import PackOptions, write_dataset
from data_tools.reader import Dataset
from ds_train.engines.masked_image.generator_engine import GeneratorEngine
from ds_train.engines.masked_image.sampling import Sampler
from ds_train.modeling.assets import write_assets
from ds_train.modeling.first_weights import whole_model
from ds_train.recipe.loading import load_recipe
from ds_train.task import Batch, Context

Rivals = dict[str, Callable[[], Tensor]]
_COSTS = (
    "\n| | GFLOPs per image | Plain | Ratio | Peak tensor memory, MB | Plain |\n|---|---|---|---|---|---|"
)


def measure(folder: Path, device: torch.device) -> Iterator[str]:
    count = 2 if device.type == "cpu" else 16
    write_dataset(labelled_shapes.source("train", count, 0), folder / "shapes", PackOptions())
    dataset, costs = Dataset(folder / "shapes"), [_COSTS]
    first: Any = load_recipe("masked-image/d16", ["tokenizer.weights=null"])
    write_assets(GeneratorEngine, first, [dataset], folder / "assets")
    second: Any = load_recipe("masked-image/d16-masked")
    parts = (
        ("Phase 1", first, _training),
        ("Phase 2", second, _training),
        ("Sampling", second, _sampling),
    )
    for name, recipe, rivals_of in parts:
        engine = GeneratorEngine(recipe, folder / "assets")
        batch = _batch(engine, dataset)
        with torch.device("meta"):
            weightless = engine.build_model().eval()
        flops = [with_gigaflops(work)[1] / count for work in rivals_of(engine, weightless, batch).values()]
        rivals = rivals_of(engine, whole_model(engine, {}).to(device).eval(), batch)
        (ours, our_bytes), (plain, plain_bytes) = (with_peak_bytes(work, device) for work in rivals.values())
        if name != "Sampling":  # An untrained model's chances are all but tied, so a test compares samples.
            torch.testing.assert_close(ours, plain, rtol=1e-4, atol=0)
        times = race(rivals, 3 if device.type == "cpu" else 20, warm_up=0)
        yield Comparison(f"{name}, d16", times["ours"], "plain", times["plain"], count).row()
        figures = f"{flops[0]:,.0f} | {flops[1]:,.0f} | {flops[1] / flops[0]:.2f}×"
        costs.append(f"| {name} | {figures} | {our_bytes / 1e6:,.0f} | {plain_bytes / 1e6:,.0f} |")
    yield from costs


def _batch(engine: GeneratorEngine, dataset: Dataset) -> Batch:
    """Validation's mask ratio, a half, is the mean of training's."""
    rng, context = np.random.default_rng(0), Context(False, "stills")
    examples = [engine.prepare(dataset[row], rng, context) for row in range(len(dataset))]
    return engine.collate(examples, rng, context) | {"training": True}


def _training(engine: GeneratorEngine, model: Any, batch: Batch) -> Rivals:
    device = model.start.device
    batch = {name: value.to(device) if isinstance(value, Tensor) else value for name, value in batch.items()}
    cached = batch | {"tokens": engine.tokens_of(batch)}

    def step(loss: Tensor) -> Tensor:
        loss.backward()
        model.zero_grad()
        return _awaited(loss.detach())

    return {
        "ours": lambda: step(engine.losses(model, cached).sums["tokens"] / len(batch["labels"])),
        "plain": lambda: step(plain_loss(engine, model, batch)),
    }


def _sampling(engine: GeneratorEngine, model: Any, batch: Batch) -> Rivals:
    quantizer = engine.tokenizer.quantizer(model.start.device)
    sampler = Sampler(model.requires_grad_(False), quantizer, engine.recipe.sampling, seal_hidden=False)
    wanted = [(label, number) for number, label in enumerate(batch["labels"].tolist())]
    return {
        "ours": lambda: _awaited(sampler(wanted)),
        "plain": lambda: _awaited(plain_sample(sampler, wanted)),
    }


def _awaited(result: Tensor) -> Tensor:
    return result.cpu() if result.is_cuda else result
