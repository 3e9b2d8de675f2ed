"""Time ds-train's step against a bare DeepSpeed loop, on the same model, groups and preloaded batches."""

import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import deepspeed
import torch

from benchmarks.timing import Comparison, race
from ds_train.data.loader import MicroBatch, training_batches
from ds_train.distributed.ranks import Ranks
from ds_train.engines.video_text.engine import VideoTextEngine
from ds_train.modeling.first_weights import whole_model
from ds_train.recipe.loading import load_recipe
from ds_train.run.folder import Run
from ds_train.run.guard import guarded
from ds_train.trainer import Trainer
from ds_train.training.resume import begin
from ds_train.zero.ds_config import resolve_deepspeed
from ds_train.zero.tuning import tuned

_ROUNDS = 100


def wait_for_all(ranks: Ranks) -> None:
    ranks.sum(ranks.tensor(0)).item()


def bare_loop(trainer: Trainer) -> Callable[[Sequence[MicroBatch]], None]:
    """Return a function that takes one step of a bare DeepSpeed loop, with the trainer's settings."""
    engine = trainer.engine
    optim = engine.recipe.optim
    ranks = trainer.ranks
    model = whole_model(engine, {})
    config = {**resolve_deepspeed(engine.recipe, ranks.world, _ROUNDS), "gradient_clipping": optim.clip}
    config = tuned(
        config, [parameter.numel() for parameter in model.parameters()], ranks.device.type == "cuda"
    )
    named = dict(model.named_parameters())
    ours = trainer.zero.optimizer
    groups = [
        {"params": [named[name] for name in names], "weight_decay": options["weight_decay"]}
        for names, options in zip(ours.names, ours.param_groups, strict=True)
    ]
    adamw = torch.optim.AdamW(groups, optim.lr, optim.betas, fused=True)
    bare: Any = deepspeed.initialize(model=model, optimizer=adamw, config=config)[0]

    def step(micro_batches: Sequence[MicroBatch]) -> None:
        for part in micro_batches:
            sums = engine.losses(bare, part.on(ranks.device)).sums
            bare.backward(sum(total / max(1, part.counts[term]) for term, total in sums.items()))
            bare.step()

    return step


def compare(folder: Path, ranks: Ranks) -> Comparison:
    """Compare the two loops, step by step.

    Ours does all that a real step does, including metrics.jsonl, TensorBoard and the progress display.
    """
    settings = [f"data.train={folder / 'shards'}", f"run.dir={folder / 'run'}", "checkpoint.every=0"]
    recipe = load_recipe("video-text/tiny", settings)
    run = Run(recipe)
    with (
        guarded(recipe, ranks),
        closing(Trainer(run, begin(run, VideoTextEngine, ranks), VideoTextEngine, ranks)) as trainer,
    ):
        steps = list(training_batches(trainer.engine, trainer.mixture, range(1, _ROUNDS + 2), ranks))
        bare = bare_loop(trainer)
        for_ours = iter(steps)
        for_bare = iter(steps)

        def our_step() -> None:
            trainer.take_steps([next(for_ours)])
            wait_for_all(ranks)

        def bare_step() -> None:
            bare(next(for_bare))
            wait_for_all(ranks)

        times = race({"ours": our_step, "bare": bare_step}, _ROUNDS)
    name = f"Trainer step time, tiny model at world size {ranks.world}"
    samples = recipe.train.global_batch
    return Comparison(name, times["ours"], "bare DeepSpeed", times["bare"], samples, is_cost=True)


if __name__ == "__main__":
    with Ranks.join() as joined:
        comparison = compare(Path(sys.argv[-1]), joined)
        if joined.is_rank_zero:
            (Path(sys.argv[-1]) / "overhead.txt").write_text(comparison.row())
