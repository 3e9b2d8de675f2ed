"""`ds-train cache`: store a frozen encoder's outputs as a dataset. `write_cache.py` does the work."""

import sys
from typing import Annotated

import typer

from ds_train.commands.shared import Overrides, RankCount, RecipeName, fast_imports, run_on_ranks
from ds_train.distributed import launch, signals


def cache(
    context: typer.Context,
    recipe: RecipeName,
    dataset: Annotated[str, typer.Argument(help="The dataset to encode: a folder or a URL.")],
    out: Annotated[str, typer.Argument(help="The dataset to create, for data.train or data.val.")],
    overrides: Overrides = None,
    crops: Annotated[
        int, typer.Option(min=1, max=1024, help="Crops per picture, the first of them central.")
    ] = 1,
    shard_samples: Annotated[
        int, typer.Option(min=1, help="Samples per shard. Ranks share the shards.")
    ] = 1024,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier dataset.")] = False,
    ranks: RankCount = None,
) -> None:
    """Run the recipe's frozen encoder over a dataset once. Running the same command again resumes."""
    if launch.is_rank():
        signals.catch()
    from data_tools.reader import Dataset
    from data_tools.storage.location import locate
    from data_tools.storage.overlap import check_no_overlap
    from ds_train.recipe.loading import load_recipe
    from ds_train.recipe.registry import engine_type

    loaded = load_recipe(recipe, overrides or [])
    remote = loaded.data.remote.options
    source = Dataset(dataset, remote)
    target = locate(out, remote)
    check_no_overlap(target, source.locations())
    if not launch.is_rank():
        run_on_ranks(context, ranks)

    launch.check_world(ranks)
    with fast_imports():
        from ds_train.commands.write_cache import CacheOptions, write_cache
        from ds_train.distributed.ranks import Ranks
        from ds_train.run.guard import watched

        engine = engine_type(loaded)
    options = CacheOptions(crops, shard_samples, overwrite)
    with Ranks.join(loaded.run.deterministic, loaded.run.hang_seconds) as joined, watched(loaded, joined):
        is_done = write_cache(engine, loaded, source, target, options, joined)
    sys.exit(0 if is_done else signals.STOPPED)
