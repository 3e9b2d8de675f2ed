"""That the shorter benchmarks run to their tables. Their figures are not judged here."""

import pytest

from tests.support.helpers import ROOT, command, need_ranks


@pytest.mark.full
@pytest.mark.parametrize(
    ("part", "row"),
    [("reading", "| Reading"), ("trainer", "| Trainer step time"), ("agreement", "| fp32: two seeds")],
)
def test_a_part_runs_alone(part, row):
    need_ranks(2)
    assert row in command("python", "-m", "benchmarks", "--only", part, cwd=ROOT).stdout
