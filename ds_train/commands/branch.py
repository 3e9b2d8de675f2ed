"""`ds-train branch`: start a new run from another's checkpoint."""

from pathlib import Path
from typing import Annotated

import typer

from ds_train.commands.shared import Overrides, RankCount
from ds_train.commands.train import train


def branch(
    context: typer.Context,
    parent: Annotated[Path, typer.Argument(help="A checkpoint, or a run, which means its latest one.")],
    new_run: Annotated[Path, typer.Argument(help="The new run's folder.")],
    overrides: Overrides = None,
    recipe: Annotated[str | None, typer.Option(help="Use this recipe in place of the parent's.")] = None,
    ranks: RankCount = None,
) -> None:
    """Train on from a checkpoint with a changed recipe, keeping its optimizer and its place in the data."""
    from ds_train.run.branch import training_arguments

    source, *keys = training_arguments(parent, new_run, recipe, overrides or [])
    train(context, source, keys, ranks)
