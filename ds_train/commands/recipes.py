"""`ds-train recipes`: list or print recipes."""

from typing import Annotated

import typer

from ds_train.commands.shared import Overrides


def recipes(
    name: Annotated[str | None, typer.Argument(help="Print this recipe with every key.")] = None,
    overrides: Overrides = None,
) -> None:
    """List the built-in recipes, or print one in full."""
    from ds_train.recipe.loading import built_in_recipes, dump_recipe, load_recipe

    if name:
        print(dump_recipe(load_recipe(name, overrides or [])), end="")
        return
    for built_in, path in built_in_recipes().items():
        print(f"{built_in:30} {path.read_text(encoding='utf-8').splitlines()[0].removeprefix('# ')}")
