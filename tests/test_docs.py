import re

from ds_train.recipe import _keys, built_in_recipes
from ds_train.registry import recipe_type, task_names
from tests.support import ROOT


def test_every_key_and_recipe_is_documented():
    for task in task_names():
        pages = (ROOT / "docs" / "training.md").read_text() + (ROOT / "docs" / f"{task}.md").read_text()
        names = [name.removeprefix(f"{task}/") for name in built_in_recipes() if name.startswith(task)]
        assert [name for name in [*_keys(recipe_type(task)), *names] if f"`{name}`" not in pages] == []


def test_links_lead_to_pages_and_headings():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target, anchor in re.findall(r"\]\(([\w/.-]+\.md)(?:#([\w-]+))?\)", page.read_text()):
            headings = re.findall(r"^#+ (.+)", (page.parent / target).read_text(), re.MULTILINE)
            assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings], page
