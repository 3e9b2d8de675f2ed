"""Text that is too large is refused, and lists read the same however they were saved."""

import os
from pathlib import Path

import pytest

from data_tools.errors import UserError
from data_tools.reader import Dataset
from data_tools.util.files import parse_yaml, read_settings, text_lines
from data_tools.util.lists import read_classes, read_ids
from tests.support.datasets import pack, shard, write
from tests.support.helpers import dataset_of, picture, record


def one_line(name, size):
    """It takes no room on disk."""
    os.truncate(write(name, ""), size)
    return Path(name)


@pytest.mark.parametrize(
    ("size", "message"), [(1 << 30, "larger than the"), (1 << 20, "line 1: longer than")]
)
def test_a_huge_line_of_ids_or_classes_is_refused(size, message):
    dataset_of(Path("d"), [record(0)])
    write("in/cat/0.jpg", picture(0))
    huge = one_line("huge.txt", size)
    with pytest.raises(UserError, match=f"huge.txt.*{message}"):
        shard("subset", "d", "part", "--ids", huge)
    with pytest.raises(UserError, match=f"huge.txt.*{message}"):
        pack("imagefolder", "in", "--classes", huge)


def test_a_huge_manifest_is_refused():
    one_line("d/manifest.json", 1 << 30)
    with pytest.raises(UserError, match=r"manifest.json.*larger than the"):
        Dataset("d")


def test_text_without_an_end_is_refused():
    with pytest.raises(UserError, match="line 1: longer than the limit of 16,777,216 characters"):
        next(text_lines(Path("/dev/zero")))
    with pytest.raises(UserError, match="larger than the 16 MiB limit"):
        read_settings(Path("/dev/zero"))
    with pytest.raises(UserError, match="larger than the 1 MiB limit"):
        parse_yaml("- a\n" * 300_000, "recipe")


def test_a_pipe_loses_no_line():
    reading, writing = os.pipe()
    os.write(writing, b"a\nb\n")
    os.close(writing)
    assert list(read_ids(Path(f"/dev/fd/{reading}"))) == [(1, "a"), (2, "b")]
    os.close(reading)


@pytest.mark.parametrize(
    "text",
    [
        "cat\ndog, brown\nowl\n",
        '\ufeff"cat"\r\n"dog, brown"\r\n""\r\n"owl"',
        'cat,,\n"dog, brown",,\nowl,,\n,,\n',
        "Class name\ncat\n\ndog, brown\nowl\n",
        'Our animals\n""\nlabel\ncat\ndog, brown\nowl\n',
        "sep=,\n# Exported today\ncat\ndog, brown\nowl\n",
        "```\ncat\ndog, brown\nowl\n```\n",
    ],
)
def test_a_list_of_classes_reads_the_same_however_it_was_saved(text):
    assert read_classes(write("classes.txt", text), {"owl"}) == ["cat", "dog, brown", "owl"]


def test_a_class_that_looks_like_a_header_or_a_separator_keeps_its_label():
    assert read_classes(write("a.txt", "label\n,\n;\n"), {"label"}) == ["label", ",", ";"]
    assert read_classes(write("b.txt", "box\nlabel\ntape\n"), {"tape"}) == ["box", "label", "tape"]


def test_a_header_in_classes_shifts_no_label():
    write("in/cat/0.jpg", picture(0))
    dataset = pack("imagefolder", "in", "--classes", write("classes.txt", "class\ndog\ncat\n"))
    assert dataset[0].fields["label"] == 1


def test_what_may_be_a_title_is_not_taken_for_a_class():
    with pytest.raises(UserError, match="line 1: 'Our animals' stands apart"):
        read_classes(write("classes.txt", "Our animals\n\ncat\ndog\n"), {"cat"})


def test_a_title_above_the_ids_is_left_out():
    assert list(read_ids(write("ids.csv", 'Report\n""\nID\n"7"\n'))) == [(3, "ID"), (4, "7")]


@pytest.mark.parametrize(
    ("text", "cause"), [("a:\xa01\nb: 2\n", "no-break space"), ("a:\n\tb: 2\n", "not tabs")]
)
def test_a_space_that_breaks_yaml_is_named(text, cause):
    with pytest.raises(UserError, match=f"recipe, line 2.*{cause}"):
        parse_yaml(text, "recipe")


def test_a_table_is_not_taken_for_a_list():
    table = write("table.csv", "id,name\n1,cat\n")
    with pytest.raises(UserError, match="line 1: has 2 columns"):
        read_ids(table)
    with pytest.raises(UserError, match="line 1: has 2 columns"):
        read_classes(table, set())
