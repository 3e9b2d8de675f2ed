"""`ds-train predict`: print a saved model's predictions."""

import json

import typer

from ds_train.commands.shared import OptionalRanks, Overrides, SavedPath, fast_imports, run_on_ranks_if_asked


def predict(
    context: typer.Context, saved: SavedPath, options: Overrides = None, ranks: OptionalRanks = None
) -> None:
    """Print predictions as JSON lines. Each task has its own keys, such as text="..." data=DATASET."""
    from ds_train.checkpoint.saved import SavedModel

    model = SavedModel.find(saved)
    run_on_ranks_if_asked(context, ranks)
    with fast_imports():
        from ds_train.distributed.ranks import Ranks
        from ds_train.inference import predict_saved

    with Ranks.join() as joined:
        for prediction in predict_saved(model, options or [], joined):
            if joined.is_rank_zero:
                print(json.dumps(prediction))
