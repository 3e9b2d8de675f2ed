"""ds-train. Heavy imports wait until a command needs them, so mistakes and --help answer at once."""

import gc
import json
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from data_tools.errors import UserError
from data_tools.reader import Dataset
from data_tools.storage.location import locate
from ds_train.branch import training_arguments
from ds_train.checkpoint.saved import SavedModel
from ds_train.messages import show_messages
from ds_train.recipe import built_in_recipes, dump_recipe, load_recipe
from ds_train.registry import engine_type
from ds_train.run import Run
from ds_train.runtime import launch, signals, supervisor

app = typer.Typer(
    help="Train vision and multimodal models with DeepSpeed: the same run on any hardware.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

RecipeName = Annotated[str, typer.Argument(help="A YAML file, or a name from `ds-train recipes`.")]
Saved = Annotated[Path, typer.Argument(metavar="RUN_OR_EXPORT", help="A run, a checkpoint or an export.")]
Settings = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", show_default=False)]
RankCount = Annotated[
    int | None, typer.Option(min=1, help="Ranks to start on this machine.", show_default="one per GPU, or 1")
]


@app.command()
def train(
    recipe: RecipeName,
    overrides: Settings = None,
    ranks: RankCount = None,
) -> None:
    """Train. Running the same command again resumes."""
    if launch.is_rank():
        signals.catch()
    loaded = load_recipe(recipe, overrides or [])
    if not launch.is_rank():
        world = supervisor.count_ranks(ranks)
        logging.disable(logging.WARNING)  # Rank 0 will give the same warnings.
        Run(loaded).check(world)
        sys.exit(supervisor.supervise(world, ["train", "--", recipe, *(overrides or [])]))

    launch.check_world(ranks)
    with _importing():
        from ds_train import trainer
        from ds_train.runtime.ranks import Ranks

        engine = engine_type(loaded)
    with Ranks.join(loaded.run.deterministic) as joined:
        is_done = trainer.train(loaded, engine, joined)
    sys.exit(0 if is_done else signals.STOPPED)


@app.command()
def branch(
    parent: Annotated[Path, typer.Argument(help="A checkpoint, or a run, which means its latest one.")],
    new_run: Annotated[Path, typer.Argument(help="The new run's folder.")],
    overrides: Settings = None,
    recipe: Annotated[str | None, typer.Option(help="Use this recipe in place of the parent's.")] = None,
    ranks: RankCount = None,
) -> None:
    """Train on from a checkpoint with a changed recipe, keeping its optimizer and its place in the data."""
    source, *keys = training_arguments(parent, new_run, recipe, overrides or [])
    train(source, keys, ranks)


@app.command()
def cache(
    recipe: RecipeName,
    dataset: Annotated[str, typer.Argument(help="The dataset to encode: a folder or a URL.")],
    out: Annotated[str, typer.Argument(help="The dataset to create, for data.train or data.val.")],
    overrides: Settings = None,
    crops: Annotated[int, typer.Option(min=1, max=1024, help="Per picture; the first is the centre.")] = 1,
    shard_samples: Annotated[int, typer.Option(min=1, help="Ranks share the work by shards.")] = 1024,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier dataset.")] = False,
    ranks: RankCount = None,
) -> None:
    """Run the recipe's frozen encoder over a dataset once. Running the same command again resumes."""
    if launch.is_rank():
        signals.catch()
    loaded = load_recipe(recipe, overrides or [])
    remote = loaded.data.remote.options
    source, target = Dataset(dataset, remote), locate(out, remote)
    if os.path.realpath(str(source.path)) == os.path.realpath(str(target)):
        raise UserError(f"{out}: is the dataset itself; name a new folder for its cache")
    if not launch.is_rank():
        sys.exit(supervisor.supervise(supervisor.count_ranks(ranks), sys.argv[1:]))

    launch.check_world(ranks)
    with _importing():
        from ds_train.cache import CacheOptions, write_cache
        from ds_train.runtime.ranks import Ranks

        engine = engine_type(loaded)
    options = CacheOptions(crops, shard_samples, overwrite)
    with Ranks.join(loaded.run.deterministic) as joined:
        is_done = write_cache(engine, loaded, source, target, options, joined)
    sys.exit(0 if is_done else signals.STOPPED)


@app.command("eval")
def evaluate(
    saved: Saved,
    overrides: Settings = None,
    out: Annotated[Path | None, typer.Option(help="Also write the results to this JSON file.")] = None,
) -> None:
    """Print the metrics of each dataset in data.val, as JSON."""
    model = SavedModel.find(saved)

    from ds_train.inference import evaluate_saved
    from ds_train.runtime.ranks import Ranks
    from ds_train.tracking.metrics_file import finite_or_none

    with Ranks.join() as ranks:
        results = json.dumps(finite_or_none(evaluate_saved(model, overrides or [], ranks)), indent=2)
        if ranks.is_first:
            print(results)
            if out:
                out.write_text(results + "\n")


@app.command()
def predict(saved: Saved, options: Settings = None) -> None:
    """Print predictions as JSON lines. Each task has its own keys, such as text="..." data=DATASET."""
    model = SavedModel.find(saved)

    from ds_train.inference import predict_saved
    from ds_train.runtime.ranks import Ranks

    with Ranks.join() as ranks:
        for prediction in predict_saved(model, options or [], ranks):
            if ranks.is_first:
                print(json.dumps(prediction))


@app.command()
def recipes(
    name: Annotated[str | None, typer.Argument(help="Print this recipe with every key.")] = None,
    overrides: Settings = None,
) -> None:
    """List the built-in recipes, or print one in full."""
    if name:
        print(dump_recipe(load_recipe(name, overrides or [])), end="")
        return
    for built_in, path in built_in_recipes().items():
        print(f"{built_in:30} {path.read_text(encoding='utf-8').splitlines()[0].removeprefix('# ')}")


@contextmanager
def _importing() -> Iterator[None]:
    """Modules are never garbage, and looking through them again and again costs a start seconds."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def main() -> None:
    show_messages(logging.INFO if launch.rank() == 0 else logging.ERROR)
    arguments = [argument for argument in sys.argv[1:] if not argument.startswith("--local_rank=")]
    launch.run_reporting_once(lambda: app(arguments, prog_name="ds-train"))
