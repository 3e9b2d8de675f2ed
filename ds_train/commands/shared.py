"""What the commands of ds-train share: their common arguments, and the start of their ranks."""

import gc
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from ds_train.distributed import launch, signals, supervisor

if TYPE_CHECKING:
    from ds_train.config.run import Run

RECIPE_HELP = "A YAML file, or a name from `ds-train recipes`."
RecipeName = Annotated[str, typer.Argument(help=RECIPE_HELP)]
SavedPath = Annotated[Path, typer.Argument(metavar="RUN_OR_EXPORT", help="A run, a checkpoint or an export.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", show_default=False)]
RankCount = Annotated[
    int | None,
    typer.Option(min=1, help="How many ranks to start on this machine.", show_default="one per GPU, or 1"),
]
OptionalRanks = Annotated[
    int | None,
    typer.Option(min=1, help="How many ranks to start on this machine.", show_default="one process"),
]


def run_on_ranks(
    context: typer.Context, ranks: int | None, arguments: Sequence[str] = (), run: "Run | None" = None
) -> NoReturn:
    """Run the command again on each rank, wait for them all, and exit with their status.

    Args:
        context: Its `obj` has the job's machines.
        ranks: How many ranks to start on this machine. By default there is one for each GPU.
        arguments: The ranks' command line. By default it is this process's.
        run: The `run` keys of a training job, which is started again if a rank is lost.
    """
    sys.exit(supervisor.supervise(supervisor.count_ranks(ranks), arguments or sys.argv[1:], context.obj, run))


def run_on_ranks_if_asked(
    context: typer.Context, ranks: int | None, meeting_seconds: float = launch.MEETING_SECONDS
) -> None:
    """Hand the command over to ranks if --ranks or --nodes asks for them, and otherwise return.

    This is for commands that have nothing to save, so a signal may simply end their ranks.
    """
    if launch.is_rank():
        signals.unblock()
        launch.check_world(ranks)
    elif ranks or context.obj.count > 1:
        count = supervisor.count_ranks(ranks)
        sys.exit(supervisor.supervise(count, sys.argv[1:], context.obj, meeting_seconds=meeting_seconds))


@contextmanager
def fast_imports() -> Iterator[None]:
    """Pause garbage collection during large imports, and exempt what they create from later ones.

    Modules never become garbage, and searching them again and again adds seconds to a start.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
