"""Pruning deletes only what was saved, never what is being read, and only after a readable save."""

import errno
import fcntl
import json
import os
import pickle
import socket
import threading

import pytest

import ds_train
from data_tools.errors import UserError
from ds_train.checkpoint import header, saved
from ds_train.checkpoint.saved import SavedModel, saved_checkpoints
from tests.released import task  # noqa: F401 (a saved recipe may name only a task that is imported)
from tests.support.other_writers import ds_ckpt
from tests.support.saved_runs import add_files, checkpoint_of, contents, copy_run, save


@pytest.fixture
def run(tmp_path):
    return copy_run(tmp_path / "run")


def steps_in(run):
    return [SavedModel.open(path).header["step"] for path in saved_checkpoints(run / "checkpoints")]


def test_a_users_files_stay_where_they_are(run):
    inside = add_files(checkpoint_of(run, 4), "results.json", "assets/NOTES.txt", "export/model.pt")
    beside = add_files(run / "checkpoints", "best-model.pt", "step-1/notes.txt")
    save(run, 5)
    save(run, 6)
    assert steps_in(run) == [6]
    assert contents(checkpoint_of(run, 4)) == inside
    assert beside.items() <= contents(run / "checkpoints").items()
    assert not (run / "checkpoints" / "best-val-loss").exists() and not checkpoint_of(run, 5).exists()


def test_a_step_is_saved_again_over_what_a_user_kept_of_it(run):
    mine = add_files(checkpoint_of(run, 5), "results.json")
    save(run, 5)
    assert steps_in(run) == [5]
    assert contents(run / "checkpoints" / "step-00000005.files") == mine


def test_a_checkpoint_is_kept_until_its_last_reader_has_gone(run):
    before = contents(run)
    reader = SavedModel.find(run)
    assert contents(run) == before  # So it needs no write access.
    other_rank = pickle.loads(pickle.dumps(reader))
    save(run, 5)
    del reader
    save(run, 6)
    assert steps_in(run) == [4, 6]
    del other_rank
    save(run, 7)
    assert steps_in(run) == [7]


def test_a_loaded_model_keeps_its_assets(run):
    loaded = ds_train.load(run)
    save(run, 5)
    assert (loaded.assets / "width.txt").read_text() == "7\n"


def refuse_flock(*_):
    raise OSError(errno.ENOSYS, "this file system has no flock")


@pytest.mark.parametrize("flock", [refuse_flock, lambda *_: None], ids=["missing", "local-to-a-machine"])
def test_without_flock_a_lease_keeps_it_until_the_reader_falls_silent(run, monkeypatch, flock):
    monkeypatch.setattr(fcntl, "flock", flock)
    job = {"host": "other", "machine": f"not {socket.gethostname()}", "pid": 1, "started": 0}
    (run / ".lock").mkdir()
    (run / ".lock" / "1").write_text(json.dumps({"state": "running", "process": job}))
    reader = SavedModel.find(run)
    save(run, 5)
    assert steps_in(run) == [4, 5]
    (lease,) = (run / "checkpoints" / ".readers").iterdir()
    os.utime(lease, (0, 0))
    save(run, 6)
    assert steps_in(run) == [6] and not lease.exists() and not reader.path.exists()


def test_a_checkpoint_pruned_while_it_is_found_gives_way_to_the_next(run, monkeypatch):
    hold = saved.Hold

    def prune_first(path):
        if path == checkpoint_of(run, 4):
            save(run, 5)
        return hold(path)

    monkeypatch.setattr(saved, "Hold", prune_first)
    assert SavedModel.find(run).header["step"] == 5


def test_every_command_survives_a_run_that_saves_without_pause(run, tmp_path):
    finished = threading.Event()

    def keep_saving():
        step = 4
        while not finished.is_set():
            step += 1
            save(run, step)

    saver = threading.Thread(target=keep_saving)
    saver.start()
    try:
        for at in range(4):
            assert ds_ckpt("export", run, tmp_path / f"export-{at}") == 0
            assert ds_ckpt("reshard", run, tmp_path / f"resharded-{at}", "--ranks", 3) == 0
            assert ds_ckpt("verify", run) == ds_ckpt("info", run) == ds_ckpt("diff", run, run) == 0
        assert saver.is_alive()
    finally:
        finished.set()
        saver.join()
    assert steps_in(run)[-1] > 5


def test_a_header_that_could_not_be_read_is_not_published_and_nothing_is_pruned(run, monkeypatch):
    monkeypatch.setattr(header, "MAX_HEADER_BYTES", 1 << 20)
    with pytest.raises(UserError, match="would exceed the 1 MiB limit"):
        save(run, 5, bad_samples=["0123456789abcdef:0"] * 100_000)
    assert steps_in(run) == [4]


def test_a_header_with_numbers_as_keys_is_read_back(run):
    save(run, 5, epoch_weights={2: 1.0, 10: 1.0})
    assert SavedModel.find(run).header["state"]["epoch_weights"] == {"2": 1.0, "10": 1.0}


def test_a_released_header_with_a_million_bad_samples_opens(run):
    path = checkpoint_of(run, 4) / header.HEADER
    facts = header.read_header(path.parent)
    facts["state"]["bad_samples"] = [f"0123456789abcdef:{row}" for row in range(1_000_001)]
    path.write_text(json.dumps(facts | {"crc32": header._crc(facts)}))
    assert len(SavedModel.find(run).header["state"]["bad_samples"]) == 1_000_001
