"""`ds-train doctor`: its arguments. `checkup.py` runs the checks."""

import sys
from typing import Annotated

import typer

from ds_train.commands.shared import (
    RECIPE_HELP,
    OptionalRanks,
    Overrides,
    fast_imports,
    run_on_ranks_if_asked,
)
from ds_train.distributed import signals


def doctor(
    context: typer.Context,
    recipe: Annotated[str | None, typer.Argument(help=RECIPE_HELP)] = None,
    overrides: Overrides = None,
    ranks: OptionalRanks = None,
    timeout: Annotated[float, typer.Option(min=1, help="How many seconds ranks wait for each other.")] = 120,
) -> None:
    """Check this machine, a recipe's data, weights and disk, and under a launcher the whole cluster."""
    from ds_train.recipe.loading import load_recipe

    loaded = load_recipe(recipe, overrides or []) if recipe else None
    run_on_ranks_if_asked(context, ranks, timeout)
    with fast_imports():
        from ds_train.commands.doctor.checkup import examine

    sys.exit(0 if examine(loaded, timeout) else signals.FAILED)
