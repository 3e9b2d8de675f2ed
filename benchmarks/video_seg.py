"""Inference and a training step with Video Swin Tiny at 360×640, against the plain formulation."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.costs import with_peak_bytes
from benchmarks.timing import Comparison, race
from data_tools.generators import referred_shapes
from data_tools.media import pictures
from data_tools.packing.writer import PackOptions, write_dataset
from data_tools.reader import Dataset
from ds_train.data.transforms import resize
from ds_train.engines.video_seg import data, losses
from ds_train.engines.video_seg.engine import VideoSegEngine
from ds_train.engines.video_seg.model import Tracks
from ds_train.engines.video_seg.networks.mask_head import CHANNELS, KERNEL_PARTS, STRIDE, enlarged
from ds_train.modeling.assets import write_assets
from ds_train.modeling.first_weights import whole_model
from ds_train.recipe.loading import load_recipe
from ds_train.task import Batch, Context, Outcome

_SHAPE, _FRAMES = (360, 640), 8
_SENTENCES = ("the red star", "the blue circle moving left", "the square", "the white thing that goes up")


def plain_masks(tracks: Tracks) -> Tensor:
    """Every query's mask in every layer: a copy of the features for each, and grouped convolutions."""
    rows, columns = tracks.features.shape[-2:]
    axes = (STRIDE * (torch.arange(length, device=tracks.centres.device) + 0.5) for length in (columns, rows))
    places, layers = torch.stack(torch.meshgrid(*axes, indexing="xy")), []
    for kernels, centres in zip(tracks.kernels, tracks.centres, strict=True):
        features = tracks.features[:, :, None].expand(*centres.shape[:-1], CHANNELS, rows, columns)
        hidden = torch.cat([features, centres[..., None, None] - places], dim=3).view(1, -1, rows, columns)
        parts = kernels.flatten(0, 2).split(KERNEL_PARTS, dim=1)
        for at, (weight, bias) in enumerate(zip(parts[:3], parts[3:], strict=True)):
            hidden = hidden.relu() if at else hidden
            hidden = functional.conv2d(
                hidden, weight.reshape(bias.numel(), -1, 1, 1), bias.flatten(), groups=len(bias)
            )
        layers.append(hidden.view(*centres.shape[:-1], rows, columns))
    return torch.stack(layers)


def plain_outcome(engine: VideoSegEngine, model: Any, batch: Batch) -> Outcome:
    """All masks carry gradients, and the matched ones are picked from them. The network itself is ours."""
    tracks, sentences = model(batch)
    masks, size = plain_masks(tracks), batch["masks"].shape[-2:]
    with torch.no_grad():
        overlaps = torch.stack(
            [losses.dice(enlarged(layer, size).sigmoid(), batch["masks"]) for layer in masks]
        )
    matched = losses.match_costs(tracks, overlaps, batch, dict(engine.recipe.objective)).argmin(dim=-1)
    logits = enlarged(masks.take_along_dim(matched[..., None, None, None, None], dim=3), size)
    return Outcome(
        {
            term: one.sum()
            for term, one in losses.layer_sums(tracks, sentences, matched, logits, batch).items()
        }
    )


def plain_logits(engine: VideoSegEngine, model: Any, frames: np.ndarray, sentences: Sequence[str]) -> Tensor:
    """The whole network for each sentence, with all masks built. Only the chosen one is enlarged."""
    chosen = []
    for sentence in sentences:
        tracks, _ = model(_on(data.stack_frames([frames]) | engine.sentences.batch([sentence]), model))
        chosen.append(
            enlarged(plain_masks(tracks)[-1, 0, :, losses.best_queries(tracks.logits)[-1, 0]], _SHAPE)
        )
    return torch.stack(chosen, dim=1)


def measure(folder: Path, device: torch.device) -> Iterator[str]:
    write_dataset(referred_shapes.source("train", 8, 0), folder / "referred", PackOptions())
    recipe: Any = load_recipe("video-seg/joint", [])
    write_assets(VideoSegEngine, recipe, [Dataset(folder / "referred")], folder / "seg")
    engine, example = VideoSegEngine(recipe, folder / "seg"), _example()
    model: Any = whole_model(engine, {}).to(device).eval()
    peaks, rounds = ["\n| | Peak MB | Plain |\n|---|---|---|"], 2 if device.type == "cpu" else 20

    def compare(name: str, rivals: dict[str, Callable[[], Tensor]]) -> str:
        # Measuring memory also warms both up.
        (ours, our_peak), (plain, plain_peak) = (with_peak_bytes(one, device) for one in rivals.values())
        torch.testing.assert_close(ours, plain, rtol=1e-4, atol=1e-4 * plain.abs().max().item())
        peaks.append(f"| {name} | {our_peak / 1e6:,.0f} | {plain_peak / 1e6:,.0f} |")
        times = race(rivals, rounds, warm_up=0)
        return Comparison(name, times["ours"], "plain", times["plain"], 1).row()

    with torch.no_grad():
        logits = partial(engine.segmenter(model).logits, example.frames, _SENTENCES, _SHAPE)
        plain = partial(plain_logits, engine, model, example.frames, _SENTENCES)
        rivals = {"ours": lambda: torch.stack(list(logits())).cpu(), "plain": lambda: plain().cpu()}
        yield compare("Inference, four sentences", rivals)

    batch = _on(engine.collate([example], np.random.default_rng(0), Context(True, "clips")), model.train())
    outcomes: dict[str, Any] = {"ours": engine.losses, "plain": partial(plain_outcome, engine)}
    yield compare(
        "Training step",
        {name: partial(_step, engine, model, batch, one) for name, one in outcomes.items()},
    )
    yield from peaks


def _example() -> data.Example:
    clip, positions = referred_shapes.make_clip("benchmark"), np.arange(_FRAMES) % referred_shapes.FRAMES
    frames = [resize(pictures.decode(clip.frames[at][1]), _SHAPE).numpy() for at in positions]
    masks = enlarged(
        torch.tensor(np.stack([pictures.decode_mask(clip.masks[at][1]) == 1 for at in positions])).float(),
        _SHAPE,
    )
    return data.Example(np.stack(frames), masks.numpy() > 0.5, clip.annotations[0]["caption"])


def _on(batch: Batch, model: Any) -> Batch:
    device = model.level_positions.device
    return {name: value.to(device) if isinstance(value, Tensor) else value for name, value in batch.items()}


def _step(
    engine: VideoSegEngine, model: Any, batch: Batch, outcome_of: Callable[[Any, Batch], Outcome]
) -> Tensor:
    torch.manual_seed(0)
    sums, counts = outcome_of(model, batch).sums, engine.counts(batch)
    loss = torch.stack([weight * sums[term] / counts[term] for term, weight in engine.recipe.objective]).sum()
    loss.backward()
    model.zero_grad()
    return loss.detach().cpu()
