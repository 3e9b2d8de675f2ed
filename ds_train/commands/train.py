"""`ds-train train`: start the ranks, and train on each of them."""

import logging
import os
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from ds_train.commands.shared import Overrides, RankCount, fast_imports, run_on_ranks
from ds_train.distributed import launch, signals, supervisor

if TYPE_CHECKING:
    from ds_train.config import Recipe

log = logging.getLogger(__name__)

# Slurm and torchrun count here how often they have run the same command again.
_RESTART_COUNTS = ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")

RecipeOrRun = Annotated[
    str,
    typer.Argument(
        help="A YAML file, a name from `ds-train recipes`, or a run folder to resume with its recipe."
    ),
]
Fresh = Annotated[
    bool,
    typer.Option("--fresh", help="Start from the beginning, and set the folder's run aside in earlier/."),
]


def train(
    context: typer.Context,
    recipe: RecipeOrRun,
    overrides: Overrides = None,
    ranks: RankCount = None,
    fresh: Fresh = False,
) -> None:
    """Train a model from a recipe. Running the same command again resumes."""
    if launch.is_rank():
        signals.catch()
        log.info("importing PyTorch, DeepSpeed and the task")
    else:
        log.info("checking %s and its data", recipe)
        logging.disable(logging.WARNING)  # Rank 0 will give the same warnings.
    # A job that is run again by its scheduler must not set its own progress aside.
    fresh = fresh and all(os.environ.get(name, "0") == "0" for name in _RESTART_COUNTS)
    with fast_imports():
        from ds_train.recipe.loading import load_recipe
        from ds_train.run.stored_recipe import stored_recipe

        source, *keys = stored_recipe(recipe, overrides or [], fresh=fresh)
        loaded = load_recipe(source, keys, to_train=True, fresh=fresh)
    if launch.is_rank():
        launch.check_world(ranks)
        _train_on_this_rank(loaded, fresh=fresh)
    else:
        with fast_imports():  # Counting GPUs imports torch.
            count = supervisor.count_ranks(ranks)
        _prepare_job(context, loaded, count, fresh=fresh)
        # The ranks do not get --fresh, as they may be restarted.
        run_on_ranks(context, ranks, ["train", "--", source, *keys], loaded.run)


def _prepare_job(context: typer.Context, recipe: "Recipe", ranks: int, *, fresh: bool) -> None:
    """Find mistakes before this machine's ranks start, and set an earlier run aside if that is asked for."""
    from ds_train.run.folder import Run
    from ds_train.run.fresh import set_aside

    run = Run(recipe)
    run.check(ranks * context.obj.count, fresh=fresh)
    logging.disable(logging.NOTSET)
    if fresh and context.obj.rank == 0:
        set_aside(run)
    log.info("starting %d %s for %s", ranks, "rank" if ranks == 1 else "ranks", run.folder)


def _train_on_this_rank(recipe: "Recipe", *, fresh: bool) -> None:
    """Join the other ranks, train, and exit with the job's status."""
    if fresh and launch.rank() == 0:  # Another launcher has started the ranks. They wait for this one.
        from ds_train.run.folder import Run
        from ds_train.run.fresh import set_aside

        run = Run(recipe)
        run.check(int(os.environ["WORLD_SIZE"]), fresh=True)
        set_aside(run)
    with fast_imports():
        from ds_train import trainer
        from ds_train.distributed.ranks import Ranks
        from ds_train.recipe.registry import engine_type

        engine = engine_type(recipe)
    with Ranks.join(recipe.run.deterministic, recipe.run.hang_seconds) as joined:
        is_done = trainer.train(recipe, engine, joined)
    sys.exit(0 if is_done else signals.STOPPED)
