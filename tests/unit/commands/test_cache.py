import shutil

import pytest
from typer.testing import CliRunner

from data_tools.errors import UserError
from ds_train.commands import cache
from ds_train.commands.main import app
from tests.support.saved_runs import RELEASED, contents


@pytest.mark.parametrize(
    ("out", "cause"),
    [
        ("all/data", "is this"),
        ("link", "is this"),
        ("all/data/cache", "is inside this"),
        ("all", "holds this"),
    ],
)
def test_an_output_that_overlaps_the_input_is_refused_before_ranks_start(tmp_path, monkeypatch, out, cause):
    data = shutil.copytree(RELEASED / "packed" / "train", tmp_path / "all" / "data")
    (tmp_path / "link").symlink_to(data)
    before = contents(tmp_path)
    monkeypatch.setattr(cache, "run_on_ranks", lambda *_: pytest.fail("ranks were started"))
    arguments = ["cache", "masked-image/tiny", str(data), str(tmp_path / out), "--overwrite"]
    with pytest.raises(UserError, match=f"{cause} command's"):
        CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert contents(tmp_path) == before
