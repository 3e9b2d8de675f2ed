import pytest

from tests.support.many_runs import train
from tests.support.toy_config import toy_recipe


@pytest.fixture(scope="package")
def reference(clips, tmp_path_factory):
    """The toy task on one rank, never interrupted."""
    run = tmp_path_factory.mktemp("launch") / "reference"
    train(1, [toy_recipe(clips, run)])
    return run
