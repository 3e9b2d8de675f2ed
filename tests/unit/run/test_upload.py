"""A run's copy in a store: uploading, pruning, restoring and reading, on real S3 and FTP servers."""

import itertools
import json
import re
import shutil
import sys
import uuid
from contextlib import ExitStack

import numpy as np
import pytest

from data_tools.errors import UserError
from data_tools.secrets import hide
from data_tools.storage.location import locate
from data_tools.storage.remote import Outage, Url
from ds_train.checkpoint import header
from ds_train.checkpoint.remote import downloads
from ds_train.checkpoint.remote.checkpoint import RemoteCheckpoint
from ds_train.checkpoint.remote.files import RemotePath
from ds_train.checkpoint.remote.run_copy import step_folders, whole_checkpoints
from ds_train.checkpoint.saved import SavedModel, saved_checkpoints
from ds_train.distributed.ranks import Ranks
from ds_train.recipe.loading import dump_recipe, load_recipe
from ds_train.run.folder import Run
from ds_train.run.fresh import set_aside
from ds_train.run.restore import download_start, restore
from ds_train.run.uploader import Uploader
from ds_train.util.messages import show_messages
from tests.released import task  # noqa: F401 (a saved recipe may name only a task that is imported)
from tests.support import kills
from tests.support.helpers import flip_byte, wait_until
from tests.support.other_writers import ds_ckpt
from tests.support.saved_runs import RELEASED, add_files, checkpoint_of, contents, copy_run, save
from tests.support.servers import web_server
from tests.support.stores import PASSWORD, ftp_server, line_to_s3

FULL = pytest.mark.full
_timeouts = itertools.count(31)


@pytest.fixture
def folder(tmp_path):
    return copy_run(tmp_path / "run")


@pytest.fixture
def url(request, tmp_path):
    """A new place in a store of the kind that the test asks for: by default, another folder."""
    kind = getattr(request, "param", "disk")
    with ExitStack() as stack:
        if kind == "s3":
            yield f"{request.getfixturevalue('s3')}/{uuid.uuid4().hex}"
        elif kind == "ftp":
            (tmp_path / "ftp").mkdir()
            yield f"{stack.enter_context(ftp_server(tmp_path / 'ftp'))}/store"
        else:
            yield str(tmp_path / "store")


@pytest.fixture
def line(s3, monkeypatch):
    with line_to_s3() as opened:
        monkeypatch.setenv("AWS_ENDPOINT_URL", opened.url)
        # A process keeps one client for each timeout, and a client keeps its first address.
        opened.key = f"data.remote.timeout_seconds={next(_timeouts)}"
        yield opened


def stores(*kinds):
    return pytest.mark.parametrize("url", kinds, indirect=True)


def open_run(folder, url, *changes):
    keys = [f"data.{split}={RELEASED / 'packed' / split}" for split in ("train", "val")]
    keys += [f"run.dir={folder}", f"checkpoint.upload={url}", "run.stop_after=null"]
    return Run(load_recipe(RELEASED / "stage3" / "recipe.yaml", [*keys, *changes]))


def upload(run, keep=2):
    return run.copy.update(run.folder, keep)


def restored(folder, url, *changes):
    run = open_run(folder, url, *changes)
    restore(run, run.copy)
    return run


def stored_steps(run):
    return [checkpoint.header["step"] for checkpoint in whole_checkpoints(run.copy.checkpoints)]


@stores("disk", pytest.param("s3", marks=FULL), pytest.param("ftp", marks=FULL))
def test_a_fresh_disk_gets_the_run_back(folder, url, tmp_path, capsys):
    show_messages()
    add_files(folder / "assets", "deep/er/table.txt")
    (folder / "assets" / "empty").touch()
    run = restored(folder, url)
    upload(run)
    save(folder, 5)
    assert upload(run, keep=1) == 5
    assert [path.name for path in step_folders(run.copy.checkpoints)] == ["step-00000005"]

    new = restored(tmp_path / "new", url).folder
    shutil.rmtree(folder / "assets")  # A job takes them from its checkpoint.
    assert contents(new) == contents(folder)
    assert PASSWORD not in capsys.readouterr().err


def test_the_store_keeps_the_latest_the_best_the_multiples_and_a_users_files(folder, url, tmp_path):
    run = open_run(folder, url)
    upload(run)
    mine = add_files(checkpoint_of(tmp_path / "store", 4), "results.json", "assets/NOTES.txt")
    state = {"best": {"val/loss": {"step": 6, "value": 1}}, "kept_steps": [5]}
    for step in (5, 6, 7):  # The store is too slow for these, and later gets those that the run has kept.
        save(folder, step, **state)
    for step in (8, 9, 10):
        save(folder, step, **state)
        upload(run)
    assert stored_steps(run) == [10, 9, 6, 5]
    assert contents(checkpoint_of(tmp_path / "store", 4)) == mine
    assert SavedModel.find(tmp_path / "store" / "checkpoints" / "best-val-loss").header["step"] == 6


def test_a_lost_file_and_a_state_that_an_evaluation_has_changed_are_uploaded(folder, url, tmp_path):
    run = open_run(folder, url)
    upload(run)
    (checkpoint_of(tmp_path / "store", 4) / "recipe.yaml").unlink()
    upload(run)
    assert contents(checkpoint_of(tmp_path / "store", 4)) == contents(checkpoint_of(folder, 4))
    changed = header.read_header(checkpoint_of(folder, 4))
    changed["state"]["kept_steps"] = [4]
    header.write_header(checkpoint_of(folder, 4), header.CHECKPOINT_FORMAT, changed)
    upload(run)
    assert run.copy.latest().header["state"]["kept_steps"] == [4]


@stores("disk", pytest.param("s3", marks=FULL))
def test_a_kill_at_any_moment_leaves_whole_checkpoints_and_the_next_upload_cleans_up(
    folder, url, tmp_path, monkeypatch
):
    call = Url._call
    monkeypatch.setattr(Url, "_call", lambda *arguments: sys.audit(kills.EVENT) or call(*arguments))
    places = (f"{url}/{number}" for number in itertools.count())
    later = copy_run(tmp_path / "later")
    save(later, 5)
    latest = copy_run(tmp_path / "latest")
    save(latest, 6)
    runs = []

    def reset():
        runs.append(open_run(later, next(places)))
        runs[-1].copy.update(folder, 1)

    seen = set()
    count = 24 if url.startswith("s3") else 8
    for kill in kills.plan_kills(lambda: upload(runs[-1], keep=1), reset, count=count, seed=0):
        reset()
        run = runs[-1]
        kills.run_killed(lambda: upload(runs[-1], keep=1), kill)
        steps = stored_steps(run)
        seen.add(tuple(steps))
        assert steps in ([4], [5, 4], [5]), kill
        for checkpoint in whole_checkpoints(run.copy.checkpoints):
            checkpoint.download(tmp_path / uuid.uuid4().hex)  # This checks every byte.
        run.copy.update(latest, 1)
        assert [path.name for path in step_folders(run.copy.checkpoints)] == ["step-00000006"], kill
    assert {(4,), (5,)} <= seen


@FULL
def test_frozen_weights_and_assets_cross_the_network_once(folder, s3, line, tmp_path):
    size = 1 << 20
    (folder / "assets" / "network.bin").write_bytes(np.random.default_rng(0).bytes(size))
    url = f"{s3}/{uuid.uuid4().hex}"
    run = open_run(folder, url, line.key)
    for step in (5, 6, 7):
        save(folder, step)
        upload(run, keep=1)
    assert size < line.sent < 2 * size
    new = restored(tmp_path / "new", url, line.key).folder
    assert contents(checkpoint_of(new, 7)) == contents(checkpoint_of(folder, 7))


def test_an_outage_in_an_upload_costs_nothing_and_a_fresh_disk_does_not_start_over(
    folder, s3, line, tmp_path
):
    url = f"{s3}/{uuid.uuid4().hex}"
    keys = (line.key, "data.remote.patience_seconds=0.2")
    run = open_run(folder, url, *keys)
    upload(run)
    save(folder, 5)
    line.on_sent = lambda data: setattr(line, "is_down", line.is_down or b"optim_states.pt HTTP" in data)
    with pytest.raises(Outage):
        upload(run, keep=1)
    with pytest.raises(Outage, match="still fails"):
        restored(tmp_path / "new", url, *keys)
    restored(folder, url, *keys)  # A job that has a checkpoint goes on.

    line.on_sent = lambda data: None
    line.is_down = False
    run = open_run(folder, url, line.key)
    assert stored_steps(run) == [4]
    with pytest.raises(UserError, match="step-00000005: no checkpoint or export is there"):
        SavedModel.find(run.copy.checkpoints / "step-00000005")
    upload(run, keep=1)
    assert stored_steps(run) == [5]


def test_damage_neither_reaches_the_store_nor_comes_back_from_it(folder, url, tmp_path):
    run = open_run(folder, url)
    upload(run)
    save(folder, 5)
    file = "zero_pp_rank_1_mp_rank_00_optim_states.pt"
    flip_byte(checkpoint_of(folder, 5) / file, 0.5)
    with pytest.raises(UserError, match=f"{file}: damaged"):
        upload(run, keep=1)
    assert stored_steps(run) == [4]

    reader = SavedModel.find(folder)
    save(folder, 6)
    upload(run)
    assert reader.path.is_dir() and stored_steps(run) == [6, 4]
    store = tmp_path / "store"
    for step in (4, 6):
        flip_byte(checkpoint_of(store, step) / file, 0.5)
    before = contents(store)
    with pytest.raises(
        UserError, match=f"(?s)no checkpoint is whole.*store/checkpoints/step-00000006/{file}"
    ):
        restored(tmp_path / "new", url)
    assert contents(store) == before and not contents(tmp_path / "new")

    flip_byte(checkpoint_of(store, 4) / file, 0.5)
    assert SavedModel.find(restored(tmp_path / "new", url).folder).header["step"] == 4
    assert stored_steps(run) == [4] and (checkpoint_of(store, 6) / file).exists()


def test_a_folder_that_is_behind_catches_up_and_never_takes_the_store_back(folder, url, tmp_path):
    stale = copy_run(tmp_path / "stale")
    old_metrics = (stale / "metrics.jsonl").read_bytes()
    (folder / "metrics.jsonl").write_bytes(old_metrics + b'{"step": 5, "loss": 1}\n')
    save(folder, 5)
    upload(open_run(folder, url))
    before = contents(tmp_path / "store")
    assert upload(open_run(stale, url)) == 5 and contents(tmp_path / "store") == before

    restored(stale, url)
    assert SavedModel.find(stale).header["step"] == 5
    assert (stale / "metrics.jsonl").read_bytes() == (folder / "metrics.jsonl").read_bytes()
    assert (stale / "earlier" / "job-1" / "metrics.jsonl").read_bytes() == old_metrics


def test_another_run_or_a_users_folder_is_left_alone(folder, url, tmp_path):
    upload(open_run(folder, url))
    other = copy_run(tmp_path / "other")
    facts = header.read_header(checkpoint_of(other, 4)) | {"run": "another"}
    header.write_header(checkpoint_of(other, 4), header.CHECKPOINT_FORMAT, facts)
    add_files(tmp_path / "mine", "recipe.yaml")
    before = contents(tmp_path)
    with pytest.raises(UserError, match="holds another run, at step 4"):
        restored(other, url)
    with pytest.raises(UserError, match="holds another run, at step 4"):
        upload(open_run(other, url))
    with pytest.raises(UserError, match=r"(?s)holds a different run.*optim\.lr.*--fresh"):
        restored(tmp_path / "new", url, "optim.lr=0.5")
    with pytest.raises(UserError, match=r"holds recipe\.yaml, but is not a run"):
        restored(folder, tmp_path / "mine")
    (other / ".lock").mkdir()
    with pytest.raises(UserError, match="is a run's own folder"):
        restored(folder, other)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("place", "message"),
    [
        ("s3://no-such-bucket/run", "its bucket does not exist"),
        (f"s3://me:{PASSWORD}@data/run", r"s3://\*\*\*@data/run"),
        (f"https://me:{PASSWORD}@127.0.0.1/run", "a web server cannot be written to"),
        ("nowhere://data/run", "cannot open nowhere:// URLs"),
        ("{folder}/copy", "which is in run.dir"),
    ],
)
def test_a_place_that_cannot_work_is_refused_before_training(folder, s3, place, message):
    with pytest.raises(UserError, match=message) as raised:
        restored(folder, place.format(folder=folder))
    assert PASSWORD not in str(raised.value)


@stores("disk", pytest.param("s3", marks=FULL), pytest.param("ftp", marks=FULL))
def test_starting_afresh_sets_the_copy_aside_too(folder, url, tmp_path):
    run = open_run(folder, url)
    upload(run)
    aside = f"earlier/run-{run.id}"
    before = contents(checkpoint_of(folder, 4))
    (folder / "recipe.yaml").write_text(dump_recipe(run.recipe))
    set_aside(open_run(folder, url, "optim.lr=0.5"))
    assert str(load_recipe(folder / aside / "recipe.yaml").checkpoint.upload) == hide(f"{url}/{aside}")
    assert not restored(folder, url, "optim.lr=0.5").checkpoints()
    assert contents(checkpoint_of(restored(tmp_path / "new", f"{url}/{aside}").folder, 4)) == before


def test_a_saved_recipe_uploads_only_its_own_run(folder, url, tmp_path):
    file = folder / "recipe.yaml"
    file.write_text(dump_recipe(open_run(folder, url).recipe))
    assert str(load_recipe(file, to_train=True).checkpoint.upload) == url
    elsewhere = f"run.dir={tmp_path / 'branch'}"
    assert load_recipe(file, [elsewhere], to_train=True).checkpoint.upload is None
    assert load_recipe(file, [elsewhere, f"checkpoint.upload={url}-2"], to_train=True).checkpoint.upload


def test_a_url_is_no_place_for_an_export(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=r"ftp://\*\*\*@127.0.0.1/out: is a URL"):
        ds_ckpt("export", folder, f"ftp://me:{PASSWORD}@127.0.0.1/out")


@stores("ftp")
def test_a_job_uploads_in_the_background_and_waits_for_its_last_upload(folder, url, capsys):
    show_messages()
    run = open_run(folder, url, "checkpoint.keep=1")
    with Uploader(run, Ranks()) as uploader:
        uploader.start()
        wait_until(lambda: uploader.uploaded_step == 4)
        assert stored_steps(run) == [4]
        assert PASSWORD not in " ".join(uploader._worker.args)
        reader = SavedModel.find(folder)  # As the upload does, this keeps step 4 from the next pruning.
        save(folder, 5)
        del reader
    assert stored_steps(run) == [5]
    assert saved_checkpoints(folder / "checkpoints") == [checkpoint_of(folder, 5)]
    messages = capsys.readouterr().err
    assert "step 5 is in ftp://***@127.0.0.1" in messages and PASSWORD not in messages


@FULL
def test_a_worker_that_dies_is_replaced(folder, url):
    run = open_run(folder, url)
    with Uploader(run, Ranks()) as uploader:
        uploader.start()
        wait_until(lambda: uploader.uploaded_step == 4)
        uploader._worker.kill()
        uploader._worker.wait()
        save(folder, 5)
    assert stored_steps(run) == [5, 4]


@pytest.mark.parametrize("step", [8, pytest.param(5, marks=FULL)])
def test_a_failed_last_upload_is_an_error_only_if_no_later_job_would_make_up_for_it(
    folder, url, step, capsys
):
    show_messages()
    save(folder, step)
    flip_byte(checkpoint_of(folder, step) / "recipe.yaml", 0.5)
    with ExitStack() as stack:
        if step == 8:
            stack.enter_context(
                pytest.raises(UserError, match=r"but was not uploaded: .*recipe\.yaml: damaged")
            )
        stack.enter_context(Uploader(open_run(folder, url), Ranks())).start()
    assert step == 8 or "warning: the last checkpoint is in" in capsys.readouterr().err


@stores("ftp", pytest.param("s3", marks=FULL))
def test_commands_read_a_url_and_download_it_once(folder, url, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    show_messages()
    run = open_run(folder, url)
    upload(run)
    for place in ("", "/checkpoints/best-val-loss", "/checkpoints/step-00000004/"):
        assert ds_ckpt("diff", url + place, folder, "--optimizer") == 0
    assert capsys.readouterr().err.count(f"downloading {hide(url)}/checkpoints/step-00000004 (") == 1

    save(folder, 5)
    upload(run)
    ds_ckpt("info", url, "--json")
    assert json.loads(capsys.readouterr().out)["step"] == 5
    assert [path.name for path in (tmp_path / "cache").rglob("step-*")] == ["step-00000005"]
    assert ds_ckpt("verify", url) == 0 and capsys.readouterr().out == f"{hide(url)}: no damage found\n"

    # Damage need not change a file's size or time.
    monkeypatch.setattr(downloads, "_stamp", lambda _: {})
    ds_ckpt("info", url)
    recipe = run.copy.checkpoints / "step-00000005/recipe.yaml"
    recipe.write_bytes(recipe.read_bytes().swapcase())
    with pytest.raises(
        UserError, match=re.escape(f"{hide(url)}/checkpoints/step-00000005/recipe.yaml: damaged")
    ):
        ds_ckpt("verify", url)  # The store is checked, and not the earlier download.
    with pytest.raises(UserError, match="no checkpoint or export is there"):
        ds_ckpt("info", f"{url}-typo")


def test_a_web_server_serves_a_run_an_export_or_weights_without_its_secret_being_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with web_server(RELEASED) as server:
        base = server.url.replace("://", f"://me:{PASSWORD}@")
        for name in ("stage3", "export", "tokenizer/model.safetensors"):
            assert ds_ckpt("diff", f"{base}/{name}", RELEASED / name) == 0
    kept = contents(tmp_path / "cache")
    assert kept and not any(PASSWORD in name or PASSWORD.encode() in data for name, data in kept.items())


@FULL
@stores("s3")
def test_first_weights_at_a_url_are_fetched_into_the_run_folder(folder, url, tmp_path):
    upload(open_run(folder, url))
    run = open_run(tmp_path / "new", "null", f"init.weights={url}")
    run.check(1)
    download_start(run, Ranks())
    assert run.recipe.init.weights.is_relative_to(tmp_path / "new")
    assert contents(run.recipe.init.weights) == contents(checkpoint_of(folder, 4))
    assert run.identity["init.weights"] == url


def test_a_header_cannot_put_a_file_outside_its_folder(folder):
    facts = header.read_header(checkpoint_of(folder, 4))
    facts["files"]["../../run.json"] = facts["files"]["recipe.yaml"]
    header.write_header(checkpoint_of(folder, 4), header.CHECKPOINT_FORMAT, facts)
    with pytest.raises(header.DamagedHeader, match="outside its folder"):
        RemoteCheckpoint.open(RemotePath.of(locate(checkpoint_of(folder, 4))))
