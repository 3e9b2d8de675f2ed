"""Time how long training pauses for a save, and leave a checkpoint for the conversion benchmarks."""

import shutil
import sys
from contextlib import closing
from pathlib import Path

from benchmarks.timing import Comparison, race
from data_tools.util.files import sync
from ds_train.data.loader import training_batches
from ds_train.distributed.ranks import Ranks
from ds_train.engines.video_text.engine import VideoTextEngine
from ds_train.recipe.loading import load_recipe
from ds_train.run.folder import Run
from ds_train.trainer import Trainer
from ds_train.training.resume import begin

_ROUNDS = 3
# The video-text model with a fusion encoder the size of BERT-large: 305M parameters.
_SETTINGS = [
    "model.text.width=1024",
    "model.text.layers=24",
    "model.text.heads=16",
    "precision=bf16",
    "inputs.size=32",
    "inputs.frames=1",
    "train.global_batch=4",
    "train.micro_batch=2",
    "optim.warmup=0",
    "data.workers=0",
    "checkpoint.keep=1",
    "log.tensorboard=false",
]


def compare(folder: Path, stage: str, ranks: Ranks) -> list[Comparison]:
    """Compare our save with DeepSpeed's `save_checkpoint` followed by fsync, at one ZeRO stage."""
    own = [f"data.train={folder / 'shards'}", f"run.dir={folder / 'large'}", f"deepspeed=zero{stage}"]
    run = Run(load_recipe("video-text/tiny", [*_SETTINGS, *own]))
    plain = folder / "plain"
    with closing(Trainer(run, begin(run, VideoTextEngine, ranks), VideoTextEngine, ranks)) as trainer:
        trainer.take_steps(training_batches(trainer.engine, trainer.mixture, range(1, 2), ranks))

        def settle() -> None:
            trainer.saver.finish()
            ranks.on_rank_zero(lambda: shutil.rmtree(plain, ignore_errors=True))
            trainer.state.step += 1

        def ours() -> None:
            trainer.saver.save(trainer.state)
            ranks.gather(None)

        def durable_save_checkpoint() -> None:
            trainer.zero.model.save_checkpoint(plain, "tag")
            files = sorted((plain / "tag").iterdir())[ranks.rank :: ranks.world]
            for path in (*files, plain / "tag", plain / "latest", plain):
                sync(path)
            ranks.gather(None)

        times = race({"ours": ours, "plain": durable_save_checkpoint}, 1 + _ROUNDS, settle, warm_up=0)
        settle()
    name = f"Pause per save, stage {stage}"
    baseline = "save_checkpoint and fsync"
    return [
        Comparison(name, times["ours"][1:], baseline, times["plain"][1:], None, is_cost=True),
        Comparison("A job's first save", times["ours"][:1], baseline, times["plain"][:1], None, is_cost=True),
    ]


if __name__ == "__main__":
    scratch = Path(sys.argv[-2])
    with Ranks.join() as joined:
        comparisons = compare(scratch, sys.argv[-1], joined)
        if joined.is_rank_zero:
            (scratch / "saving.txt").write_text("\n".join(map(Comparison.row, comparisons)))
