"""The command line of `ds-train replay`."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ds_train.commands.shared import Overrides, RankCount, fast_imports, run_on_ranks
from ds_train.distributed import launch, signals

if TYPE_CHECKING:
    from ds_train.commands.replay.stored_run import StoredRun


def replay(
    context: typer.Context,
    run: Annotated[Path, typer.Argument(help="The run's folder. A job may be running in it.")],
    step: Annotated[int, typer.Argument(min=1, help="The step's number, as in metrics.jsonl.")],
    overrides: Overrides = None,
    ranks: RankCount = None,
    samples: Annotated[
        bool, typer.Option("--samples", help="Only list the step's samples, for `ds-shard preview`.")
    ] = False,
) -> None:
    """Take a step again from the nearest checkpoint, compare it with the log, and rank its micro-batches.

    Exits with 1 if the logged step was not reproduced.
    """
    with fast_imports():
        from ds_train.commands.replay.samples import list_samples
        from ds_train.commands.replay.stored_run import StoredRun

    with StoredRun(run, overrides or []) as stored:
        if samples:
            for sample in list_samples(stored, step):
                print(json.dumps(sample))
            return
        if not launch.is_rank():
            stored.checkpoints_before(step)  # Mistakes show before any rank starts.
        else:
            signals.unblock()
            launch.check_world(ranks)
            sys.exit(0 if _replay_on_this_rank(stored, step) else 1)
    run_on_ranks(context, ranks)


def _replay_on_this_rank(stored: "StoredRun", step: int) -> bool:
    """Replay with the other ranks. Rank 0 prints the report, and returns whether the log bore it out."""
    with fast_imports():
        from ds_train.commands.replay.replaying import replay_to
        from ds_train.commands.replay.report import describe
        from ds_train.distributed.ranks import Ranks
        from ds_train.modeling.precision import tf32_products
        from ds_train.run.guard import watched

    recipe = stored.run.recipe
    with Ranks.join(recipe.run.deterministic, recipe.run.hang_seconds) as joined:
        with watched(recipe, joined), tf32_products(recipe.run.allows_tf32):
            result = replay_to(stored, step, joined)
        if joined.is_rank_zero:
            print(describe(result), flush=True)
    return not (joined.is_rank_zero and result.first_difference)
