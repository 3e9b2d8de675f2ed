"""`ds-train predict`: print a saved model's predictions."""

import json
import logging
from pathlib import Path
from typing import Annotated

import typer

from ds_train.commands.shared import OptionalRanks, Overrides, fast_imports, run_on_ranks_if_asked

log = logging.getLogger(__name__)

# It is optional only so that --help can see it.
SavedOrNone = Annotated[
    Path | None,
    typer.Argument(
        metavar="RUN_OR_EXPORT", help="A run, a checkpoint or an export, or its URL.", show_default=False
    ),
]
Help = Annotated[
    bool, typer.Option("--help", help="Show this, and the keys of the model's task or of every task.")
]


def predict(
    context: typer.Context,
    saved: SavedOrNone = None,
    options: Overrides = None,
    ranks: OptionalRanks = None,
    show_help: Help = False,
) -> None:
    """Print predictions as JSON lines. Each task has its own keys, such as text="..." data=DATASET."""
    from ds_train.checkpoint.saved import SavedModel

    if show_help:
        from ds_train.commands.predict_help import describe_keys

        typer.echo(context.get_help())
        print(describe_keys(saved, options or []))
        return
    if not saved:
        context.fail("Missing argument 'RUN_OR_EXPORT'. `ds-train predict --help` lists each task's keys.")
    model = SavedModel.find(saved)
    log.info("loading %s", model.path)
    run_on_ranks_if_asked(context, ranks)
    with fast_imports():
        from ds_train.distributed.ranks import Ranks
        from ds_train.inference import predict_saved

    with Ranks.join() as joined:
        for prediction in predict_saved(model, options or [], joined):
            if joined.is_rank_zero:
                print(json.dumps(prediction))
