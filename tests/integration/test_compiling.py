"""Every built-in block compiles whole, once for batches of any shape, and to the same results."""

from functools import partial

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters

from data_tools.reader import Dataset
from ds_train.modeling.blocks import compile_blocks, find_blocks
from ds_train.modeling.first_weights import whole_model
from ds_train.modeling.precision import accept_fp32_inputs
from ds_train.recipe.loading import load_recipe
from ds_train.tracking.dry_run import backpropagate
from tests.support.engines import batch_of, engine_of
from tests.support.helpers import GENERATED, SMALL_OF, curve
from tests.support.many_runs import train

QUICK = ["chat/tiny", "masked-image/tiny"]
EVERY = [*(f"{task}/tiny" for task in SMALL_OF), "masked-image/tiny-tokenizer", "touch-align/tiny-stage1"]
RECIPES = [name if name in QUICK else pytest.param(name, marks=pytest.mark.full) for name in EVERY]


@pytest.mark.parametrize("recipe", RECIPES)
def test_blocks_compile_with_no_break_and_not_again(recipe, request, tmp_path, monkeypatch):
    task = recipe.partition("/")[0]
    data = request.getfixturevalue(GENERATED[task]) / "train"
    engine = engine_of(recipe, [*SMALL_OF[task], "precision=bf16"], data, tmp_path)
    engine.start_training([Dataset(data)])
    model = whole_model(engine, {}).train()
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    accept_fp32_inputs(model, torch.bfloat16, custom_modules=False)
    blocks = list(engine.blocks(model)) or find_blocks(model)

    # Tracing finds breaks and sets the guards. Generating kernels would only take minutes.
    compile_whole = partial(torch.compile, backend="eager", fullgraph=True)
    monkeypatch.setattr(torch, "compile", lambda forward, options, **others: compile_whole(forward, **others))
    torch._dynamo.reset()
    counters.clear()
    compile_blocks(blocks)

    def graphs_after(size, seed):
        for kind, rows in engine.recipe.kinds_in(Dataset(data)).items():
            chosen = [int(rows[(seed + index) % len(rows)]) for index in range(size)]
            backpropagate(engine, model, batch_of(engine, data, chosen, seed=seed, kind=kind))
        return counters["stats"]["unique_graphs"]

    graphs = graphs_after(4, seed=0)
    assert graphs > 0
    assert [graphs_after(size, seed=size) for size in (6, 3, 5)] == [graphs] * 3
    if recipe in QUICK:
        assert graphs == 1 < len(blocks)  # Equal blocks share their code.


@pytest.mark.full
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("recipe", EVERY)
def test_compiled_kernels_give_the_plain_results(recipe, precision, data_of, tmp_path, monkeypatch):
    """Fused kernels round less often. In bf16 that moves gradients and flips codes, so fp32 is the check."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "kernels"))
    task = recipe.partition("/")[0]
    keys = [*SMALL_OF[task], *data_of(task), f"precision={precision}", "run.tf32=false", "eval.every=2"]
    keys += ["train.steps=2", "train.global_batch=4", "train.micro_batch=4"]
    keys += ["optim.lr=1e-9"]  # Both keep their first weights, as AdamW would amplify any rounding.
    runs = {compiles: tmp_path / compiles for compiles in ("true", "false")}
    train(
        1,
        [
            load_recipe(recipe, [*keys, f"train.compile={compiles}", f"run.dir={run}"])
            for compiles, run in runs.items()
        ],
    )
    assert list((tmp_path / "kernels").rglob("*.py"))
    compiled, plain = runs.values()
    if precision == "bf16":
        assert curve(compiled)[0] == pytest.approx(curve(plain)[0], rel=0.05)
        assert np.isfinite([*curve(compiled, "grad_norm"), *curve(compiled, "eval/val/loss")]).all()
        return
    for key, tolerance in {"loss": 1e-4, "grad_norm": 1e-3, "eval/val/loss": 1e-4}.items():
        assert curve(compiled, key) == pytest.approx(curve(plain, key), rel=tolerance), key
