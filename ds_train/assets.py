"""Have an engine write what a new model needs besides its weights."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from data_tools.reader import Dataset
from ds_train.checkpoint.saved import SavedModel
from ds_train.checkpoint.verify import require_sound
from ds_train.config import Recipe
from ds_train.task import Engine, Origins
from ds_train.tensors import StoredTensor


def write_assets(
    kind: type[Engine[Any]],
    recipe: Recipe,
    datasets: Iterable[Dataset],
    folder: Path,
    shapes_only: bool = False,
) -> None:
    folder.mkdir(exist_ok=True)
    inherited = _assets_of(SavedModel.find(recipe.init.weights)) if recipe.init.weights else None
    kind.write_assets(recipe, Origins(list(datasets), inherited, _open_model, shapes_only), folder)


def _open_model(path: Path) -> tuple[dict[str, StoredTensor], Path | None]:
    saved = SavedModel.find(path)
    require_sound(saved)
    return saved.weights(), _assets_of(saved)


def _assets_of(saved: SavedModel) -> Path | None:
    return saved.assets if saved.has_recipe else None
