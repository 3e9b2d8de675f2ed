"""Datasets that spell a class in different letter case."""

import pytest

from data_tools.errors import UserError
from data_tools.shards.record import Record
from ds_train.data import classes
from tests.support.helpers import dataset_of


@pytest.fixture
def with_classes(tmp_path):
    def make(*names):
        records = [Record({"id": name, "class": name, "label": at}, []) for at, name in enumerate(names)]
        return dataset_of(tmp_path / "-".join(names), records, {"classes": list(names)})

    return make


def labels(dataset):
    return {sample.fields["id"]: (sample.fields["label"], sample.fields["class"]) for sample in dataset}


def test_they_share_one_label_and_one_name(with_classes):
    first, second = with_classes("cat", "dog"), with_classes("Ant", "Dog")
    table = classes.new_table([first, second], None)
    assert table == ["cat", "dog", "Ant"]
    assert labels(classes.renumbered(second, table)) == {"Ant": (2, "Ant"), "Dog": (1, "dog")}


def test_a_run_that_has_both_spellings_keeps_them(with_classes):
    both = with_classes("Cat", "cat")
    assert classes.new_table([both], None) == ["Cat", "cat"]
    assert labels(classes.renumbered(with_classes("cat"), ["Cat", "cat"])) == {"cat": (1, "cat")}
    assert labels(classes.renumbered(both, ["cat"])) == {"Cat": (1, "Cat"), "cat": (0, "cat")}
    with pytest.raises(UserError, match=r"'CAT' could be any of \['Cat', 'cat'\]"):
        classes.renumbered(with_classes("CAT"), ["Cat", "cat"])
