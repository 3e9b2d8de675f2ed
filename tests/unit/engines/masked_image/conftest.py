import pytest

from tests.support.engines import engine_of, export_of
from tests.support.helpers import SMALL_IMAGES


@pytest.fixture
def make_engine(shapes, tmp_path):
    def make(*overrides, recipe="tiny", data=shapes / "train"):
        return engine_of(f"masked-image/{recipe}", [*SMALL_IMAGES, *overrides], data, tmp_path)

    return make


@pytest.fixture
def phase_one(make_engine, tmp_path):
    """An export with lively random weights."""
    return export_of(make_engine(), tmp_path / "phase-one")


@pytest.fixture
def make_masked(make_engine, phase_one):
    return lambda *overrides: make_engine(f"init.weights={phase_one}", *overrides, recipe="tiny-masked")
