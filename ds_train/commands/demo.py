"""`ds-train demo`: run a task from generated data to an evaluated export."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from data_tools.errors import UserError
from ds_train.commands.shared import Overrides
from ds_train.distributed import supervisor


def demo(
    task: Annotated[str, typer.Argument(help="One of the built-in tasks.")] = "video-text",
    overrides: Overrides = None,
    out: Annotated[
        Path | None, typer.Option(help="The folder to work in.", show_default="runs/demo/TASK")
    ] = None,
) -> None:
    """Generate data, train on two ranks, export and evaluate, in a few minutes."""
    import ds_configs
    from ds_train.recipe.loading import load_recipe
    from ds_train.recipe.registry import suggest, task_names

    if "=" in task:
        # No task was named, and this is the first override.
        overrides = [task, *(overrides or [])]
        task = "video-text"
    if task not in task_names():
        raise UserError(f"no demo of {task!r}; {suggest(task, task_names())}")
    load_recipe(f"{task}/demo", overrides or [])
    folder = (out or Path("runs/demo", task)).absolute()
    ranks = min(2, supervisor.count_gpus() or 2)
    # The script must find our commands even if their environment is not activated.
    path = os.pathsep.join(
        [str(Path(sys.argv[0]).parent), str(Path(sys.executable).parent), *os.get_exec_path()]
    )
    script = Path(ds_configs.__file__).with_name("demos") / "run.sh"
    arguments = ["bash", str(script), task, str(folder), str(ranks), *(overrides or [])]
    os.execvpe("bash", arguments, {**os.environ, "PATH": path})
