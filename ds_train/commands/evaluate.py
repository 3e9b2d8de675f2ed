"""`ds-train eval`: evaluate a saved model."""

import json
import logging
from pathlib import Path
from typing import Annotated

import typer

from ds_train.commands.shared import OptionalRanks, Overrides, SavedPath, fast_imports, run_on_ranks_if_asked

log = logging.getLogger(__name__)


def evaluate(
    context: typer.Context,
    saved: SavedPath,
    overrides: Overrides = None,
    out: Annotated[Path | None, typer.Option(help="Also write the results to this JSON file.")] = None,
    ranks: OptionalRanks = None,
) -> None:
    """Print the metrics of each dataset in data.val, as JSON."""
    from ds_train.checkpoint.saved import SavedModel, require_local
    from ds_train.commands import results_file
    from ds_train.recipe.loading import load_recipe

    if out:
        require_local(out, "name a file on a disk")
    model = SavedModel.find(saved)
    log.info("loading %s", model.path)
    recipe = load_recipe(model.recipe, overrides or [])
    if out:
        places = [entry.path for entry in (*recipe.data.train.values(), *recipe.data.val.values())]
        results_file.check_place(out, model.path, [place for place in places if isinstance(place, Path)])
    run_on_ranks_if_asked(context, ranks)
    with fast_imports():
        from ds_train.distributed.ranks import Ranks
        from ds_train.inference import evaluate_saved
        from ds_train.tracking.metrics_file import finite_or_none

    with Ranks.join(recipe.run.deterministic) as joined:
        results = json.dumps(finite_or_none(evaluate_saved(model, overrides or [], joined)), indent=2)
        if joined.is_rank_zero:
            print(results)
            if out:
                results_file.write(out, results + "\n")
