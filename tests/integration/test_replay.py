"""A replay reproduces a step on another layout, finds what was wrong with it, and changes nothing."""

import json
import math
import shutil
from dataclasses import replace
from functools import partial

import pytest
import torch

from data_tools.errors import UserError
from data_tools.inspect.preview import write_list_preview
from ds_train.checkpoint.saved import SavedModel
from ds_train.commands.replay.replaying import replay_to
from ds_train.commands.replay.report import describe
from ds_train.commands.replay.samples import list_samples
from ds_train.commands.replay.stored_run import StoredRun
from ds_train.data.loader import training_batches
from ds_train.data.mixture import Mixture
from ds_train.distributed.ranks import Ranks
from ds_train.modeling.first_weights import first_model
from ds_train.recipe.loading import load_recipe
from ds_train.run.folder import Run
from tests.support import labelled_toy
from tests.support.helpers import ROOT, SMALL_CHAT, at_most, command, dataset_of, flip_byte, record, rows_of
from tests.support.many_runs import on_each, train
from tests.support.toy_config import toy_recipe

CORRUPT_ROW = 77
TASK = f"task={labelled_toy.__name__}"


def fields_of(row):
    return {"target": 50.0 if row == CORRUPT_ROW else row % 3 - 1.0}


def recipe_for(root, name, **changes):
    settings = {
        "task": labelled_toy.__name__,
        "data": {"train": str(root / "data"), "val": {}},
        "train": {"steps": 10},
        "run": {"deterministic": True},
        "checkpoint": {"every": 3, "keep": 9},
    }
    recipe = toy_recipe(root, root / name, **settings | changes)
    return recipe.model_copy(update={"heavy_row": exploding_row(root)})


def mixture_of(root):
    recipe = toy_recipe(root, root / "any", data={"train": str(root / "data"), "val": {}})
    return Mixture(recipe, Run(recipe).train)


def exploding_row(root):
    """A row of step 5, or of step 4 if that has the corrupt label."""
    stream, own_step = mixture_of(root).draw(4 if place_of(root, CORRUPT_ROW)[0] == 5 else 5)
    return stream.picks(own_step, 1)[0].row


def place_of(root, row):
    """The step and the micro-batch that have this row."""
    mixture = mixture_of(root)
    for step in range(1, 11):
        stream, own_step = mixture.draw(step)
        for index in range(3):
            if row in [pick.row for pick in stream.picks(own_step, index)]:
                return step, index
    raise AssertionError(f"row {row} is in no step")


def files_of(folder):
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")
    }


def _replay(request, ranks):
    folder, step, *overrides = request
    with StoredRun(folder, [TASK, *overrides]) as stored:
        return replay_to(stored, step, ranks)


def tamper(root, name, step, **values):
    """Copy the exact run without its checkpoints, and change a row of its log."""
    shutil.copytree(root / "exact", root / name, ignore=shutil.ignore_patterns("checkpoints"))
    rows = [row | values if row["step"] == step else row for row in rows_of(root / "exact", "step")]
    (root / name / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("replay")
    records = [record(row) for row in range(120)]
    dataset_of(
        root / "data", [replace(one, fields=one.fields | fields_of(row)) for row, one in enumerate(records)]
    )
    usual = recipe_for(root, "usual", run={"deterministic": False, "stop_after": 9})
    train(1, [recipe_for(root, "exact"), usual, recipe_for(root, "usual")])  # Only its step 10 is exact.
    return root


@pytest.fixture(scope="module")
def replays(root):
    """Replays on two ranks, of runs that had one."""
    tamper(root, "tampered", 2, fingerprint="0")
    flip_byte(next((root / "usual" / "checkpoints" / "step-00000006").glob("*optim_states.pt")), 0.5)
    before = files_of(root)
    requests = {
        "corrupt": (root / "exact", place_of(root, CORRUPT_ROW)[0], "deepspeed=zero3"),
        "exploding": (root / "exact", place_of(root, exploding_row(root))[0], "deepspeed=zero2"),
        "first": (root / "exact", 1, "deepspeed=zero2"),
        "first-usual": (root / "usual", 1, "deepspeed=zero3", "run.deterministic=false"),
        "usual": (root / "usual", 9),
        "tampered": (root / "tampered", 5),
    }
    found = dict(zip(requests, on_each(at_most(2), _replay, list(requests.values())), strict=True))
    return found | {"is_unchanged": files_of(root) == before}


def test_a_corrupt_label_is_found_on_another_layout(root, replays):
    replay = replays["corrupt"]
    step, index = place_of(root, CORRUPT_ROW)
    (row,) = [row for row in rows_of(root / "exact") if row["step"] == step]
    assert (replay.replayed[step].loss, replay.replayed[step].fingerprint) == (
        row["loss"],
        row["fingerprint"],
    )
    worst, second, _ = replay.micro_batches
    assert worst.index == index and worst.loss > 20 * second.loss
    text = describe(replay)
    assert "Reproduced to the bit." in text
    assert f'"id{CORRUPT_ROW}"' in "".join(text.partition("Samples:")[2].splitlines()[:6])


def test_the_first_module_with_a_non_finite_output_is_named(root, replays):
    index = place_of(root, exploding_row(root))[1]
    text = describe(replays["exploding"])
    assert f"non-finite output is frozen (Linear), in micro-batch {index}." in text
    assert "Reproduced to the bit." in text
    assert [report.is_finite for report in replays["exploding"].micro_batches] == [False, True, True]


@pytest.mark.parametrize("name", ["first", "first-usual"])
def test_each_micro_batchs_loss_and_gradient_are_plain_pytorchs(root, replays, name):
    recipe = recipe_for(root, "exact")
    engine = labelled_toy.ENGINE(recipe, None)
    model = first_model(engine).whole()
    (micro_batches,) = training_batches(engine, Mixture(recipe, Run(recipe).train), range(1, 2), Ranks())
    weights = engine.weights(None)
    counts = {term: max(1, sum(one.counts[term] for one in micro_batches)) for term in weights}
    assert replays[name].source is None and len(replays[name].micro_batches) == 3
    for report in replays[name].micro_batches:
        micro_batch = micro_batches[report.index]
        torch.manual_seed(micro_batch.job.seed)
        model.zero_grad()
        sums = engine.losses(model, micro_batch.batch).sums
        sum(weights[term] * sums[term] / counts[term] for term in weights).backward()
        squares = {"body": 0.0, "rare": 0.0}
        for parameter_name, parameter in model.named_parameters():
            if parameter.grad is not None:
                squares[engine.parameter_group(parameter_name).name] += parameter.grad.square().sum().item()
        expected = {group: math.sqrt(square) for group, square in squares.items()}
        assert report.gradient_norms == pytest.approx(expected, rel=1e-4)
        assert report.losses["loss/main"] == pytest.approx(sums["main"].item() / 4, rel=1e-5)


def test_a_damaged_checkpoint_is_passed_over(replays):
    assert replays["usual"].source.name == "step-00000003"
    assert list(replays["usual"].logged) == [4, 5, 6, 7, 8, 9]


def test_a_run_that_was_not_exact_is_compared_to_rounding(replays):
    replay = replays["usual"]
    assert "was not exact" in describe(replay) and "Reproduced to rounding" in describe(replay)
    wrong = replace(replay.logged[8], loss=1.01 * replay.logged[8].loss)
    assert replace(replay, logged={**replay.logged, 8: wrong}).first_difference == 8


def test_the_first_step_with_other_weights_is_named(replays):
    assert "NOT REPRODUCED: the first logged step that differs is 2." in describe(replays["tampered"])


def test_a_replay_changes_nothing(replays):
    assert replays["is_unchanged"]


def test_the_samples_are_listed_without_a_model_and_can_be_previewed(root, replays, tmp_path, monkeypatch):
    monkeypatch.setattr(labelled_toy.ENGINE, "__init__", None)
    step, index = place_of(root, CORRUPT_ROW)
    with StoredRun(root / "exact", []) as stored:
        samples = list_samples(stored, step)
    assert samples == replays["corrupt"].samples and len(samples) == 12
    assert [one["micro_batch"] for one in samples if one["id"] == f"id{CORRUPT_ROW}"] == [index]

    listing = tmp_path / "step.jsonl"
    listing.write_text("".join(json.dumps(one) + "\n" for one in samples))
    write_list_preview(listing, tmp_path / "step.html", overwrite=False)
    page = (tmp_path / "step.html").read_text()
    places = [page.index(f"<dd>{one['id']}</dd>") for one in samples]
    assert places == sorted(places) and page.count("<article>") == 12

    for change, message in [({"content": "0"}, "line 1: .* has changed"), ({"row": 120}, "rows 0 to 119")]:
        listing.write_text(json.dumps(samples[0] | change))
        with pytest.raises(UserError, match=message):
            write_list_preview(listing, tmp_path / "step.html", overwrite=True)


@pytest.mark.parametrize(
    ("name", "step", "overrides", "message"),
    [
        ("exact", 11, [], "has only 10 steps"),
        ("exact", 2, ["optim.lr=1"], "would make it another run"),
        ("data", 2, [], "is not a run folder"),
    ],
)
def test_what_cannot_be_replayed_is_refused(root, name, step, overrides, message):
    with pytest.raises(UserError, match=message):
        StoredRun(root / name, overrides).checkpoints_before(step)


@pytest.mark.full
def test_a_branch_and_16_bit_runs_replay(root, tmp_path):
    recipe = partial(recipe_for, root)
    (tmp_path / "fp16.json").write_text(
        json.dumps({"zero_optimization": {"stage": 1}, "fp16": {"initial_scale_power": 3}})
    )
    parent = {"branch": str(root / "exact" / "checkpoints" / "step-00000003")}
    branch = recipe("branch", init=parent, train={"steps": 10, "global_batch": 8}, checkpoint={"keep": 1})
    fp16 = recipe("fp16", precision="fp16", deepspeed=str(tmp_path / "fp16.json"))
    train(1, [branch, fp16, recipe("bf16", precision="bf16")])
    requests = [
        (root / "branch", 5),
        (root / "bf16", 8, "deepspeed=zero3"),
        (root / "fp16", 1),
        (root / "exact", 1),
    ]
    *found, reference = on_each(at_most(2), _replay, requests)
    assert all("Reproduced to the bit." in describe(replay) for replay in found)
    assert found[0].source.parents[1] == root / "exact" and len(found[0].samples) == 8
    norms = [
        {one.index: one.gradient_norm for one in replay.micro_batches} for replay in (found[2], reference)
    ]
    assert norms[0] == pytest.approx(norms[1], rel=0.02)  # Without the loss scale.


@pytest.mark.full
def test_an_epochs_steps_list_every_conversation_of_their_packs(chats, tmp_path):
    keys = [f"data.train={chats / 'train'}", f"run.dir={tmp_path}", "run.stop_after=1", "packing=true"]
    keys += ["train.epochs=1", "train.global_batch=1", "train.micro_batch=1", "data.workers=0"]
    train(1, [load_recipe("chat/tiny", [*keys, *SMALL_CHAT])])
    with StoredRun(tmp_path, []) as stored:
        steps = range(1, SavedModel.find(tmp_path).header["total_steps"] + 1)
        rows = [sample["row"] for step in steps for sample in list_samples(stored, step)]
    assert len(steps) < 200 and sorted(rows) == list(range(200))


@pytest.mark.full
def test_the_commands_replay_and_preview(root, replays, tmp_path):
    run = partial(command, "ds-train", "replay", cwd=ROOT)
    refused = run(root / "tampered", 3, TASK, check=False)
    assert refused.returncode == 1 and "NOT REPRODUCED" in refused.stdout
    (tmp_path / "step.jsonl").write_text(run(root / "exact", 5, TASK, "--samples").stdout)
    command("ds-shard", "preview", tmp_path / "step.jsonl", tmp_path / "step.html")
    assert (tmp_path / "step.html").read_text().count("<article>") == 12
