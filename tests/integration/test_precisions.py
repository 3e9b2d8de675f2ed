"""Every task in both 16-bit precisions, under every preset."""

import pytest

from ds_train.recipe.loading import load_recipe
from ds_train.zero.ds_config import PRESETS
from tests.support.helpers import SMALL_OF
from tests.support.many_runs import train
from tests.support.precision import LIMITS, assert_follows_fp32, with_fp16

# A GPU draws other dropout masks in another precision.
SETTINGS = {
    "masked-image": ["quality.samples=0"],
    "polygon": ["model.dropout=0"],
    "video-seg": ["model.dropout=0", "model.video.drop_path=0"],
    "video-text": ["model.video.drop_path=0"],
}


@pytest.mark.full
@pytest.mark.parametrize("task", SMALL_OF)
def test_each_preset_follows_the_fp32_run(task, data_of, tmp_path):
    def recipe(name, *changes):
        batch = ["train.steps=6", "train.global_batch=8", "train.micro_batch=2", "optim.lr=1e-4"]
        keys = [*SMALL_OF[task], *SETTINGS.get(task, []), *data_of(task), *batch]
        return load_recipe(f"{task}/tiny", [*keys, f"run.dir={tmp_path / name}", *changes])

    # fp16's loss scale starts low, or finding it would take all the steps.
    files = {name: with_fp16(name, tmp_path / f"{name}.json", initial_scale_power=1) for name in PRESETS}
    halves = [
        recipe(f"{name}-{precision}", f"precision={precision}", f"deepspeed={file}")
        for name, file in files.items()
        for precision in LIMITS
    ]
    train(2, [recipe("start", "run.stop_after=1"), recipe("fp32"), *halves])
    for half in halves:
        assert_follows_fp32(half.run.dir, tmp_path / "fp32", tmp_path / "start", **LIMITS[half.precision])
