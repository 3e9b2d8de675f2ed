"""The polygon task on roads, on real ranks. Its step is that of buildings, which the default tests cover."""

import pytest

from data_tools.generators import roads
from tests.conftest import generated
from tests.support.helpers import SMALL_POLYGON, curve
from tests.support.many_runs import LAYOUTS, TWENTY_STEPS, Resuming, TaskRuns, train_layouts

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    streets = generated(roads, tmp_path_factory.mktemp("streets"), (60, 10))
    data = [f"data.{name}={streets / name}" for name in ("train", "val")]
    settings = [*SMALL_POLYGON, *TWENTY_STEPS, "inputs.shapes=lines", "optim.lr=2e-4", *data]
    return TaskRuns("polygon/tiny-roads", settings, tmp_path_factory.mktemp("road-runs")).with_reference()


@pytest.mark.parametrize(("ranks", "layouts"), LAYOUTS)
def test_every_layout_gives_the_same_curve_and_score(runs, tmp_path, ranks, layouts):
    for run in train_layouts(runs.recipe, tmp_path, ranks, layouts):
        runs.check(run)
        scores = [curve(one, "eval/val/topology/iou") for one in (run, runs.reference)]
        assert scores[0] and scores[0] == pytest.approx(scores[1], abs=0.01)


class TestResuming(Resuming):
    pass
