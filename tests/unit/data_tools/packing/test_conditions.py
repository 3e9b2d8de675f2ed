import pytest

from data_tools.errors import BadSample, UserError
from data_tools.packing.conditions import Condition
from tests.support.datasets import pack, shard, write
from tests.support.helpers import picture


@pytest.mark.parametrize(
    ("condition", "value", "holds"),
    [
        ("x > 0.5", "0,9", True),
        ("x > 0.5", "0,125", False),
        ("x > 0,5", 0.9, True),
        ("x < 0", "−1,5E-3", True),
        ("x > 1234", "1.234,5", True),
        ("x > 1234", "1,234.5", True),
        ("x > 1234", "1\u202f234,5", True),
        ("x > 1", "1,234", True),  # Whichever it means.
        ("x = 0.5", "0,50", True),
        ("x != 1", "1.0", False),
        ("x = 7", "007", False),
        ("x = true", "TRUE", True),
        ("x = 1", True, True),
        ("x > 0.5", float("nan"), False),  # A data frame's empty cell.
        ("x ~ é", {"name": "café"}, True),
    ],
)
def test_values_are_compared_as_they_were_meant(condition, value, holds):
    assert Condition.parse(condition).holds({"x": value}) is holds


@pytest.mark.parametrize(
    ("condition", "value"),
    [
        ("x > 2", "1,234"),
        ("x > 0", "n/a"),
        ("x > 0", "50%"),
        ("x > 0", [1, "?"]),
        ("x = cat", 3),
        ("x != 1", {"a": 1}),
    ],
)
def test_a_value_that_cannot_be_compared_is_not_false(condition, value):
    with pytest.raises(BadSample, match=r"its x, .* cannot be compared"):
        Condition.parse(condition).holds({"x": value})


def test_a_subset_names_such_a_row_and_finds_a_class_in_any_case():
    write("a.jpg", picture(0))
    pack("table", write("t.csv", "id;image;score;class\n1;a.jpg;0,2;cat\n2;a.jpg;0,9;dog\n3;a.jpg;-;cat\n"))
    with pytest.raises(UserError, match=r"key \d+: its score, '-', cannot be compared"):
        shard("subset", "out", "good", "--where=score > 0.5")
    assert "samples  1 " in shard("subset", "out", "good", "--where=score > 0.5", "--skip-bad=1")
    assert "samples  3 " in shard("subset", "out", "both", "--where=class in Cat,dog")
