import re

from typer.main import get_command

from data_tools.cli import app
from ds_train.recipe import _keys, built_in_recipes
from ds_train.registry import recipe_type, task_names
from tests.support import ROOT


def test_every_key_and_recipe_is_documented():
    for task in task_names():
        pages = "".join((ROOT / "docs" / f"{name}.md").read_text() for name in ("training", "data", task))
        names = [name.removeprefix(f"{task}/") for name in built_in_recipes() if name.startswith(task)]
        assert [name for name in [*_keys(recipe_type(task)), *names] if f"`{name}`" not in pages] == []


def test_every_ds_shard_command_and_option_is_documented():
    page, commands = (ROOT / "docs" / "ds-shard.md").read_text(), get_command(app).commands
    commands = {**commands, **commands["pack"].commands}
    options = {
        name
        for one in commands.values()
        for option in one.params
        for name in option.secondary_opts or option.opts
    }
    wanted = [*commands, *(name for name in options if name.startswith("--"))]
    assert [name for name in wanted if not re.search(rf"{name}(?![\w-])", page)] == []


def test_links_lead_to_pages_and_headings():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target, anchor in re.findall(r"\]\(([\w/.-]+\.md)(?:#([\w-]+))?\)", page.read_text()):
            headings = re.findall(r"^#+ (.+)", (page.parent / target).read_text(), re.MULTILINE)
            assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings], page
