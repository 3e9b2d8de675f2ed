"""The manual against the code, in both directions."""

import importlib
import re
import shlex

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
from tests.support.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PROGRAMS = {
    name: get_command(module.app)
    for name, module in {"ds-shard": shard_cli, "ds-ckpt": checkpoint_cli, "ds-train": cli}.items()
}


def read(*names):
    return "".join((ROOT / "docs" / f"{name}.md").read_text() for name in names)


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
    rows = re.findall(r"^\| (`.+`) \|(.*?)\|.*\|(.*)\|$", read("training").split("## ")[1], re.MULTILINE)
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
    known |= {key for engine in engines for key in known_keys(engine.predict_options)} | {"key"}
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
            if "extends" in yaml.safe_load(block):
                (tmp_path / "shown.yaml").write_text(block)
                assert load_recipe(tmp_path / "shown.yaml").task in task_names()


def test_the_public_names_exist():
    rows = re.findall(
        r"^\| `([\w.]+)` \|(.+)\|$", read("architecture").partition("## Public API")[2], re.MULTILINE
    )
    assert len(rows) > 5
    for module, names in rows:
        for name in re.findall(r"`(\w+)`", re.sub(r"\(.+?\)", "", names)):
            assert hasattr(importlib.import_module(module), name), (module, name)
    methods = re.findall(r"^\| (`.+?`) \|", read("adding-a-task").partition("## The engine")[2], re.MULTILINE)
    assert all(hasattr(Engine, name) for name in re.findall(r"`(\w+)`", "".join(methods)))


def test_links_lead_to_files_and_headings():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([\w/.-]*)(?:#([\w-]+))?\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.is_file(), (page, target)
            headings = re.findall(r"^#+ (.+)", path.read_text(), re.MULTILINE) if anchor else []
            assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings], page
