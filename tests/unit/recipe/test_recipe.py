import os
from pathlib import Path

import pytest

from data_tools.errors import UserError
from ds_train.config import Optim
from ds_train.recipe.loading import built_in_recipes, dump_recipe, load_recipe, run_identity
from ds_train.recipe.schedule import learning_rate
from ds_train.run.folder import Run
from tests.support.helpers import command

TINY = "video-text/tiny"


@pytest.mark.parametrize("name", built_in_recipes())
def test_a_dumped_recipe_loads_unchanged(name, tmp_path):
    recipe = load_recipe(name, ["data.train=[a, b]", "eval.every=2 epochs"])
    (tmp_path / "recipe.yaml").write_text(dump_recipe(recipe))
    assert load_recipe(tmp_path / "recipe.yaml") == recipe


def test_overrides_beat_the_file_and_the_file_beats_its_parent(tmp_path):
    text = (
        "\ufeffextends: video-text/base\n\noptim:\n  lr: 3e-4\n  clip: 2\ntrain.micro_batch: 12\nlog:\nrun:\n"
    )
    (tmp_path / "mine.yaml").write_text(text, newline="\r\n")
    recipe = load_recipe(tmp_path / "mine.yaml", ["optim.clip=5", "train.steps=7", "run.dir=007"])
    assert (recipe.optim.lr, recipe.optim.clip, recipe.optim.betas) == (3e-4, 5, (0.9, 0.98))
    assert (recipe.train.steps, recipe.train.epochs, recipe.train.micro_batches) == (7, None, 16)
    assert (recipe.run.dir, recipe.log.every) == (Path("007").absolute(), 10)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("/d/web", {"web": None}),
        ("[/d/web, /d/cc]", {"web": None, "cc": None}),
        ("[/web/train, /cc/train]", {"web-train": None, "cc-train": None}),
        ("[{path: /d/web, weight: 2}, {path: /d/cc, weight: 1, name: c}]", {"web": 2, "c": 1}),
        ("{w: /d/web, c: {path: /d/cc}}", {"w": None, "c": None}),
    ],
)
def test_ways_to_name_datasets(value, expected):
    datasets = load_recipe(TINY, ["data.train=/replaced", f"data.train={value}"]).data.train
    assert {name: entry.weight for name, entry in datasets.items()} == expected


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.step=3", "command line: unknown key 'train.step'; did you mean 'train.steps'"),
        ("trian.steps=3", "unknown key 'trian.steps'; did you mean 'train.steps'"),
        ("lr=3", "did you mean 'optim.lr'"),
        ("learning_rate=3", r"did you mean 'optim.lr'\?"),
        ("optim.rl=3", r"did you mean 'optim.lr'\?"),
        ("train.batch_size=3", "did you mean 'train.global_batch' or 'train.micro_batch'"),
        ("eval.interval=3", r"did you mean 'eval.every'\?"),
        ("data.num_workers=3", "did you mean 'data.workers'"),
        ("checkpoint.banana=3", "'checkpoint.banana'; checkpoint has: every, every_minutes, keep, "),
        ("run.name=mine", "'run.name'; run has: dir, seed, "),
        ("gpus=8", "'gpus'; choose from: task, data, train, "),
        ("model.video.sise=base", "did you mean 'model.video.size'"),
        ("data.train={a: {path: x, wieght: 1}}", "did you mean 'data.train.a.weight'"),
        ("task=videotext", "did you mean 'video-text'"),
        ("precision=fp8", "precision='fp8': input should be 'fp32', 'bf16' or 'fp16'"),
        ("optim.lr=nan", "optim.lr='nan'"),
        ("train.micro_batch=5", r"global_batch \(\d+\) must be a multiple of train.micro_batch \(5\)"),
        ("train.micro_batch=1", "negatives from the micro-batch"),
        ("eval.every=often", "must be a number of steps"),
        ("data.train=[{path: a, weight: 1}, b]", "give a weight to every dataset"),
        ("optim.schedule=step", "optim.milestones"),
        ("steps", "not of the form key=value"),
    ],
)
def test_mistakes_in_overrides(override, message):
    with pytest.raises(UserError, match=message):
        load_recipe(TINY, [override])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("task: video-text\ntrain: [", ", line 2: invalid YAML"),
        ("task: a\ntask: b", ", line 2: .*'task' is set twice"),
        ("task: !!python/object/apply:os.getcwd []", ", line 1: invalid YAML"),
        ("extends: mine.yaml", ": 'extends' leads back"),
        ("a: &a [*a]", ": nested more than 32"),
        ("extends: video-text/tiny\noptim: {lrr: 1}", ": unknown key 'optim.lrr'"),
        ("", ": expected keys and values"),
    ],
)
def test_mistakes_in_files(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(UserError, match=f"mine.yaml{message}"):
        load_recipe(tmp_path / "mine.yaml")


IGNORED = [
    ("optim.hold=0.3", "optim.schedule=constant", "optim.schedule=cosine"),
    ("optim.final_ratio=0.1", "optim.schedule=constant", "optim.schedule=linear"),
    ("optim.milestones=[5]", "optim.schedule=cosine", "optim.schedule=step"),
    ("optim.warmup_ratio=0.1", "optim.warmup=0", "optim.warmup=5"),
    ("optim.no_decay=a.bias", "optim.weight_decay=0", "optim.weight_decay=0.1"),
    ("data.remote.cache_gb=5", "data.remote.cache=null", "data.remote.cache=here"),
    ("eval.gather=false", "deepspeed=zero2-offload", "deepspeed=zero3"),
    ("model.encoder.layers=3", "model.encoder.pretrained=a/vit", "model.encoder.pretrained=null"),
    ("objective.label_smoothing=0.1", "objective.phase=tokenizer", "objective.phase=masked"),
    ("tokenizer.commitment=1", "objective.phase=next-scale", "objective.phase=tokenizer"),
]


@pytest.mark.parametrize(("setting", "off", "on"), IGNORED)
def test_a_key_that_would_do_nothing_is_refused(tmp_path, setting, off, on):
    base = "polygon/tiny" if setting.startswith("model.") else "masked-image/tiny"
    message = f"{setting.partition('=')[0]} would do nothing, because {off.partition('=')[0]} is"
    with pytest.raises(UserError, match=f"^command line: {message}"):
        load_recipe(base, [setting, off])
    mine = tmp_path / "mine.yaml"
    mine.write_text(f"extends: {base}\n{setting}\n{off}\n".replace("=", ": "))
    with pytest.raises(UserError, match=f"mine.yaml: {message}"):
        load_recipe(mine)
    load_recipe(mine, [on])
    mine.write_text(f"extends: {base}\n{setting}\n{on}\n".replace("=", ": "))
    (tmp_path / "copy.yaml").write_text(dump_recipe(load_recipe(mine, [off])))
    assert load_recipe(tmp_path / "copy.yaml") == load_recipe(mine, [off])


def test_a_built_in_schedule_is_replaced_by_one_key():
    assert load_recipe("masked-image/d16", ["optim.schedule=constant", "optim.warmup=0"]).optim.hold == 0.05
    assert load_recipe("video-seg/a2d", ["optim.schedule=cosine", "optim.gamma=0.1"]).optim.milestones
    for override in ("optim.gamma=0.5", "optim={gamma: 0.5}"):
        with pytest.raises(UserError, match=r"Remove it, or set optim\.schedule=step"):
            load_recipe(TINY, [override])
    with pytest.raises(UserError, match=r"optim\.hold would do nothing, because optim\.schedule is step"):
        load_recipe("video-seg/a2d", ["optim.hold=0.5"])


def test_a_mistake_is_reported_before_torch_is_imported():
    environment = {**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}
    result = command("ds-train", "train", TINY, "train.stps=1", check=False, env=environment)
    assert result.returncode == 1
    assert result.stderr.endswith("did you mean 'train.steps'?\n")
    assert "| ds_train.commands.main" in result.stderr and " torch" not in result.stderr


def test_only_keys_that_shape_the_curve_identify_a_run():
    def identity(*overrides):
        return run_identity(load_recipe(TINY, overrides))

    assert identity("deepspeed=zero3", "data.workers=9", "log.every=5", "run.dir=x") == identity()
    for change in ("run.seed=1", "optim.lr=1", "train.micro_batch=4", "inputs.size=64", "data.lanes=1"):
        assert identity(change) != identity()


def test_a_folder_with_other_files_of_ours_names_is_left_alone(clips, tmp_path):
    (tmp_path / "metrics.jsonl").write_text("precious")
    with pytest.raises(UserError, match="is not a run folder"):
        Run(load_recipe(TINY, [f"data.train={clips / 'train'}", f"run.dir={tmp_path}"])).check(1)


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({"schedule": "linear"}, [0, 0.5, 1, 0.75, 0.5, 0]),
        ({"schedule": "cosine"}, [0, 0.5, 1, 0.853553, 0.5, 0]),
        ({"schedule": "step", "milestones": [40, 0.61]}, [0, 0.5, 1, 0.1, 0.1, 0.01]),
        ({"schedule": "constant", "min_lr": 0.1}, [0.1, 0.5, 1, 1, 1, 1]),
    ],
)
@pytest.mark.parametrize("warmup", [20, 0.2])
def test_schedules(settings, rates, warmup):
    optim = Optim(lr=2, warmup=warmup, **settings)
    found = [learning_rate(optim, done, 100, scale=0.5) for done in (0, 10, 20, 40, 60, 100)]
    assert found == pytest.approx(rates, abs=1e-6)


@pytest.mark.parametrize(
    ("text", "steps"),
    [("3", [3]), ("3-5", [3, 4, 5]), ("3 .. 4", [3, 4]), ("[2, 7-8]", [2, 7, 8]), ("[]", [])],
)
def test_skipped_steps_are_ranges_that_include_their_ends(text, steps):
    train = load_recipe("video-text/tiny", [f"train.skip={text}"]).train
    assert list(filter(train.skips, range(1, 10))) == steps


@pytest.mark.parametrize("text", ["5-3", "0", "-4", "1.5", "a-b"])
def test_other_skips_are_refused(text):
    with pytest.raises(UserError, match="such as 1001-1020"):
        load_recipe("video-text/tiny", [f"train.skip={text}"])


def test_a_run_keeps_the_tuning_that_its_built_in_recipe_once_had(tmp_path):
    folder = [f"run.dir={tmp_path}"]
    earlier = load_recipe("masked-image/d30", [*folder, "precision=fp16", "train.micro_batch=8"])
    (tmp_path / "recipe.yaml").write_text(dump_recipe(earlier))

    def tuning(*keys, **options):
        recipe = load_recipe("masked-image/d30", [*folder, *keys], to_train=True, **options)
        return recipe.precision, recipe.train.micro_batch

    assert tuning() == ("bf16", 16)  # With no checkpoint, it starts again.
    (tmp_path / "checkpoints" / "step-00000010").mkdir(parents=True)
    assert tuning() == ("fp16", 8)
    assert tuning("precision=bf16") == ("bf16", 8)  # Resuming will refuse that by name.
    assert tuning(fresh=True) == ("bf16", 16)
