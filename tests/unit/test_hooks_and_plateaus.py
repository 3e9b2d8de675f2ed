"""Early stopping's count, the checks on hooks, and the rule that a saved recipe cannot run them."""

import math
import sys
from types import SimpleNamespace

import pytest
import yaml

import ds_train
from data_tools.errors import UserError
from ds_train.config.evaluation import EarlyStopping
from ds_train.recipe.loading import load_recipe
from ds_train.run import branch
from ds_train.run.state import RunState
from ds_train.training import early_stopping
from ds_train.training.hooks import find_hooks
from tests.released import task  # noqa: F401 (a saved recipe may name only a task that is imported)
from tests.support.saved_runs import copy_run


def stops_at(values, **keys):
    """The number of the evaluation that ends the run. The state is saved and read between them."""
    state = RunState()
    for number, value in enumerate(values, 1):
        early_stopping.count_evaluation(EarlyStopping(**keys), state, value, {"data": "same"})
        state = RunState(**state.to_json())
        if state.stopped_early:
            return number
    return None


@pytest.mark.parametrize(
    ("values", "keys", "expected"),
    [
        ([3, 2, 2, 2.5, 1, 1, 1, 1], {"lowest": "loss"}, 8),
        ([3, 2, 2, 2.5, 1], {"highest": "accuracy", "patience": 2}, 3),
        ([3, 2.9, 2.8, 2.7], {"lowest": "loss", "min_delta": 0.5}, 4),
        ([3, 2.8, 2.6, 2.4, 2.2, 2], {"lowest": "loss", "min_delta": 0.5}, None),  # Small gains add up.
        ([math.nan, 1, -math.inf, math.nan], {"lowest": "loss", "patience": 2}, 4),
    ],
)
def test_patience_counts_evaluations_in_a_row_without_an_improvement(values, keys, expected):
    assert stops_at(values, **keys) == expected


def test_more_patience_or_other_data_lets_a_stopped_run_go_on():
    rule, state = EarlyStopping(lowest="loss", patience=1), RunState()
    for value in (1, 2):
        early_stopping.count_evaluation(rule, state, value, {"data": "old"})
    for other in (EarlyStopping(), EarlyStopping(lowest="loss", patience=2), rule):
        early_stopping.decide(other, state)
        assert bool(state.stopped_early) == (other is rule)
    early_stopping.count_evaluation(rule, state, 9, {"data": "new"})
    assert not state.stopped_early


@pytest.mark.parametrize(
    ("modules", "objects", "message"),
    [
        (["no_such_hooks"], [], "cannot import 'no_such_hooks'"),
        (["hooks.py"], [], "not a module's import path"),
        (["json"], [], "the hook json has nothing to call"),
        ([], [SimpleNamespace(after_step=print, after_eval=print)], "has after_eval, which would never"),
        ([], [SimpleNamespace], "is a class"),
    ],
)
def test_a_hook_that_would_not_run_is_refused(modules, objects, message):
    with pytest.raises(UserError, match=message):
        find_hooks(modules, objects)


@pytest.mark.parametrize("is_named_indirectly", [False, True])
def test_a_saved_recipe_cannot_have_its_hooks_imported(tmp_path, monkeypatch, is_named_indirectly):
    monkeypatch.setattr(branch, "_open_parents", [])
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "strangers_hooks.py").write_text("after_step = print")
    run = copy_run(tmp_path / "run")
    recipe = max(run.glob("checkpoints/step-*/recipe.yaml"))
    values = yaml.safe_load(recipe.read_text())
    if is_named_indirectly:
        recipe.with_name("other.yaml").write_text("run: {hooks: strangers_hooks}")
        values["extends"] = "other.yaml"
    else:
        values["run"]["hooks"] = ["strangers_hooks"]
    recipe.write_text(yaml.safe_dump(values))

    assert load_recipe(recipe).run.hooks == ()
    source, *keys = branch.training_arguments(run, tmp_path / "new", None, [])
    with pytest.raises(UserError, match="a saved file may not choose what code runs"):
        ds_train.train(source, *keys)
    assert "strangers_hooks" not in sys.modules
    for value, expected in [("null", ()), ("strangers_hooks", ("strangers_hooks",))]:
        assert load_recipe(source, [f"run.hooks={value}"], to_train=True).run.hooks == expected
