import pytest

from tests.support.engines import engine_of, export_of
from tests.support.helpers import SMALL_SEG


@pytest.fixture(scope="module")
def engine(referred, tmp_path_factory):
    return engine_of("video-seg/tiny", SMALL_SEG, referred / "train", tmp_path_factory.mktemp("assets"))


@pytest.fixture(scope="module")
def export(engine, tmp_path_factory):
    return export_of(engine, tmp_path_factory.mktemp("export") / "model")
