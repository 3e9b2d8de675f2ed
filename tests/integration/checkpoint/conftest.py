import pytest

from tests.support.helpers import at_most
from tests.support.other_writers import CASES, run_cases


@pytest.fixture(scope="session")
def foreign(tmp_path_factory):
    """A folder with a checkpoint of each case, written by another program on two ranks."""
    return run_cases(at_most(2), CASES, tmp_path_factory.mktemp("foreign"))
