"""Captioning with the Base model: cached decoding, against running the fusion layers anew for each token."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.timing import Comparison, race
from data_tools.generators import moving_shapes
from data_tools.packing.writer import PackOptions, write_dataset
from data_tools.reader import Dataset
from ds_train.engines.video_text.decoding import greedy_captions
from ds_train.engines.video_text.engine import VideoTextEngine
from ds_train.engines.video_text.model import VideoText
from ds_train.engines.video_text.texts import Texts
from ds_train.modeling.assets import write_assets
from ds_train.modeling.first_weights import whole_model
from ds_train.recipe.loading import load_recipe

_BERT_VOCABULARY = 30522


def plain_logits(model: VideoText, video: Tensor, tokens: Tensor, texts: Texts) -> Tensor:
    """Fuse the video with [videos, length] tokens and a [MASK], and return the logits at that [MASK]."""
    assert model.mlm_head is not None
    tokens = functional.pad(tokens, (0, 1), value=texts.mask)
    count, length = tokens.shape
    causal = torch.ones(count, length, length, dtype=torch.bool, device=tokens.device).tril()
    return model.mlm_head(model.fusion(video, model.text(tokens), causal)[:, -1])


def plain_captions(model: VideoText, video: Tensor, texts: Texts, limit: int) -> list[list[int]]:
    """Decode with no cache. It too reuses video tokens, skips them in the last layer, and stops early."""
    tokens = torch.full((len(video), 1), texts.start, device=video.device)
    while tokens.shape[1] <= limit and not (tokens == texts.end).any(dim=1).all():
        tokens = torch.cat(
            [tokens, plain_logits(model, video, tokens, texts).argmax(-1, keepdim=True)], dim=1
        )
    return [list(takewhile(lambda token: token != texts.end, row)) for row in tokens[:, 1:].tolist()]


@torch.no_grad()
def measure(folder: Path, device: torch.device) -> Iterator[Comparison]:
    """Time 20 tokens for each clip of a batch, in fp32 and with random weights."""
    write_dataset(moving_shapes.source("train", 8, 0), folder / "clips", PackOptions())
    recipe: Any = load_recipe("video-text/base-caption", ["model.text.pretrained=null"])
    write_assets(VideoTextEngine, recipe, [Dataset(folder / "clips")], folder)
    engine = VideoTextEngine(recipe, folder)
    engine.bert.vocab_size = _BERT_VOCABULARY
    model: Any = whole_model(engine, {}).to(device).eval()
    inputs = recipe.inputs
    clips, rounds = (4, 2) if device.type == "cpu" else (24, 10)
    frames = torch.randint(256, (clips, inputs.frames, inputs.size, inputs.size, 3), dtype=torch.uint8)
    frames = frames.to(device)
    video = model.video(frames)
    written = {}

    def decode(way: Callable[..., list[list[int]]]) -> None:
        written[way] = way(model, video, engine.texts, inputs.caption_tokens)

    rivals: dict[str, Callable[[], object]] = {
        "ours": partial(decode, greedy_captions),
        "plain": partial(decode, plain_captions),
        "video": lambda: model.video(frames).sum().item(),
    }
    times = race(rivals, rounds, warm_up=int(device.type != "cpu"))
    if written[greedy_captions] != written[plain_captions]:
        raise AssertionError("cached decoding wrote other tokens than the plain way")
    yield Comparison("Caption decoding, Base model", times["ours"], "no cache", times["plain"], clips)
    ours, plain = ([*map(sum, zip(times[way], times["video"], strict=True))] for way in ("ours", "plain"))
    yield Comparison("The same with Video Swin's pass", ours, "no cache", plain, clips)
