"""A command deletes only what it wrote, and writes nothing on or inside its input."""

from pathlib import Path

import pytest

from data_tools.errors import UserError
from data_tools.reader import Dataset
from tests.support.datasets import by_id, files_in, pack, shard, write
from tests.support.helpers import picture


@pytest.fixture(autouse=True)
def data(in_tmp_path):
    for number in range(4):
        write(f"pictures/cat/{number}.jpg", picture(number))
    write("t.csv", "image\n" + "".join(f"pictures/cat/{at}.jpg\n" for at in range(4)))
    pack("imagefolder", "pictures", "--shard-records=2", out="sets/train")
    Path("link").symlink_to("sets/train")
    Path("one.tar").symlink_to("sets/train/shard-000000.tar")
    Path("linked").mkdir()
    Path("linked/cat").symlink_to("../pictures/cat")
    shard("subset", "sets/train", "some", "--where=id=cat/1.jpg")


@pytest.mark.parametrize(
    "words",
    [
        "pack webdataset sets/train sets/train",
        "pack webdataset link sets/../sets/train",
        "pack webdataset sets/*/*.tar link",
        "pack webdataset one.tar sets/train",
        "pack webdataset sets/train sets --val=1",
        "pack webdataset sets/train link/again",
        "pack imagefolder pictures pictures/packed",
        "pack imagefolder pictures pictures --val=1",
        "pack imagefolder . packed",
        "pack imagefolder linked pictures/cat/packed",
        "pack table t.csv pictures/cat/packed",
        "subset sets/train link --where=id",
        "subset sets/train link/inner --where=id",
        "subset some sets/train --where=id",
        "unpack link sets/train/files",
        "unpack some sets",
        "preview link sets/train/manifest.json",
        "preview some sets/train/shard-000000.tar",
        "preview some one.tar",
    ],
)
def test_no_output_lands_on_or_inside_its_input(words):
    shard("subset", "sets/train", "some", "--where=id", "--overwrite")
    before = files_in("."), sorted(Path().rglob("*"))
    with pytest.raises(UserError, match=r"input|source's pictures"):
        shard(*words.split(), "--overwrite")
    assert (files_in("."), sorted(Path().rglob("*"))) == before


def test_an_output_may_lie_beside_its_table_and_keep_its_own_classes():
    assert len(pack("table", "t.csv", "--root=.", out="packed")) == 4
    again = pack("imagefolder", "pictures", "--classes=sets/train", "--overwrite", out="sets/train")
    assert again.manifest.attributes == {"classes": ["cat"]}


@pytest.mark.parametrize("name", ["shard-000007.tar", "skipped.jsonl"])
def test_a_file_that_is_only_named_like_ours_is_not_removed(name):
    mine = write(f"sets/train/{name}", "mine")
    with pytest.raises(UserError, match=f"other files, such as {name}"):
        pack("imagefolder", "pictures", "--overwrite", out="sets/train")
    assert mine.read_text() == "mine"


@pytest.mark.parametrize("is_listed", [True, False])
def test_unpacking_again_replaces_only_its_own_files(is_listed):
    shard("unpack", "sets/train", "files")
    if not is_listed:
        write("files/.unpacked", "")  # As the first release left it.
    mine = dict.fromkeys(("notes.txt", ".git/HEAD", "cat/9.jpg"), b"mine")
    for name, content in mine.items():
        write(f"files/{name}", content)
    Path("files/empty").mkdir()
    Path("files/link").symlink_to("../pictures")
    shard("unpack", "some", "files", "--overwrite")
    shard("unpack", "some", "clean")
    assert files_in("files") == files_in("clean") | mine
    assert Path("files/empty").is_dir() and Path("files/link").is_symlink()

    write("files/cat/2.jpg", "mine")
    before = files_in(".")
    with pytest.raises(UserError, match=r"cat/2.jpg: is yours, and in the way"):
        shard("unpack", "sets/train", "files", "--overwrite")
    assert files_in(".") == before


def test_a_preview_replaces_only_a_preview():
    shard("preview", "some", "page.html")
    shard("preview", "sets/train", "page.html", "--overwrite")
    assert "4 of 4 samples" in Path("page.html").read_text()
    with pytest.raises(UserError, match="is not a preview page"):
        shard("preview", "some", "t.csv", "--overwrite")


def test_a_dataset_that_an_error_left_half_moved_opens_and_is_finished(monkeypatch):
    old = by_id(Dataset("sets/train"))
    write("pictures/cat/0.jpg", picture(9))
    replace = Path.replace

    def failing(path, target):
        if path.name == "shard-000000.tar":
            raise OSError("the disk went away")
        return replace(path, target)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="went away"):
        patch.setattr(Path, "replace", failing)
        pack("imagefolder", "pictures", "--overwrite", out="sets/train")
    new = old | {"cat/0.jpg": [picture(9)]}
    assert by_id(Dataset("sets/train")) == new
    with pytest.raises(UserError, match="still being put in place"):
        shard("subset", "sets/train", "other", "--where=id")
    with pytest.raises(UserError, match="pass --overwrite"):
        pack("imagefolder", "pictures", out="sets/train")
    assert by_id(Dataset("sets/train")) == new and not Dataset("sets/train").is_pending
