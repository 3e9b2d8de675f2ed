"""The manual against the code, in both directions."""

import importlib
import re
import shlex
import tomllib

import pytest
import yaml
from typer.main import get_command

from data_tools.cli import main as shard_cli
from ds_train.commands import ds_ckpt as checkpoint_cli
from ds_train.commands import main as cli
from ds_train.config import Recipe
from ds_train.recipe.loading import built_in_recipes, load_recipe
from ds_train.recipe.registry import engine_type, recipe_type, task_names
from ds_train.recipe.validation import flatten, known_keys
from ds_train.task import Engine
from examples import classify
from tests.support.helpers import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
PROGRAMS = {
    name: get_command(module.app)
    for name, module in {"ds-shard": shard_cli, "ds-ckpt": checkpoint_cli, "ds-train": cli}.items()
}


def read(*names):
    return "".join((ROOT / "docs" / f"{name}.md").read_text() for name in names)


def section(page, heading):
    return read(page).split(f"\n## {heading}\n")[1].split("\n## ")[0]


def options_of(command):
    return {
        name for one in command.params for name in one.secondary_opts or one.opts if name.startswith("--")
    }


def words_of(command):
    inner = getattr(command, "commands", {})
    return options_of(command).union(inner, *map(words_of, inner.values()))


def test_every_key_and_recipe_is_documented():
    for task in task_names():
        pages = read("training", "data", task)
        names = [name.removeprefix(f"{task}/") for name in built_in_recipes() if name.startswith(task)]
        assert [name for name in [*known_keys(recipe_type(task)), *names] if f"`{name}`" not in pages] == []


def test_the_table_of_keys_has_the_defaults_and_the_keys_that_may_change():
    required = {
        "train": {"steps": 1, "global_batch": 1, "micro_batch": 1},
        "optim": {"lr": 1},
        "run": {"dir": "a"},
    }
    defaults = dict(flatten(Recipe(task="any", **required).model_dump(mode="json")))
    rows = re.findall(r"^\| (`.+`) \|(.*?)\|.*\|(.*)\|$", section("training", "Recipes"), re.MULTILINE)
    assert len(rows) > 40
    for names, shown, mark in rows:
        keys, values = re.findall(r"`(.+?)`", names), re.findall(r"\(.+?\)|[^ ,`][^,`]*", shown.strip())
        for key, value in zip(
            keys, values * len(keys) if len(values) == 1 else values or [""] * len(keys), strict=False
        ):
            assert key in defaults or key == "data.remote"
            is_free = key != "data.train" and f"{key}.".startswith(
                tuple(f"{one}." for one in Recipe.free_keys)
            )
            assert is_free == ("✓" in mark), key
            if defaults.get(key) and value and key != "run.dir":
                stated = load_recipe(
                    "video-text/tiny", [f"{key}={value.translate(str.maketrans('()', '[]'))}"]
                )
                assert dict(flatten(stated.model_dump(mode="json")))[key] == defaults[key], key
            elif value and key != "run.dir":
                assert value in (
                    "none",
                    "false",
                    "0",
                    "0 (off)",
                    "one per micro-batch",
                    "train.micro_batch",
                ), key


@pytest.mark.parametrize(
    ("program", "pages"),
    [
        ("ds-shard", ["ds-shard"]),
        ("ds-ckpt", ["ds-ckpt"]),
        ("ds-train", ["training", "clusters", "checkpoints"]),
    ],
)
def test_every_command_and_option_is_documented(program, pages):
    text = read(*pages)
    assert [word for word in words_of(PROGRAMS[program]) if not re.search(rf"{word}(?![\w-])", text)] == []


def commands_shown():
    for page in PAGES:
        for block in re.findall(r"```(?:bash|console)\n(.+?)```", page.read_text(), re.DOTALL):
            lines = block.replace("\\\n", "").replace("deepspeed --module ds_train", "ds-train").splitlines()
            yield from (
                line.removeprefix("$ ")
                for line in lines
                if line.removeprefix("$ ").startswith(tuple(PROGRAMS))
            )


def test_each_command_shown_exists_with_its_options_recipe_and_keys():
    engines = [engine_type(load_recipe(f"{task}/tiny")) for task in task_names()]
    known = {key for task in task_names() for key in known_keys(recipe_type(task))}
    known |= {key for engine in [*engines, classify.ENGINE] for key in known_keys(engine.predict_options)}
    known |= {*known_keys(classify.RECIPE), "key"}
    for line in commands_shown():
        program, *words = shlex.split(line, comments=True)
        command = PROGRAMS[program]
        while hasattr(command, "commands") and words and not words[0].isupper():
            command = command.commands[words.pop(0)]
        flags = {word.strip("[]").partition("=")[0] for word in words if word.lstrip("[").startswith("--")}
        assert flags <= words_of(command), line
        if program != "ds-shard":
            keys = [word.lstrip("[").partition("=")[0] for word in words if re.match(r"\[?[\w.]+=", word)]
            assert all(key in known or key.startswith(("data.train.", "data.val.")) for key in keys), line
            assert all(
                word in built_in_recipes() for word in words if word.partition("/")[0] in task_names()
            ), line


def test_recipes_shown_are_valid(tmp_path):
    for page in PAGES:
        for block in re.findall(r"```yaml\n(.+?)```", page.read_text(), re.DOTALL):
            if yaml.safe_load(block).keys() & {"extends", "task"}:
                (tmp_path / "shown.yaml").write_text(block)
                assert load_recipe(tmp_path / "shown.yaml").task in [*task_names(), "examples.classify"]


def test_the_tutorial_shows_the_example_as_it_is():
    assert (ROOT / "examples" / "classify.yaml").read_text() in read("tutorial")
    (most,) = re.findall(r"in under (\d+) lines", read("adding-a-task"))
    assert len((ROOT / "examples" / "classify.py").read_text().splitlines()) < int(most)


def test_the_keys_named_for_the_trainers_arguments_exist():
    sections = "|".join(Recipe.model_fields)
    named = set(re.findall(rf"`((?:{sections})\.\w+)[`=]", read("migrating", "tutorial")))
    assert len(named) > 25
    assert named - set(known_keys(Recipe)) == {"deepspeed.initialize"}


def public_names():
    rows = re.findall(r"^\| `([\w.]+)` \|(.+)\|$", section("architecture", "Public API"), re.MULTILINE)
    assert len(rows) > 5
    return {module: set(re.findall(r"`(\w+)`", re.sub(r"\(.+?\)", "", names))) for module, names in rows}


def test_the_public_names_exist_and_are_on_the_api_pages():
    shown = re.findall(r"^::: (.+)", read("api/task", "api/toolkit", "api/using"), re.MULTILINE)
    for path, names in public_names().items():
        module = importlib.import_module(path)
        assert names <= set(dir(module)), path
        if path.startswith("ds_train.toolkit."):
            assert names == set(module.__all__) and path in shown, path
        else:
            assert {f"{path}.{name}" for name in names} <= set(shown), path


def test_the_engines_methods_exist_and_are_on_its_api_page():
    cells = re.findall(r"^\| (`.+?`) \|", section("adding-a-task", "The engine"), re.MULTILINE)
    methods = set(re.findall(r"`(\w+)`", "".join(cells)))
    assert methods <= set(dir(Engine))
    assert methods == set(re.search(r"members: \[(.+)\]", read("api/task"))[1].split(", "))


def test_the_diagram_has_the_layers_of_the_contracts():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    layers = [layer for contract in contracts for layer in contract.get("layers", []) if layer != "__main__"]
    drawn = re.findall(r"^│ (.+?) +│", section("architecture", "The layers"), re.MULTILINE)
    assert [re.sub(r"/|\.py", "", row).split() for row in drawn] == [layer.split(" | ") for layer in layers]


def test_the_source_files_and_scripts_that_are_named_exist():
    not_ours = {"zero_to_fp32.py", "ds_to_universal.py"}
    folders = ["benchmarks", "data_tools", "docs", "ds_configs", "ds_train", "examples", "launch", "tests"]
    files = [path.as_posix() for folder in folders for path in (ROOT / folder).rglob("*.[ps][yh]")]
    files += map(str, ROOT.glob("*.py"))
    for page in PAGES:
        text = re.sub(r"\]\(.+?\)", "]", page.read_text())
        for name in set(re.findall(r"(?<![\w./*-])\w[\w/-]*\.(?:py|sh)\b", text)) - not_ours:
            assert any(file.endswith(f"/{name}") for file in files), (page, name)
        for name in re.findall(rf"`((?:{'|'.join(folders)})/[a-z_/]*)`", text):
            assert (ROOT / name).is_dir(), (page, name)


def test_links_lead_to_files_and_headings():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([\w/.-]*)(?:#([\w-]+))?\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.is_file(), (page, target)
            headings = re.findall(r"^#+ (.+)", path.read_text(), re.MULTILINE) if anchor else []
            anchors = [re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings]
            assert not anchor or anchor in anchors, (page, anchor)
