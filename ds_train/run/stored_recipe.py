"""Resume a run from its folder alone, with the recipe that is stored there."""

from collections.abc import Sequence
from pathlib import Path

from data_tools.errors import UserError
from ds_train.checkpoint.header import HEADER, RECIPE, RUN_HEADER
from ds_train.checkpoint.saved import CHECKPOINTS, checkpoint_name, saved_checkpoints
from ds_train.recipe.loading import load_recipe, split_overrides


def stored_recipe(source: str, overrides: Sequence[str], *, fresh: bool = False) -> list[str]:
    """Turn the arguments of `ds-train train` into a recipe's file or name, followed by its overrides.

    They stay as they are unless `source` is a run folder.

    Args:
        fresh: Whether the run will start from the beginning.
    """
    folder = Path(source)
    if "://" in source:
        raise UserError(f"{source}: is a URL. To resume from it, train its recipe with checkpoint.upload=URL")
    if (folder / HEADER).is_file():
        raise UserError(
            f"{source}: is a checkpoint or export. To resume, name its run's folder. To go on from this "
            "one, use `ds-train branch`, or train a recipe with init.weights"
        )
    if not (folder / RUN_HEADER).is_file():
        return [source, *overrides]
    if not (folder / RECIPE).is_file():
        raise UserError(f"{folder / RECIPE}: missing; name the recipe, with run.dir={source}")

    file = str(folder / RECIPE)
    keys = [f"run.dir={folder}", *overrides]  # The folder may have been moved or copied.
    stop_after = load_recipe(file, keys).run.stop_after
    saved = saved_checkpoints(folder / CHECKPOINTS)
    has_stopped_there = stop_after and saved and saved[-1].name >= checkpoint_name(stop_after)
    if has_stopped_there and not fresh and "run.stop_after" not in split_overrides(overrides):
        keys.append("run.stop_after=null")  # It was for the job that has reached it.
    return [file, *keys]
