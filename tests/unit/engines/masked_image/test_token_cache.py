import shutil
import signal

import pytest
import torch

from data_tools.errors import BadSample, UserError
from data_tools.reader import Dataset
from data_tools.shards.record import Record
from ds_train.commands.plan.workload import open_workload
from ds_train.commands.write_cache import CacheOptions, write_cache
from ds_train.distributed import signals
from ds_train.distributed.ranks import Ranks
from ds_train.engines.masked_image.token_cache import TokenCacher
from tests.support import kills
from tests.support.datasets import files_in, write
from tests.support.engines import batch_of, export_of
from tests.support.helpers import command, dataset_of, picture


def cache(engine, source, out, crops=3, overwrite=False):
    return write_cache(
        type(engine), engine.recipe, Dataset(source), out, CacheOptions(crops, 8, overwrite), Ranks()
    )


@pytest.mark.parametrize(("crops", "training"), [(3, True), (2, True), (3, False)])
def test_cached_tokens_are_those_of_the_fixed_crops(make_masked, shapes, tmp_path, crops, training):
    engine = make_masked(f"inputs.crops={crops}")
    cache(engine, shapes / "val", tmp_path / "tokens")
    cached, live = (
        batch_of(engine, path, range(22), training) for path in (tmp_path / "tokens", shapes / "val")
    )
    assert torch.equal(cached["tokens"], engine.tokens_of(live))
    assert torch.equal(cached["labels"], live["labels"]) and torch.equal(cached["hidden"], live["hidden"])
    draws = [batch_of(engine, tmp_path / "tokens", [0], training, seed)["tokens"] for seed in range(20)]
    assert len(torch.cat(draws).unique(dim=0)) == (crops if training else 1)


def test_flips_mirror_half_of_the_crops_and_are_cached(make_engine, shapes, tmp_path):
    plain, flipping = make_engine(), make_engine("inputs.flip=true")
    for training, least, most in ((True, 6, 16), (False, 0, 0)):
        crops, flipped = (
            batch_of(engine, shapes / "val", range(22), training)["pixels"] for engine in (plain, flipping)
        )
        is_mirrored = (flipped == crops.flip(2)).flatten(1).all(1)
        assert torch.equal(flipped[~is_mirrored], crops[~is_mirrored]) and least <= is_mirrored.sum() <= most

    fixed = make_engine("inputs.flip=true", "inputs.crops=2", "inputs.margin=1")
    cache(fixed, shapes / "val", tmp_path / "flipped", crops=2)
    cached, live = (batch_of(fixed, path, range(22)) for path in (tmp_path / "flipped", shapes / "val"))
    assert torch.equal(cached["tokens"], fixed.tokens_of(live))
    centres = batch_of(fixed, shapes / "val", range(22), training=False)["pixels"]
    assert 6 <= (live["pixels"] == centres.flip(2)).flatten(1).all(1).sum() <= 16

    cache(plain, shapes / "val", tmp_path / "plain", crops=2)
    fixed.start_training([Dataset(tmp_path / "flipped")])
    for engine, name, message in ((plain, "flipped", "has mirrored"), (flipping, "plain", "has no mirrored")):
        with pytest.raises(UserError, match=message):
            engine.start_training([Dataset(tmp_path / name)])


def test_a_cache_made_another_way_is_refused(make_engine, shapes, tmp_path):
    cache(make_engine(), shapes / "val", tmp_path / "tokens")
    tokens = Dataset(tmp_path / "tokens")
    other = export_of(make_engine(recipe="tiny-tokenizer"), tmp_path / "other")
    make_engine("run.seed=5", "model.depth=2").check_dataset(tokens)
    refusals = {
        f"tokenizer.weights={other}": "made by another tokenizer",
        "inputs.scales=[1,2,4]": r"inputs.scales=\[1, 2, 3, 4\], not \[1, 2, 4\]",
        "inputs.margin=1": "inputs.margin=1.125",
        "inputs.crops=4": "it has 3 crops",
        "objective.phase=tokenizer": "needs the pictures themselves",
    }
    for setting, message in refusals.items():
        with pytest.raises(UserError, match=message):
            make_engine(setting).check_dataset(tokens)
    with pytest.raises(UserError, match="is a token cache already"):
        cache(make_engine(), tokens.path, tmp_path / "again")
    assert not (tmp_path / "again").exists()


def test_a_run_on_a_cache_can_be_planned(make_engine, shapes, tmp_path):
    engine = make_engine()
    cache(engine, shapes / "val", tmp_path / "tokens")
    with open_workload(engine.recipe, opened={"tokens": Dataset(tmp_path / "tokens")}) as workload:
        assert workload.demand(2, False).flops > 0


def test_a_stopped_cache_goes_on_where_it_was(make_engine, shapes, tmp_path, monkeypatch):
    engine, encoded, records = make_engine(), [], TokenCacher.records
    cache(engine, shapes / "val", tmp_path / "whole")
    monkeypatch.setattr(TokenCacher, "records", lambda *given: encoded.append(1) or records(*given))
    with monkeypatch.context() as stopping:
        stopping.setattr(signals, "received", [signal.SIGTERM])
        assert not cache(engine, shapes / "val", tmp_path / "parts")
        with pytest.raises(UserError, match="unfinished"):
            Dataset(tmp_path / "parts")
        assert not cache(engine, shapes / "val", tmp_path / "changed", crops=1)
    encoded.clear()
    assert cache(engine, shapes / "val", tmp_path / "parts") and len(encoded) == 2
    assert cache(engine, shapes / "val", tmp_path / "changed") and len(encoded) == 5
    for name in ("parts", "changed"):
        assert Dataset(tmp_path / name).manifest == Dataset(tmp_path / "whole").manifest
    with pytest.raises(UserError, match="--overwrite"):
        cache(engine, shapes / "val", tmp_path / "parts")


@pytest.mark.parametrize("count", [2, pytest.param(65, marks=pytest.mark.full)])
def test_a_killed_cache_leaves_the_old_tokens_or_the_new(make_engine, shapes, tmp_path, count):
    engine = make_engine("data.workers=0")
    out = tmp_path / "tokens"
    source = files_in(shapes / "val")

    def replace():
        torch.set_num_threads(1)  # A pool of threads does not survive a fork.
        cache(engine, shapes / "val", out, crops=2, overwrite=True)

    def reset():
        shutil.rmtree(out)
        shutil.copytree(tmp_path / "old", out)

    def tokens():
        return [sample.read(sample.members) for sample in Dataset(out)]

    cache(engine, shapes / "val", out, crops=1)
    write(out / ".git/HEAD", "mine")
    shutil.copytree(out, tmp_path / "old")
    old = tokens()
    moments = kills.plan_kills(replace, reset, count, seed=0)
    new = tokens()
    after = files_in(out)
    assert old != new and after[".git/HEAD"] == b"mine"
    killed = 0
    for kill in moments:
        reset()
        killed += kills.run_killed(replace, kill).was_killed
        assert tokens() in (old, new), kill
        kills.run_killed(replace, kills.Kill())
        assert files_in(out) == after and not (out / ".unfinished").exists(), kill
    print(f"{killed} of {count} kills landed")
    assert killed >= 0.75 * count and files_in(shapes / "val") == source


def test_a_cache_is_not_written_inside_its_source(make_engine, shapes):
    with pytest.raises(UserError, match="is inside this command's input"):
        cache(make_engine(), shapes / "val", shapes / "val" / "tokens")


def test_a_damaged_picture_keeps_its_row(make_engine, tmp_path):
    payloads = [picture(0), picture(1)[:200], picture(2)]
    records = [Record({"id": str(at), "label": at}, [("jpg", one)]) for at, one in enumerate(payloads)]
    source = dataset_of(tmp_path / "source", records, {"classes": list("abc")})
    engine = make_engine(data=source.path)
    cache(engine, source.path, tmp_path / "tokens")
    assert batch_of(engine, tmp_path / "tokens", [0, 2], training=False)["labels"].tolist() == [0, 2]
    with pytest.raises(BadSample, match="key 000000001 of the cached dataset"):
        batch_of(engine, tmp_path / "tokens", [1])
    with pytest.raises(UserError, match=r"more than data\.max_bad_samples"):
        cache(make_engine("data.max_bad_samples=0"), source.path, tmp_path / "strict")


def test_a_cache_never_replaces_its_source(shapes):
    arguments = ["masked-image/tiny", shapes / "val", shapes / "train" / ".." / "val", "--overwrite"]
    assert "command's own input" in command("ds-train", "cache", *arguments, check=False).stderr
