"""Every task in both 16-bit precisions, under every preset."""

import json

import pytest

from ds_train.recipe.loading import load_recipe
from ds_train.zero.ds_config import PRESETS
from tests.support.helpers import SMALL_OF, curve, rows_of
from tests.support.many_runs import train


@pytest.mark.full
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("task", SMALL_OF)
def test_each_preset_follows_the_fp32_run(task, precision, data_of, tmp_path):
    def recipe(name, *changes):
        batch = ["train.steps=6", "train.global_batch=8", "train.micro_batch=2", "optim.lr=1e-4"]
        keys = [*SMALL_OF[task], *data_of(task), *batch, f"run.dir={tmp_path / name}", *changes]
        return load_recipe(f"{task}/tiny", [*keys, *["quality.samples=0"] * (task == "masked-image")])

    for name, preset in PRESETS.items():
        # fp16's loss scale starts low, or finding it would take all the steps.
        config = json.loads(preset.read_text()) | {"fp16": {"initial_scale_power": 1}}
        (tmp_path / f"{name}.json").write_text(json.dumps(config))
    others = [recipe(name, f"precision={precision}", f"deepspeed={tmp_path / name}.json") for name in PRESETS]
    train(2, [recipe("fp32"), *others])
    for name in PRESETS:
        assert not rows_of(tmp_path / name, "skipped"), name
        for key in ("loss", "eval/val/loss"):
            assert curve(tmp_path / name, key) == pytest.approx(curve(tmp_path / "fp32", key), rel=0.15), name
