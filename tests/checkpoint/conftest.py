import pytest

from tests.checkpoint.foreign import CASES, run_cases
from tests.support import at_most


@pytest.fixture(scope="session")
def foreign(tmp_path_factory):
    """A folder with a checkpoint of each case, written by another program on two ranks."""
    return run_cases(at_most(2), CASES, tmp_path_factory.mktemp("foreign"))
