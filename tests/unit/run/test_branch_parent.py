"""`branch` keeps its parent's checkpoint from being pruned, and writes nothing among them."""

from pathlib import Path

import pytest

from data_tools.errors import UserError
from ds_train.run import branch
from tests.released import task  # noqa: F401 (a saved recipe may name only a task that is imported)
from tests.support.saved_runs import copy_run, save


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(branch, "_open_parents", [])
    return copy_run(tmp_path / "run")


def test_the_parents_recipe_outlasts_its_runs_pruning(run, tmp_path):
    recipe, *_ = branch.training_arguments(run, tmp_path / "new", None, [])
    save(run, 5)
    save(run, 6)
    assert Path(recipe).is_file() and not (run / "checkpoints" / "step-00000005").exists()


def test_a_branch_among_its_parents_checkpoints_is_refused(run):
    with pytest.raises(UserError, match="which the branch starts from"):
        branch.training_arguments(run, run / "checkpoints" / "new", None, [])
