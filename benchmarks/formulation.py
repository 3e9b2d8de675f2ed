"""A training step of the Base model, against the plain formulation of the same losses."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.corpus import Corpus
from benchmarks.timing import Comparison, race
from ds_train.data.loader import training_batches
from ds_train.data.mixture import Mixture
from ds_train.distributed.ranks import Ranks
from ds_train.engines.video_text.engine import VideoTextEngine
from ds_train.engines.video_text.model import VideoText
from ds_train.modeling.assets import write_assets
from ds_train.modeling.first_weights import whole_model
from ds_train.recipe.loading import load_recipe
from ds_train.task import Batch

_BATCH = 4


def plain_loss(model: VideoText, batch: Batch, length: int, temperature: float) -> Tensor:
    """B fusion passes for MLM and 4B for matching, on fully padded text, with logits at every text position.

    It keeps our Video Swin and fused attention, so only the formulation differs.
    """
    frames = batch["frames"]
    batch = batch["texts"]["pretrain"]
    videos, count = batch["candidates"].shape
    labels = torch.full_like(batch["tokens"], -1).repeat_interleave(count, 0)
    labels.view(-1)[batch["masked_at"]] = batch["mlm_labels"]
    padding = (0, length - labels.shape[1])
    labels = functional.pad(labels[::count], padding, value=-1)
    mask = functional.pad(batch["text_mask"], padding)
    video, text = model.video(frames), model.text(functional.pad(batch["tokens"], padding))

    assert model.mlm_head is not None
    logits = model.mlm_head(model.fusion(video, text, mask, keep_video=True)[:, -length:])
    others = batch["candidates"].flatten()
    pairs = model.fusion(video.repeat_interleave(count, 0), text[others], mask[others], keep_video=True)
    scores = model.match(pairs[:, -length:]).view(videos, count)
    mlm = functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), ignore_index=-1)
    return mlm + functional.cross_entropy(scores / temperature, batch["own"])


def training_step(corpus: Corpus, folder: Path, device: torch.device) -> Iterator[Comparison]:
    batches = [
        f"train.global_batch={_BATCH}",
        f"train.micro_batch={_BATCH}",
        f"data.train={corpus.dataset.path}",
    ]
    recipe: Any = load_recipe("video-text/base", [*batches, "data.workers=0"])
    write_assets(VideoTextEngine, recipe, [corpus.dataset], folder)
    engine = VideoTextEngine(recipe, folder)
    mixture = Mixture(recipe, dict.fromkeys(recipe.data.train, corpus.dataset))
    ((part,),) = training_batches(engine, mixture, range(1, 2), Ranks())
    model: Any = whole_model(engine, {}).to(device)
    batch, adamw = part.on(device), torch.optim.AdamW(model.parameters(), 1e-6, fused=True)

    def ours() -> Tensor:
        sums = engine.losses(model, batch).sums
        return sums["mlm"] / part.counts["mlm"] + sums["vtm"] / part.counts["vtm"]

    def plain() -> Tensor:
        return plain_loss(model, batch, recipe.inputs.text_tokens, recipe.objective.temperature)

    def step(loss: Tensor) -> float:
        loss.backward()
        adamw.step()
        adamw.zero_grad()
        return loss.item()  # Waits for the device.

    with torch.no_grad():
        model.eval()
        torch.testing.assert_close(ours(), plain(), rtol=1e-4, atol=0)
        model.train()
    rivals = {"ours": lambda: step(ours()), "plain": lambda: step(plain())}
    # On a CPU a step takes over a minute, and the check above has warmed it up.
    times = race(rivals, 2, warm_up=0) if device.type == "cpu" else race(rivals, 20)
    yield Comparison("Training step, Base model", times["ours"], "plain formulation", times["plain"], _BATCH)
