"""Decoding and a training step at full size, against the plain formulation."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.costs import with_peak_bytes
from benchmarks.timing import Comparison, race
from data_tools.generators import buildings
from data_tools.packing.writer import PackOptions, write_dataset
from data_tools.reader import Dataset
from ds_train.engines.polygon.engine import PolygonEngine
from ds_train.modeling.assets import write_assets
from ds_train.modeling.first_weights import whole_model
from ds_train.recipe.loading import load_recipe
from ds_train.task import Batch, Context

_TILES = 8


def uncached_tokens(model: Any, features: Callable[[], Tensor], is_padded: bool) -> Tensor:
    """The decoder reruns for each token: on the whole padded sequence, or only on the tokens so far."""
    coding = model.coding
    tokens = torch.full((1, 2 * coding.slots + 1), coding.pad, device=model.dustbin.device)
    tokens[:, 0] = coding.start
    for at in range(1, tokens.shape[1]):
        hidden = model.decoder(tokens if is_padded else tokens[:, :at], features())
        tokens[:, at] = model.decoder.output(hidden[:, at - 1]).argmax(dim=-1)
    return tokens


def plain_loss(engine: PolygonEngine, model: Any, batch: Batch) -> Tensor:
    """Concatenated pairs, every Sinkhorn step stored, and a dense target. The transformers are ours."""
    tokens, count = batch["tokens"], engine.coding.slots
    hidden = model.decoder(tokens[:, :-1], model.encode(batch["pixels"]))
    surprise = functional.cross_entropy(
        model.decoder.output(hidden).mT, tokens[:, 1:], ignore_index=engine.coding.pad
    )
    slots = hidden[:, 1:].unflatten(1, (-1, 2)).mean(dim=2)
    scores = _plain_scores(model.scorers[0], slots) + _plain_scores(model.scorers[1], slots).mT
    plan = functional.pad(scores - model.dustbin, (0, 1, 0, 1))
    totals = functional.pad(plan.new_zeros(count), (0, 1), value=math.log(count))
    columns = torch.zeros_like(plan[:, 0])
    for _ in range(engine.recipe.objective.sinkhorn_rounds):
        rows = totals - (plan + columns[:, None]).logsumexp(dim=2)
        columns = totals - (plan + rows[..., None]).logsumexp(dim=1)
    chances = (plan + columns[:, None])[:, :count, :count].softmax(dim=-1)
    wanted = functional.one_hot(batch["successors"], count).float()
    return surprise + engine.recipe.objective.matching * functional.binary_cross_entropy(chances, wanted)


def _plain_scores(scorer: Any, slots: Tensor) -> Tensor:
    hidden = torch.cat(torch.broadcast_tensors(slots[:, :, None], slots[:, None]), dim=-1).flatten(0, 2)
    for layer, norm in ((scorer.conv1, scorer.bn1), (scorer.conv2, scorer.bn2), (scorer.conv3, scorer.bn3)):
        hidden = functional.linear(hidden, layer.weight, layer.bias)
        hidden = functional.batch_norm(hidden, None, None, norm.weight, norm.bias, training=True).relu_()
    return scorer.conv4(hidden).view(len(slots), slots.shape[1], -1)


def our_loss(engine: PolygonEngine, model: Any, batch: Batch) -> Tensor:
    sums, counts = engine.losses(model, batch).sums, engine.counts(batch)
    return (
        sums["tokens"] / counts["tokens"]
        + engine.recipe.objective.matching * sums["matching"] / counts["matching"]
    )


def measure(folder: Path, device: torch.device) -> Iterator[str]:
    size, rounds = (2, 5) if device.type == "cpu" else (24, 20)
    write_dataset(buildings.source("train", size, 0), folder / "tiles", PackOptions())
    recipe: Any = load_recipe("polygon/vit-s8", ["model.encoder.pretrained=null"])
    write_assets(PolygonEngine, recipe, [], folder / "polygon")
    engine = PolygonEngine(recipe, folder / "polygon")
    rng = np.random.default_rng(0)
    context = Context(True, "stills")
    tiles = Dataset(folder / "tiles")
    batch = engine.collate([engine.prepare(tiles[row], rng, context) for row in range(size)], rng, context)
    batch = {name: one.to(device) if isinstance(one, Tensor) else one for name, one in batch.items()}
    model: Any = whole_model(engine, {}).to(device)

    def step(loss_of: Callable[..., Tensor]) -> Tensor:
        torch.manual_seed(0)
        (loss := loss_of(engine, model, batch)).backward()
        model.zero_grad()
        return loss.detach().cpu()

    rivals = {"ours": partial(step, our_loss), "plain": partial(step, plain_loss)}
    (ours, our_peak), (plain, plain_peak) = (with_peak_bytes(one, device) for one in rivals.values())
    torch.testing.assert_close(ours, plain, rtol=1e-4, atol=0)
    times = race(rivals, rounds, warm_up=0)
    yield Comparison("Training step", times["ours"], "plain", times["plain"], size).row()
    yield from _decoding(model.eval(), batch["pixels"][torch.arange(_TILES) % size])
    yield f"\nPeak tensor memory of a step: {our_peak / 1e6:,.0f} MB, against {plain_peak / 1e6:,.0f}."


@torch.no_grad()
def _decoding(model: Any, pixels: Tensor) -> list[str]:
    model.decoder.output.bias[model.coding.size :] = -100  # So that the sequence takes its full length.
    look = partial(model.encode, pixels[:1])

    def cached(tiles: int = 1) -> Tensor:
        return model.decoder.generate(model.encode(pixels[:tiles]))[:, :-1].cpu()

    def decode(features: Callable[[], Tensor], is_padded: bool) -> None:
        assert torch.equal(uncached_tokens(model, features, is_padded).cpu(), expected)

    expected, rows = cached(), []
    rivals = (
        ("plain", lambda: decode(look, is_padded=True), 1),
        ("encoded once", lambda: decode(look().detach, is_padded=False), 5),
    )
    for name, rival, rounds in rivals:
        times = race({"ours": cached, name: rival}, rounds, warm_up=0)
        rows.append(Comparison("Decoding 384 tokens", times["ours"], name, times[name], 1).row())
    times = race({"together": partial(cached, _TILES), "alone": cached}, 2, warm_up=0)
    alone = [_TILES * seconds for seconds in times["alone"]]
    return [
        *rows,
        Comparison(f"… {_TILES} tiles at once", times["together"], "one by one", alone, _TILES).row(),
    ]
