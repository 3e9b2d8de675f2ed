"""ds-train. Imports wait until a command needs them, so --help and mistakes answer at once."""

import gc
import json
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from data_tools.errors import UserError
from data_tools.util.commands import Commands
from ds_train.distributed import launch, signals, supervisor
from ds_train.distributed.nodes import Nodes, adopt_slurm_task
from ds_train.util.messages import show_messages

app = typer.Typer(
    cls=Commands,
    help="Train vision and multimodal models with DeepSpeed: the same run on any hardware.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

_RECIPE_HELP = "A YAML file, or a name from `ds-train recipes`."
RecipeName = Annotated[str, typer.Argument(help=_RECIPE_HELP)]
Saved = Annotated[Path, typer.Argument(metavar="RUN_OR_EXPORT", help="A run, a checkpoint or an export.")]
Settings = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", show_default=False)]
RankCount = Annotated[
    int | None, typer.Option(min=1, help="Ranks to start on this machine.", show_default="one per GPU, or 1")
]
OptionalRanks = Annotated[
    int | None, typer.Option(min=1, help="Ranks to start on this machine.", show_default="one process")
]


@app.callback()
def place(
    context: typer.Context,
    nodes: Annotated[int | None, typer.Option(min=1, help="Machines that each run this command.")] = None,
    node_rank: Annotated[int | None, typer.Option(min=0, help="This machine's number, from 0.")] = None,
    master: Annotated[str | None, typer.Option(metavar="HOST[:PORT]", help="Where node 0 is.")] = None,
) -> None:
    is_given = (nodes, node_rank, master) != (None, None, None)
    context.obj = Nodes.from_options(nodes, node_rank, master) if is_given else Nodes.from_slurm()


@app.command()
def train(
    context: typer.Context, recipe: RecipeName, overrides: Settings = None, ranks: RankCount = None
) -> None:
    """Train. Running the same command again resumes."""
    if launch.is_rank():
        signals.catch()
    with _importing():
        from ds_train.recipe.loading import load_recipe
        from ds_train.recipe.registry import engine_type
        from ds_train.run.folder import Run

        loaded = load_recipe(recipe, overrides or [])
    if not launch.is_rank():
        logging.disable(logging.WARNING)  # Rank 0 will give the same warnings.
        Run(loaded).check(supervisor.count_ranks(ranks) * context.obj.count)
        _start_ranks(context, ranks, ["train", "--", recipe, *(overrides or [])])

    launch.check_world(ranks)
    with _importing():
        from ds_train import trainer
        from ds_train.distributed.ranks import Ranks

        engine = engine_type(loaded)
    with Ranks.join(loaded.run.deterministic) as joined:
        is_done = trainer.train(loaded, engine, joined)
    sys.exit(0 if is_done else signals.STOPPED)


@app.command()
def branch(
    context: typer.Context,
    parent: Annotated[Path, typer.Argument(help="A checkpoint, or a run, which means its latest one.")],
    new_run: Annotated[Path, typer.Argument(help="The new run's folder.")],
    overrides: Settings = None,
    recipe: Annotated[str | None, typer.Option(help="Use this recipe in place of the parent's.")] = None,
    ranks: RankCount = None,
) -> None:
    """Train on from a checkpoint with a changed recipe, keeping its optimizer and its place in the data."""
    from ds_train.run.branch import training_arguments

    source, *keys = training_arguments(parent, new_run, recipe, overrides or [])
    train(context, source, keys, ranks)


@app.command()
def cache(
    context: typer.Context,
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
    from data_tools.reader import Dataset
    from data_tools.storage.location import locate
    from ds_train.recipe.loading import load_recipe
    from ds_train.recipe.registry import engine_type

    loaded = load_recipe(recipe, overrides or [])
    remote = loaded.data.remote.options
    source, target = Dataset(dataset, remote), locate(out, remote)
    if os.path.realpath(str(source.path)) == os.path.realpath(str(target)):
        raise UserError(f"{out}: is the dataset itself; name a new folder for its cache")
    if not launch.is_rank():
        _start_ranks(context, ranks)

    launch.check_world(ranks)
    with _importing():
        from ds_train.commands.write_cache import CacheOptions, write_cache
        from ds_train.distributed.ranks import Ranks

        engine = engine_type(loaded)
    options = CacheOptions(crops, shard_samples, overwrite)
    with Ranks.join(loaded.run.deterministic) as joined:
        is_done = write_cache(engine, loaded, source, target, options, joined)
    sys.exit(0 if is_done else signals.STOPPED)


@app.command("eval")
def evaluate(
    context: typer.Context,
    saved: Saved,
    overrides: Settings = None,
    out: Annotated[Path | None, typer.Option(help="Also write the results to this JSON file.")] = None,
    ranks: OptionalRanks = None,
) -> None:
    """Print the metrics of each dataset in data.val, as JSON."""
    from ds_train.checkpoint.saved import SavedModel
    from ds_train.commands import results_file
    from ds_train.recipe.loading import load_recipe

    model = SavedModel.find(saved)
    if out:
        data = load_recipe(model.recipe, overrides or []).data
        places = [entry.path for entry in (*data.train.values(), *data.val.values())]
        results_file.check_place(out, model.path, [place for place in places if isinstance(place, Path)])
    _start_ranks_if_asked(context, ranks)
    with _importing():
        from ds_train.distributed.ranks import Ranks
        from ds_train.inference import evaluate_saved
        from ds_train.tracking.metrics_file import finite_or_none

    with Ranks.join() as joined:
        results = json.dumps(finite_or_none(evaluate_saved(model, overrides or [], joined)), indent=2)
        if joined.is_rank_zero:
            print(results)
            if out:
                results_file.write(out, results + "\n")


@app.command()
def predict(
    context: typer.Context, saved: Saved, options: Settings = None, ranks: OptionalRanks = None
) -> None:
    """Print predictions as JSON lines. Each task has its own keys, such as text="..." data=DATASET."""
    from ds_train.checkpoint.saved import SavedModel

    model = SavedModel.find(saved)
    _start_ranks_if_asked(context, ranks)
    with _importing():
        from ds_train.distributed.ranks import Ranks
        from ds_train.inference import predict_saved

    with Ranks.join() as joined:
        for prediction in predict_saved(model, options or [], joined):
            if joined.is_rank_zero:
                print(json.dumps(prediction))


@app.command()
def plan(
    recipe: RecipeName,
    overrides: Settings = None,
    gpus: Annotated[int, typer.Option(min=1, help="In the whole job.")] = 1,
    memory: Annotated[str, typer.Option(help="Of each GPU.")] = "80GB",
    cpu: Annotated[bool, typer.Option("--cpu", help="Plan for CPU ranks, whose kernels keep more.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with sizes in bytes.")] = False,
) -> None:
    """Show the memory, traffic and FLOPs of each ZeRO preset, and recommend one. Needs no GPU."""
    with _importing():
        from ds_train.recipe.loading import load_recipe
        from ds_train.util.units import parse_bytes

        size, loaded = parse_bytes(memory, "--memory"), load_recipe(recipe, overrides or [])

        from ds_train.commands.plan.layouts import Planner
        from ds_train.commands.plan.report import report
        from ds_train.commands.plan.workload import open_workload
        from ds_train.recipe.registry import engine_type

        engine_type(loaded)
    with open_workload(loaded, on_gpu=not cpu) as workload:
        made = Planner(workload, gpus, size).plan()
    print(json.dumps(made, indent=1) if as_json else "\n".join(report(made)))


@app.command()
def doctor(
    context: typer.Context,
    recipe: Annotated[str | None, typer.Argument(help=_RECIPE_HELP)] = None,
    overrides: Settings = None,
    ranks: OptionalRanks = None,
    timeout: Annotated[float, typer.Option(min=1, help="Seconds for the ranks to reach each other.")] = 120,
) -> None:
    """Check this machine, a recipe's data, weights and disk, and under a launcher the whole cluster."""
    from ds_train.recipe.loading import load_recipe

    loaded = load_recipe(recipe, overrides or []) if recipe else None
    _start_ranks_if_asked(context, ranks)
    with _importing():
        from ds_train.commands.doctor.checkup import examine

    sys.exit(0 if examine(loaded, timeout) else signals.FAILED)


@app.command()
def demo(
    task: Annotated[str, typer.Argument(help="One of the built-in tasks.")] = "video-text",
    overrides: Settings = None,
    out: Annotated[Path | None, typer.Option(help="Its folder.", show_default="runs/demo/TASK")] = None,
) -> None:
    """Generate data, train on two ranks, export and evaluate, in a few minutes."""
    import ds_configs
    from ds_train.recipe.loading import load_recipe
    from ds_train.recipe.registry import suggest, task_names

    if "=" in task:
        task, overrides = "video-text", [task, *(overrides or [])]
    if task not in task_names():
        raise UserError(f"no demo of {task!r}; {suggest(task, task_names())}")
    load_recipe(f"{task}/demo", overrides or [])
    folder, ranks = (out or Path("runs/demo", task)).absolute(), min(2, supervisor.count_gpus() or 2)
    # The environment need not be activated.
    path = os.pathsep.join(
        [str(Path(sys.argv[0]).parent), str(Path(sys.executable).parent), *os.get_exec_path()]
    )
    script = Path(ds_configs.__file__).with_name("demos") / "run.sh"
    arguments = ["bash", str(script), task, str(folder), str(ranks), *(overrides or [])]
    os.execvpe("bash", arguments, {**os.environ, "PATH": path})


@app.command()
def recipes(
    name: Annotated[str | None, typer.Argument(help="Print this recipe with every key.")] = None,
    overrides: Settings = None,
) -> None:
    """List the built-in recipes, or print one in full."""
    from ds_train.recipe.loading import built_in_recipes, dump_recipe, load_recipe

    if name:
        print(dump_recipe(load_recipe(name, overrides or [])), end="")
        return
    for built_in, path in built_in_recipes().items():
        print(f"{built_in:30} {path.read_text(encoding='utf-8').splitlines()[0].removeprefix('# ')}")


def _start_ranks(context: typer.Context, ranks: int | None, arguments: Sequence[str] = ()) -> NoReturn:
    sys.exit(supervisor.supervise(supervisor.count_ranks(ranks), arguments or sys.argv[1:], context.obj))


def _start_ranks_if_asked(context: typer.Context, ranks: int | None) -> None:
    """For commands that have nothing to save, and so may die of a signal."""
    if launch.is_rank():
        signals.unblock()
        launch.check_world(ranks)
    elif ranks or context.obj.count > 1:
        _start_ranks(context, ranks)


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
    adopt_slurm_task()
    if not supervisor.has_gpu_driver():
        # Every large tensor on a CPU is new pages, and huge ones are quicker to get. torch reads this once.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    show_messages(logging.INFO if launch.rank() == 0 else logging.ERROR)
    arguments = [one for one in sys.argv[1:] if not one.startswith(("--local_rank=", "--local-rank="))]
    launch.run_reporting_once(lambda: app(arguments, prog_name="ds-train"))
