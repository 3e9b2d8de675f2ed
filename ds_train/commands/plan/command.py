"""`ds-train plan`: its arguments, and the steps from a recipe to a report."""

import json
from typing import Annotated

import typer

from ds_train.commands.shared import Overrides, RecipeName, fast_imports


def plan(
    recipe: RecipeName,
    overrides: Overrides = None,
    gpus: Annotated[int, typer.Option(min=1, help="How many GPUs the whole job has.")] = 1,
    memory: Annotated[str, typer.Option(help="The memory of each GPU.")] = "80GB",
    cpu: Annotated[
        bool, typer.Option("--cpu", help="Plan for CPU ranks, which keep more activations.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with sizes in bytes.")] = False,
) -> None:
    """Show the memory, traffic and FLOPs of each ZeRO preset, and recommend one. Needs no GPU."""
    with fast_imports():
        from ds_train.recipe.loading import load_recipe
        from ds_train.util.units import parse_bytes

        gpu_bytes = parse_bytes(memory, "--memory")
        loaded = load_recipe(recipe, overrides or [])

        from ds_train.commands.plan.layouts import Planner
        from ds_train.commands.plan.report import report
        from ds_train.commands.plan.workload import open_workload
        from ds_train.recipe.registry import engine_type

        engine_type(loaded)  # Imports the task.
    with open_workload(loaded, on_gpu=not cpu) as workload:
        result = Planner(workload, gpus, gpu_bytes).plan()
    print(json.dumps(result, indent=1) if as_json else "\n".join(report(result)))
