"""Turn a published checkpoint into an export, for `ds-ckpt import`. This needs torch, to build the model."""

from collections.abc import Sequence
from pathlib import Path

from data_tools.errors import UserError
from ds_train.checkpoint import header
from ds_train.checkpoint.export import ExportOptions, prepare, write_weights
from ds_train.checkpoint.outputs import check_place, new_export
from ds_train.checkpoint.saved import SavedModel
from ds_train.checkpoint.verify import require_sound
from ds_train.modeling.assets import write_assets
from ds_train.modeling.building import model_shapes
from ds_train.modeling.weight_sources import starting_weights
from ds_train.recipe.loading import dump_recipe, load_recipe
from ds_train.recipe.registry import engine_type
from ds_train.run.folder import open_datasets
from ds_train.tensors.stored import check_fit

_REMEDY = "Name the recipe and keys that describe the published model."


def import_published(
    source: str, file: Path, out: Path, overrides: Sequence[str], options: ExportOptions
) -> None:
    """Convert a published checkpoint's tensors to a task's names, and write them as an export.

    Args:
        source: A recipe for the model that `file` holds.
        file: The published checkpoint.
        out: The export to create.
        overrides: KEY=VALUE changes to the recipe.
        options: Gives the dtype, and whether to overwrite.
    """
    if not file.is_file():
        raise UserError(f"{file}: no such file")
    check_place(out, file)
    require_sound(SavedModel.find(file))  # It may be an export's.
    recipe = load_recipe(source, overrides)
    if not recipe.published_key:
        raise UserError(f"the {recipe.task} task has no published checkpoints")
    # All of the file's tensors are wanted, even in a recipe that would fine-tune with a new head.
    own = [f"{recipe.published_key}={file.absolute()}", "init.weights=null", "init.replace=[]"]
    if recipe.active_lora:
        own.append("lora.rank=0")
    recipe = load_recipe(source, [*overrides, *own])
    with new_export(out, options.overwrite) as scratch:
        assets = scratch / header.ASSETS
        write_assets(engine_type(recipe), recipe, open_datasets(recipe.data.train, recipe).values(), assets)
        engine = engine_type(recipe)(recipe, assets)
        tensors = starting_weights(engine, _REMEDY, adapt=False)
        check_fit(file, tensors, model_shapes(engine))
        (scratch / header.RECIPE).write_text(dump_recipe(recipe), encoding="utf-8")
        write_weights(scratch, prepare(tensors, options), options, imported_from=file.name)
