import json
import logging

import numpy as np

from ds_train.recipe.loading import load_recipe
from ds_train.run import bad_samples
from ds_train.run.state import RunState
from ds_train.training.failure_limits import FailureLimits


def reopened(state):
    return RunState(**json.loads(json.dumps(state.to_json())))


def faults_of(state, record):
    return FailureLimits(load_recipe("polygon/tiny", ["data.max_bad_samples=1000000"]), state, record)


def samples(rows):
    return [{"dataset": "d", "of": 10**7, "row": row, "shard": "s", "key": "k", "error": "e"} for row in rows]


def test_many_bad_samples_take_little_room_and_count_once(caplog):
    rows = np.random.default_rng(0).choice(10**7, 100_000, replace=False).tolist()
    state, recorded = RunState(), []
    with caplog.at_level(logging.WARNING):
        faults_of(state, recorded.append).note_bad_samples(samples(rows))
    assert len(json.dumps(state.to_json())) < 3 * len(rows)
    assert len(recorded) == 10_000 and len(caplog.records) < 120
    state = reopened(state)
    faults_of(state, recorded.append).note_bad_samples(samples([*rows, 10**7]))
    assert len(state.bad_samples) == len(rows) + 1


def test_the_first_releases_list_is_read():
    known = reopened(RunState(bad_samples=["d:7", "e:0", "d:2"])).bad_samples
    assert len(known) == 3 and known.has("d", 7) and known.has("e", 0) and not known.has("e", 7)


def test_only_so_many_are_remembered(monkeypatch):
    monkeypatch.setattr(bad_samples, "MAX_REMEMBERED", 3)
    known = reopened(RunState(bad_samples=[f"d:{row}" for row in range(5)])).bad_samples
    assert len(known) == 5 and [known.has("d", row) for row in range(5)] == [True] * 3 + [False] * 2
