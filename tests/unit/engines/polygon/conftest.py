import pytest

from tests.support.engines import engine_of, export_of
from tests.support.helpers import SMALL_POLYGON


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    return engine_of("polygon/tiny", SMALL_POLYGON, None, tmp_path_factory.mktemp("assets"))


@pytest.fixture(scope="module")
def export(engine, tmp_path_factory):
    return export_of(engine, tmp_path_factory.mktemp("export") / "model")
