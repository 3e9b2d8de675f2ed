"""`ds-train train`: start the ranks, and train on each of them."""

import logging
import sys

import typer

from ds_train.commands.shared import Overrides, RankCount, RecipeName, fast_imports, run_on_ranks
from ds_train.distributed import launch, signals, supervisor


def train(
    context: typer.Context, recipe: RecipeName, overrides: Overrides = None, ranks: RankCount = None
) -> None:
    """Train a model from a recipe. Running the same command again resumes."""
    if launch.is_rank():
        signals.catch()
    with fast_imports():
        from ds_train.recipe.loading import load_recipe
        from ds_train.recipe.registry import engine_type
        from ds_train.run.folder import Run

        loaded = load_recipe(recipe, overrides or [], to_train=True)
    if not launch.is_rank():
        logging.disable(logging.WARNING)  # Rank 0 will give the same warnings.
        Run(loaded).check(supervisor.count_ranks(ranks) * context.obj.count)
        run_on_ranks(context, ranks, ["train", "--", recipe, *(overrides or [])])

    # Only ranks get this far.
    launch.check_world(ranks)
    with fast_imports():
        from ds_train import trainer
        from ds_train.distributed.ranks import Ranks

        engine = engine_type(loaded)
    with Ranks.join(loaded.run.deterministic) as joined:
        is_done = trainer.train(loaded, engine, joined)
    sys.exit(0 if is_done else signals.STOPPED)
