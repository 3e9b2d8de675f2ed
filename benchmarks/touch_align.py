"""Stage 2 at ViT-L/14, stream by stream, against the plain formulation. Half of the photos are absent."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.costs import with_gigaflops
from benchmarks.timing import Comparison, race
from data_tools.generators import presses
from data_tools.packing.writer import PackOptions, write_dataset
from data_tools.reader import Dataset
from ds_train.engines.touch_align import losses
from ds_train.engines.touch_align.engine import TouchAlignEngine
from ds_train.engines.touch_align.model import unit
from ds_train.engines.touch_align.networks.towers import SEEN_FRAMES
from ds_train.modeling.assets import write_assets
from ds_train.modeling.first_weights import whole_model
from ds_train.recipe.loading import load_recipe
from ds_train.task import Batch, Context, Outcome, Pairs
from ds_train.toolkit.contrastive import with_contrasts

_COSTS = "\n| | GFLOPs per sample | Plain | Ratio |\n|---|---|---|---|"


def plain_outcome(engine: TouchAlignEngine, model: Any, batch: Batch) -> Outcome:
    """The text tower on every padded caption, black pictures for absent photos, three calls for a triplet,
    tripled stills, and whole last layers. The layers themselves are ours."""
    patches, sensors = engine.touch_patches(batch), batch["sensors"]
    seen = patches.expand(-1, -1, SEEN_FRAMES, -1) if patches.shape[2] == 1 else patches[:, :, :SEEN_FRAMES]

    def embed(tower: Any, inputs: Tensor, rows: Tensor | None = None) -> Tensor:
        first, rest = tower.embed(inputs)
        hidden = tower.input_norm(
            torch.cat([first, *([] if rows is None else [tower.sensors[rows]]), rest], dim=1)
        )
        for layer in tower.layers:
            hidden = layer(hidden)
        return unit(tower.projection(tower.output_norm(hidden[:, 0])))

    if "aligned" not in batch:
        anchor, *others = (
            embed(model.touch, *role) for role in zip(seen.chunk(3), sensors.chunk(3), strict=True)
        )
        return Outcome({"matching": losses.matching_sum(model.matcher(anchor * torch.stack(others))[..., 0])})

    present, real = batch["touches_with_photo"], engine.aligned_inputs(batch)["photos"]
    photos = real.new_zeros(len(patches), *real.shape[1:]).index_copy(0, present, real)
    touch = embed(model.touch, seen, sensors)
    vision = embed(model.vision, photos)[present]
    scale = model.log_scale.exp()
    ids = torch.stack([functional.pad(torch.tensor(one), (0, 77 - len(one))) for one in batch["tokens"]])
    with torch.no_grad():
        text = unit(engine.captions.tower.on(touch.device)(input_ids=ids.to(touch.device)).text_embeds)
    pixels = model.decoder(
        model.touch(seen, sensors, batch["kept"], every_token=True),
        batch["kept"],
        is_clip=patches.shape[2] > 1,
    )
    pairs = {
        "touch_vision": Pairs(touch[present], vision, scale),
        "text_vision": Pairs(text[present], vision, scale),
        "touch_text": Pairs(touch, text, scale),
    }
    return Outcome(losses.reconstruction_sums(pixels, patches, batch["kept"]), pairs=pairs)


def measure(folder: Path, device: torch.device) -> Iterator[str]:
    count, rounds = (4, 2) if device.type == "cpu" else (32, 20)
    write_dataset(presses.source("train", 96, 0), folder / "presses", PackOptions())
    dataset, recipe = Dataset(folder / "presses"), load_recipe("touch-align/vit-l14", ["model.clip=null"])
    write_assets(TouchAlignEngine, recipe, [dataset], folder / "touch")
    engine: Any = TouchAlignEngine(recipe, folder / "touch")  # type: ignore[arg-type]
    model, costs = whole_model(engine, {}).to(device), [_COSTS]
    totals = {"ours": np.zeros(rounds), "plain": np.zeros(rounds)}
    for kind in recipe.kinds_in(dataset):
        size = recipe.micro_batch_of(kind, count)
        batch = _batch(engine, dataset, kind, size, device)
        rivals = {
            "ours": _step(engine, model, batch, engine.losses),
            "plain": _step(engine, model, batch, partial(plain_outcome, engine)),
        }
        # Counting warms both up.
        (our_loss, ours), (plain_loss, plain) = map(with_gigaflops, rivals.values())
        torch.testing.assert_close(our_loss, plain_loss, rtol=1e-4, atol=0)
        times = race(rivals, rounds, warm_up=0)
        totals = {name: total + times[name] for name, total in totals.items()}
        yield Comparison(f"Stage 2, {kind}", times["ours"], "plain", times["plain"], size).row()
        costs.append(f"| {kind} | {ours / size:,.0f} | {plain / size:,.0f} | {plain / ours:.2f}× |")
    our_times, plain_times = (total.tolist() for total in totals.values())
    yield Comparison("Stage 2, one step of each", our_times, "plain", plain_times, 3 * count).row()
    yield from costs


def _batch(engine: TouchAlignEngine, dataset: Dataset, kind: str, size: int, device: torch.device) -> Batch:
    """Every sample has a caption, which is the worst case for us."""
    rng, context = np.random.default_rng(0), Context(True, kind)
    samples = (dataset[int(row)] for row in engine.recipe.kinds_in(dataset)[kind][::3])
    whole = [sample for sample in samples if sample.photo and "caption" in sample.fields]
    examples = [engine.prepare(sample, rng, context) for sample in whole[:size]]
    for example in examples[::2]:
        example.photo = None
    batch = engine.collate(examples, rng, context)
    return {name: value.to(device) if isinstance(value, Tensor) else value for name, value in batch.items()}


def _step(
    engine: TouchAlignEngine, model: Any, batch: Batch, outcome_of: Callable[[Any, Batch], Outcome]
) -> Callable[[], Tensor]:
    weights, counts = engine.weights(batch["context"]), engine.counts(batch)

    def step() -> Tensor:
        sums = with_contrasts(outcome_of(model, batch)).sums
        loss = torch.stack([weight * sums[term] / counts[term] for term, weight in weights.items()]).sum()
        loss.backward()
        model.zero_grad()
        return loss.detach().cpu()

    return step
