import tempfile
from pathlib import Path

import pytest

from data_tools.reader import Dataset
from ds_train.assets import write_assets
from ds_train.recipe import load_recipe
from ds_train.registry import engine_type
from tests.engines.masked_image.helpers import export_of
from tests.support import SMALL_IMAGES


@pytest.fixture
def make_engine(shapes, tmp_path):
    def make(*overrides, recipe="tiny", data=shapes / "train"):
        loaded = load_recipe(f"masked-image/{recipe}", [*SMALL_IMAGES, *overrides])
        kind, assets = engine_type(loaded), Path(tempfile.mkdtemp(dir=tmp_path))
        write_assets(kind, loaded, [Dataset(data)], assets)
        engine = kind(loaded, assets)
        engine.folder = assets
        return engine

    return make


@pytest.fixture
def phase_one(make_engine, tmp_path):
    """An export with lively random weights."""
    return export_of(make_engine(), tmp_path / "phase-one")


@pytest.fixture
def make_masked(make_engine, phase_one):
    return lambda *overrides: make_engine(f"init.weights={phase_one}", *overrides, recipe="tiny-masked")
