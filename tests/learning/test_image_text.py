"""From scratch, the tiny dual encoder learns to match generated pictures and captions."""

import pytest

from data_tools.reader import Dataset
from tests.support.helpers import command
from tests.support.learning import metrics_of, train


@pytest.mark.full
@pytest.mark.parametrize("loss", ["softmax", "sigmoid"])
def test_it_retrieves_at_ten_times_chance_among_100(loss, tmp_path):
    command("ds-shard", "generate", "image-text", tmp_path / "data", "--val=100")
    train(
        "image-text/tiny", tmp_path / "run", f"data.train={tmp_path / 'data/train'}", f"objective.loss={loss}"
    )
    found = metrics_of(tmp_path / "run", tmp_path / "data/val")
    # A few pictures share a caption, which raises chance a little above 1%.
    chance = 100 / len({sample.fields["caption"] for sample in Dataset(tmp_path / "data/val")})
    assert min(found["image_to_text/r@1"], found["text_to_image/r@1"]) >= 10 * chance
    assert found["zero_shot/top1"] > 20
