"""The video-text task on real ranks, with dropout and augmentation on."""

import json
import shlex

import numpy as np
import pytest
import torch
from torch.nn import functional

import ds_train
from data_tools.generators import moving_shapes
from data_tools.packing.writer import PackOptions, write_dataset
from ds_train.data.loader import training_batches
from ds_train.data.mixture import Mixture
from ds_train.distributed.ranks import Ranks
from ds_train.engines.video_text.engine import VideoTextEngine
from ds_train.modeling.first_weights import whole_model
from ds_train.recipe.loading import load_recipe
from ds_train.run.branch import training_arguments
from ds_train.run.folder import Run
from tests.support.helpers import DEVICE, SMALL, at_most, command, curve, launch, rows_of
from tests.support.jobs import check_killed_run_resumes
from tests.support.many_runs import TaskRuns, assert_same_run, exact_steps, train, train_all, train_layouts
from tests.support.ranks import on_ranks

BATCH = ["train.global_batch=16", "inputs.crop=frame"]
DROPOUT = ["model.text.dropout=0.1", "model.video.drop_path=0.2", "optim.warmup=2"]


@pytest.fixture(scope="module")
def settings(data_of, pytestconfig):
    return [*SMALL, *exact_steps(pytestconfig), *BATCH, *DROPOUT, *data_of("video-text")]


@pytest.fixture(scope="module")
def reference(settings, tmp_path_factory):
    """One rank at ZeRO-0, started by ds-train itself."""
    run = tmp_path_factory.mktemp("reference")
    command("ds-train", "train", "video-text/tiny", *settings, "deepspeed=zero0", f"run.dir={run}")
    return run


def test_one_rank_matches_a_plain_pytorch_loop(reference):
    recipe = load_recipe(reference / "recipe.yaml")
    engine, optim = VideoTextEngine(recipe, reference / "assets"), recipe.optim
    model = whole_model(engine, {}).to(DEVICE)
    exempt = {name: "bias" in name or "LayerNorm" in name for name, _ in model.named_parameters()}
    groups = [
        {
            "params": [weight for name, weight in model.named_parameters() if exempt[name] == flag],
            "weight_decay": decay,
        }
        for flag, decay in ((True, 0.0), (False, optim.weight_decay))
    ]
    adamw = torch.optim.AdamW(groups, optim.lr, optim.betas)
    warmup, steps = optim.warmup, recipe.train.steps
    schedule = torch.optim.lr_scheduler.LambdaLR(
        adamw, lambda at: min(at / warmup, (steps - at) / (steps - warmup))
    )

    losses = []
    for parts in training_batches(engine, Mixture(recipe, Run(recipe).train), range(1, steps + 1), Ranks()):
        outputs = []
        for part in parts:
            torch.manual_seed(part.job.seed)
            outputs.append(model(part.on(DEVICE))["pretrain"])
        words = torch.cat([output["mlm"] for output in outputs])
        scores = torch.cat([output["match"][..., 0] for output in outputs]) / recipe.objective.temperature
        labels = torch.cat([part.on(DEVICE)["texts"]["pretrain"]["mlm_labels"] for part in parts])
        loss = functional.cross_entropy(words, labels)
        loss = loss + functional.cross_entropy(scores, torch.zeros(16, dtype=torch.long, device=DEVICE))
        adamw.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), optim.clip)
        adamw.step()
        schedule.step()
        losses.append(loss.item())
    assert curve(reference) == pytest.approx(losses, rel=1e-4)


@pytest.mark.parametrize(
    ("ranks", "layouts"),
    [
        (2, ["zero3 2 true"]),
        pytest.param(
            2,
            ["zero0 2 false", "zero1 2 false", "zero2 2 false", "zero2 0 true", "zero3 0 false"],
            marks=pytest.mark.full,
        ),
        pytest.param(2, ["zero2-offload 0 false", "zero3-offload 2 false"], marks=pytest.mark.full),
        pytest.param(1, ["zero0 2 true", "zero3 0 false"], marks=pytest.mark.full),
        pytest.param(3, ["zero2 0 false", "zero3 0 false"], marks=pytest.mark.full),
    ],
)
def test_every_layout_gives_the_same_curve(settings, reference, tmp_path, ranks, layouts):
    for run in train_layouts(
        TaskRuns("video-text/tiny", settings, tmp_path).recipe, tmp_path, ranks, layouts
    ):
        assert_same_run(run, reference)


@pytest.mark.full
def test_a_killed_run_resumes_bit_for_bit(settings, reference, tmp_path):
    arguments = ["video-text/tiny", *settings, "deepspeed=zero0", f"run.dir={tmp_path}"]
    check_killed_run_resumes(arguments, tmp_path, reference)


@pytest.mark.parametrize("start", [on_ranks, pytest.param(launch, marks=pytest.mark.full)])
def test_an_export_evaluates_and_predicts_like_its_run(reference, clips, tmp_path, start):
    command("ds-ckpt", "export", reference, tmp_path / "export")
    start(at_most(2), "ds_train", "eval", tmp_path / "export", "--out", tmp_path / "metrics.json")
    logged = {
        key.removeprefix("eval/val/"): value for key, value in rows_of(reference, "eval/val/loss")[-1].items()
    }
    found = json.loads((tmp_path / "metrics.json").read_text())["val"]
    assert {"step": len(rows_of(reference)), **found} == pytest.approx(logged, rel=1e-5)

    printed = command(
        "ds-train", "predict", tmp_path / "export", "text=[a] red star", f"data={clips / 'val'}", "top=5"
    )
    ranking = [json.loads(line) for line in printed.stdout.splitlines()]
    assert [entry["rank"] for entry in ranking] == [1, 2, 3, 4, 5]
    assert [entry["score"] for entry in ranking] == sorted(
        (entry["score"] for entry in ranking), reverse=True
    )
    assert len({entry["id"] for entry in ranking}) == 5
    loaded = ds_train.load(tmp_path / "export", device=DEVICE.type)
    assert loaded.predict(text="[a] red star", data=clips / "val", top=5) == ranking
    assert (loaded.assets / "tokenizer.json").is_file() and not loaded.model.training


@pytest.mark.full
def test_a_refusal_gives_the_branch_command_that_goes_on(settings, reference, tmp_path):
    changes = ["train.steps=22", "train.micro_batch=2", "optim.betas=[0.8,0.9]", "optim.cooldown=2"]
    refused = command(
        "ds-train", "train", "video-text/tiny", *settings, *changes, f"run.dir={reference}", check=False
    )
    lines = refused.stderr.splitlines()
    assert refused.returncode == 1
    assert ["train.steps", "20", "22"] in [line.split() for line in lines]

    suggested = shlex.split(lines[-1])
    assert "branching from" in command(*suggested, "data.val=null", cwd=tmp_path).stderr
    assert [row["step"] for row in rows_of(tmp_path / "NEW_RUN")] == [21, 22]
    changed = json.loads((tmp_path / "NEW_RUN" / "run.json").read_text())["parent"]["changes"]
    assert changed.keys() == {change.partition("=")[0] for change in changes}

    source, *keys = training_arguments(reference, tmp_path / "NEW_RUN", None, suggested[4:])
    assert len(Run(load_recipe(source, keys)).checkpoints()) == 2  # The same command would resume it.


def has_learnt(run, term):
    losses = curve(run, f"loss/{term}")
    return np.mean(losses[-3:]) < 0.85 * np.mean(losses[:3])


@pytest.mark.full
def test_16_bit_runs_with_offload_learn(settings, tmp_path):
    short = ["train.global_batch=8", "train.steps=40", "data.val=null"]
    layouts = {"bf16": "zero3-offload", "fp16": "zero2-offload"}
    changes = [
        [f"precision={name}", f"deepspeed={preset}", f"run.dir={tmp_path / name}"]
        for name, preset in layouts.items()
    ]
    recipes = [load_recipe("video-text/tiny", [*settings, *short, *one]) for one in changes]
    assert [report["error"] for report in train_all(at_most(2), recipes)] == [None] * 2
    assert has_learnt(tmp_path / "bf16", "mlm") and has_learnt(tmp_path / "fp16", "mlm")


@pytest.mark.full
def test_the_unified_variant_and_fine_tuning_run(settings, reference, tmp_path):
    short = ["train.global_batch=8", "train.steps=12", "eval.every=0"]
    parent = f"init.weights={reference}"
    plans = {
        "unified": ("tiny", "model.variant=unified", "deepspeed=zero3"),
        "qa": ("tiny-qa", parent, "deepspeed=zero3", "optim.lr=1e-3"),
        "retrieval": ("tiny-retrieval", parent, "deepspeed=zero3", "train.steps=2"),
        "old-head": ("tiny-qa", parent, "init.replace=[]"),
    }
    recipes = [
        load_recipe(f"video-text/{name}", [*settings, *short, *changes, f"run.dir={tmp_path / run}"])
        for run, (name, *changes) in plans.items()
    ]
    errors = [report["error"] for report in train_all(at_most(2), recipes)]
    assert errors[:-1] == [None] * 3
    assert "match_head.output.weight: [1, 64] in the file, [16, 64] in the model" in errors[-1]
    assert has_learnt(tmp_path / "unified", "vtm")
    assert 0 <= curve(tmp_path / "qa", "eval/val/accuracy")[0] <= 1
    recalls = [curve(tmp_path / "retrieval", f"eval/val/r@{k}")[0] for k in (1, 5, 10)]
    assert recalls == sorted(recalls) and recalls[-1] > 0


@pytest.mark.full
def test_a_multi_task_run_is_the_same_on_any_layout_and_resumes(settings, clips, tmp_path):
    """One dataset trains captions alone, so its steps leave the other's matching head without a gradient."""
    places = {"all": clips / "train", "few": tmp_path / "few"}
    datasets = {name: {"path": str(path), "weight": 1} for name, path in places.items()}
    mixture = [
        "model.variant=task-specific",
        "model.text.layers=2",
        "inputs.text_tokens=32",
        "train.global_batch=8",
        "log.every=1",
        "objective.kind=[retrieval,caption,open-qa,choice,choice-by-matching]",
        "objective.datasets=[{name: few, kind: caption, text_tokens: 8, micro_batch: 2}]",
        f"data.train={json.dumps(datasets)}",
    ]
    write_dataset(moving_shapes.source("few", 24, 0), tmp_path / "few", PackOptions())
    runs = TaskRuns("video-text/tiny-multitask", [*settings, *mixture], tmp_path)
    moved = tmp_path / "moved"
    train(1, [runs.recipe(runs.reference, "deepspeed=zero0"), runs.recipe(moved, "run.stop_after=7")])
    train(2, [runs.recipe(moved, "deepspeed=zero3", "train.checkpoint_activations=true", "data.workers=1")])
    runs.check(moved)
    assert {row["stream"] for row in rows_of(moved)} == {"all", "few"}
    for metric in ("cider", "r@10", "open_qa_top5", "choice_accuracy", "choice_by_matching_accuracy"):
        assert curve(moved, f"eval/val/{metric}") == pytest.approx(
            curve(runs.reference, f"eval/val/{metric}")
        )
    assert len(list(moved.glob("previews/*.png"))) == 1


@pytest.mark.full
def test_a_pretrained_model_answers_and_chooses_with_no_fine_tuning(reference):
    printed = command("ds-train", "eval", reference, "objective.kind=[pretrain,open-qa,choice-by-matching]")
    metrics = json.loads(printed.stdout)["val"]
    assert metrics["loss/mlm"] == pytest.approx(curve(reference, "eval/val/loss/mlm")[-1], rel=1e-5)
    assert metrics["open_qa_accuracy"] <= metrics["open_qa_listed_accuracy"] < metrics["open_qa_listed_top5"]
    assert 0 < metrics["choice_by_matching_accuracy"] < 1


def test_a_mistake_on_every_rank_prints_one_message(settings, tmp_path):
    result = launch(2, "ds_train", "train", "video-text/tiny", *settings, "optim.lrr=1", check=False)
    output = result.stdout + result.stderr
    assert result.returncode != 0
    assert output.count("did you mean 'optim.lr'?") == 1
    assert "Traceback" not in output
