"""ds-ckpt may be killed at any moment."""

import shutil

import pytest

from data_tools.errors import UserError
from tests.released.write import SMALL_IMAGES
from tests.support.kills import plan_kills, run_killed
from tests.support.other_writers import ds_ckpt
from tests.support.saved_runs import add_files, contents, copy_models

MINE = ("NOTES.txt", ".git/HEAD", "assets/mine.txt", "mine.safetensors")
IMPORT = ["import", "masked-image/tiny-tokenizer"]


@pytest.fixture
def work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return copy_models(tmp_path)


KILLED = {
    "export": ["export", "run", "out", "--shard-mb", 0.001, "--overwrite"],
    "export over": ["export", "run", "export", "--shard-mb", 0.001, "--overwrite"],
    "export a file": ["export", "run", "published.safetensors", "--overwrite"],
    "reshard": ["reshard", "run", "out", "--stage", 2, "--ranks", 3],
    "import over": [*IMPORT, "published.safetensors", "export", *SMALL_IMAGES, "--overwrite"],
}


@pytest.mark.parametrize("count", [4, pytest.param(70, marks=pytest.mark.full)])
@pytest.mark.parametrize("name", KILLED)
def test_a_kill_leaves_the_old_output_or_the_new_and_the_command_then_finishes(work, name, count):
    add_files(work / "export", *MINE)
    before = contents(work)

    def command():
        assert ds_ckpt(*KILLED[name]) == 0

    def reset():
        for path in work.iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        for file, data in before.items():
            (work / file).parent.mkdir(parents=True, exist_ok=True)
            (work / file).write_bytes(data)

    command()
    after = contents(work)
    assert after != before
    killed = 0
    for kill in plan_kills(command, reset, count, seed=0):
        reset()
        killed += run_killed(command, kill).was_killed
        visible = {file: data for file, data in contents(work).items() if not file.startswith(".")}
        assert visible in (before, after), kill
        if visible == before or "--overwrite" in KILLED[name]:
            command()
        else:
            with pytest.raises(UserError, match="already exists"):
                command()
        assert contents(work) == after, kill
        assert not list(work.glob(".*")), kill
    assert killed >= count * 3 // 4
