"""`ds-train show`: print samples as the model sees them."""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

from data_tools.errors import BadSample, UserError
from ds_train.commands.shared import Overrides, RecipeName


def show(
    recipe: RecipeName,
    overrides: Overrides = None,
    row: Annotated[int, typer.Option(min=0, help="Which sample of each dataset to print.")] = 0,
) -> None:
    """Print a sample of each dataset in data.train as the model sees it, with its targets marked."""
    from ds_train.modeling.assets import write_assets
    from ds_train.recipe.loading import load_recipe
    from ds_train.recipe.registry import engine_type
    from ds_train.run.folder import open_datasets

    loaded = load_recipe(recipe, overrides or [])
    datasets = open_datasets(loaded.data.train, loaded)
    if not datasets:
        raise UserError("no data to show: pass data.train=DATASET")
    with tempfile.TemporaryDirectory() as assets:
        write_assets(engine_type(loaded), loaded, datasets.values(), Path(assets), shapes_only=True)
        engine = engine_type(loaded)(loaded, Path(assets))
        for dataset in datasets.values():
            if row >= len(dataset):
                raise UserError(f"{dataset.path}: has no row {row}, only {len(dataset):,} rows")
            engine.check_dataset(dataset)
            try:
                text = engine.describe(dataset[row])
            except BadSample as error:
                text = f"It is left out: {error}"
            # A sample's control characters could drive the terminal.
            printable = "".join(
                char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in text
            )
            print(f"{dataset.path}, row {row}:\n{printable}")
