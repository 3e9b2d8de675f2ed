"""Each assumption that internals.py makes about DeepSpeed's private names, checked on two real ranks."""

import gc
import json
import sys
from pathlib import Path

import pytest
import torch

from tests.support.helpers import at_most
from tests.support.ranks import on_ranks

LAYOUTS = [(0, "fp32"), (1, "fp32"), (1, "bf16"), (2, "fp16"), (3, "fp32"), (3, "fp16")]


def observe(stage, precision, ranks):
    import deepspeed
    from deepspeed.utils import safe_get_full_fp32_param

    from ds_train.zero import internals

    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {"stage": stage},
        "data_types": {"grad_accum_dtype": "fp32"},
        "fp16": {"enabled": precision == "fp16", "initial_scale_power": 1, "hysteresis": 1},
        "bf16": {"enabled": precision == "bf16"},
    }
    model = torch.nn.Linear(3, 5)
    adamw = torch.optim.AdamW([{"params": [model.bias]}, {"params": [model.weight]}])
    engine = deepspeed.initialize(model=model, optimizer=adamw, config=config)[0]
    value = torch.arange(15.0).view(5, 3)
    internals.set_working_copy(model.weight, value)
    owned = internals.owned_fragment(engine, adamw, model.weight)
    owned.of(owned.flat).copy_(value.view(-1)[owned.start : owned.start + owned.size] + 0.001)
    master = safe_get_full_fp32_param(model.weight) if stage else model.weight
    with deepspeed.zero.GatheredParameters(model.weight):
        working = model.weight.float().flatten().tolist()
    seen = {
        "shape": internals.full_shape(model.weight),
        "working": working,
        "master": master.flatten().tolist(),
        "owned": ranks.gather(owned.size),
        "groups": [
            group for group, tensor in internals.optimized_tensors(engine, adamw) if tensor is owned.flat
        ],
        "compiled": "deepspeed_shm_comm" in " ".join(sys.modules),
    }
    seen["captured"] = sorted(
        name for names in ranks.gather(list(internals.capture_checkpoint(engine, {}))) for name in names
    )
    if stage and precision != "fp16":
        adamw.register_step_pre_hook(lambda *_: seen.update(norm=float(internals.gradient_norm(engine))))
        engine.backward(engine(torch.ones(1, 3, dtype=model.bias.dtype, device=ranks.device)).sum())
        engine.step()
    if precision == "fp16":
        scale = internals.LossScale(engine, factor=1.5)
        seen["can_fall"], first = [], scale.state()
        for _ in range(2):
            seen["can_fall"].append(scale.can_fall)
            engine.backward(engine(torch.ones(1, 3, dtype=torch.half, device=ranks.device)).sum() * torch.inf)
            engine.step()
        seen["later_scaler"] = scale.state()
        scale.restore(first)
        seen["restored_scale"] = engine.optimizer.loss_scale
    engine.save_checkpoint(folder := Path(sys.argv[-1]).with_name(f"{stage}-{precision}"), "tag")
    seen["written"] = sorted(path.name for path in (folder / "tag").iterdir())
    seen["has_script"] = (folder / "zero_to_fp32.py").exists()
    engine.destroy()
    return seen


@pytest.fixture(scope="module")
def observed(tmp_path_factory):
    out = tmp_path_factory.mktemp("internals") / "observed.json"
    on_ranks(at_most(2), "tests.integration.test_internals", out)
    return dict(zip(LAYOUTS, json.loads(out.read_text()), strict=True))


@pytest.mark.parametrize("layout", LAYOUTS)
class TestEachLayout:
    def test_the_full_shape_is_known(self, observed, layout):
        assert observed[layout]["shape"] == [5, 3]

    def test_the_working_copy_is_what_gets_gathered(self, observed, layout):
        assert observed[layout]["working"] == pytest.approx(list(range(15)), abs=0.0011)

    def test_fragments_tile_the_fp32_master(self, observed, layout):
        assert observed[layout]["master"] == pytest.approx([at + 0.001 for at in range(15)], abs=1e-6)
        assert sum(observed[layout]["owned"]) == (15 if layout[0] else 15 * at_most(2))

    def test_flat_tensors_know_their_group(self, observed, layout):
        assert observed[layout]["groups"] == [1]

    def test_a_captured_checkpoint_has_the_files_of_a_written_one(self, observed, layout):
        assert observed[layout]["captured"] == observed[layout]["written"]
        assert observed[layout]["has_script"] == bool(layout[0])  # The engine was put back as it had been.

    def test_nothing_is_compiled(self, observed, layout):
        assert not observed[layout]["compiled"]


@pytest.mark.parametrize("layout", [(1, "fp32"), (1, "bf16"), (3, "fp32")])
def test_the_gradients_norm_is_known_before_adamw_steps(observed, layout):
    assert observed[layout]["norm"] == pytest.approx(20**0.5)


@pytest.mark.parametrize("stage", [2, 3])
def test_the_loss_scaler_can_be_read_floored_and_restored(observed, stage):
    seen = observed[stage, "fp16"]
    assert seen["can_fall"] == [True, False]
    assert seen["later_scaler"] == {
        "scale": 1,
        "cur_iter": 2,
        "last_overflow_iter": 1,
        "cur_hysteresis": 1,
    }
    assert seen["restored_scale"] == 2 * 1.5


if __name__ == "__main__":
    from ds_train.distributed.ranks import Ranks
    from ds_train.zero.internals import prepare_deepspeed

    with Ranks.join() as joined:
        gc.freeze()  # DeepSpeed collects garbage many times per start.
        prepare_deepspeed(joined.device)
        results = [observe(*layout, joined) for layout in LAYOUTS]
        if joined.is_rank_zero:
            Path(sys.argv[-1]).write_text(json.dumps(results))
