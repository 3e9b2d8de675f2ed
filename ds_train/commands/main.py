"""The `ds-train` command line. Each command is in a file of its own, beside this one.

Commands import torch and the trainer only when they run, so that --help and mistakes get a quick answer.
"""

import logging
import os
import sys
from typing import Annotated

import typer

from data_tools.util.commands import Commands
from ds_train.commands import branch, cache, demo, evaluate, plot, predict, recipes, show, status, train
from ds_train.commands.doctor.command import doctor
from ds_train.commands.plan.command import plan
from ds_train.commands.replay.command import replay
from ds_train.distributed import launch, supervisor
from ds_train.distributed.nodes import Nodes, adopt_slurm_task
from ds_train.util.messages import show_messages

app = typer.Typer(
    cls=Commands,
    help="Train vision and multimodal models with DeepSpeed: the same run on any hardware.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

app.command("train")(train.train)
app.command("branch")(branch.branch)
app.command("status")(status.status)
app.command("plot")(plot.plot)
app.command("replay")(replay)
app.command("cache")(cache.cache)
app.command("eval")(evaluate.evaluate)
app.command("predict")(predict.predict)
app.command("show")(show.show)
app.command("plan")(plan)
app.command("doctor")(doctor)
app.command("demo")(demo.demo)
app.command("recipes")(recipes.recipes)


@app.callback()
def find_nodes(
    context: typer.Context,
    nodes: Annotated[int | None, typer.Option(min=1, help="How many machines each run this command.")] = None,
    node_rank: Annotated[int | None, typer.Option(min=0, help="This machine's number, from 0.")] = None,
    master: Annotated[str | None, typer.Option(metavar="HOST[:PORT]", help="The address of node 0.")] = None,
) -> None:
    """Learn which machines take part in the job, from the options before the command or from Slurm."""
    is_given = (nodes, node_rank, master) != (None, None, None)
    context.obj = Nodes.from_options(nodes, node_rank, master) if is_given else Nodes.from_slurm()


def main() -> None:
    """Run `ds-train` with this process's arguments."""
    adopt_slurm_task()
    if not supervisor.has_gpu_driver():
        # Every large tensor on a CPU is new pages, and huge ones are quicker to get. torch reads this once.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    show_messages(logging.INFO if launch.rank() == 0 else logging.ERROR)
    # Launchers add this option, whose value is in the environment too.
    arguments = [word for word in sys.argv[1:] if not word.startswith(("--local_rank=", "--local-rank="))]
    launch.run_reporting_once(lambda: app(arguments, prog_name="ds-train"))
