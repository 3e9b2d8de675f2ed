"""Each architecture trains as its `from_pretrained` model does in a plain loop, or is refused by name."""

import os
import re

import numpy as np
import pytest
import torch
import transformers

from ds_train.checkpoint.export import ExportOptions, export
from ds_train.checkpoint.saved import SavedModel
from ds_train.data.mixture import Mixture
from ds_train.modeling.first_weights import first_model
from ds_train.run.folder import Run
from ds_train.training.plain_loop import train_plainly
from tests.support.exact import assert_same_bits, changed
from tests.support.helpers import DEVICE, ROOT, curve
from tests.support.many_runs import train, train_all
from tests.support.zoo_models import ZOO
from tests.support.zoo_task import ZooEngine, ZooRecipe, with_lora

pytestmark = pytest.mark.full

TOLERANCE = 1e-5
LORA = "llama with peft's LoRA"
CHOSEN = os.environ.get("ZOO", "").split() or [*ZOO, LORA]
LAYOUTS = {"zero1": 1, "zero3": 2}
# Their micro-batches use different layers, which stages 2 and 3 refuse.
BRANCHING = ["switch_transformers", "m2m_100", "wav2vec2"]
PAGE = ROOT / "docs" / "models.md"


def recipe_of(architecture, model, data, run, deepspeed, lr=1e-3, **keys):
    return ZooRecipe(
        task="tests.support.zoo_task",
        architecture=architecture,
        model=str(model),
        **keys,
        data={"train": data / "train", "workers": 0},
        train={"steps": 10, "global_batch": 8, "micro_batch": 4},
        # A gradient that is zero but for rounding would move by the whole rate under a tiny eps.
        optim={"lr": lr, "schedule": "constant", "weight_decay": 0.1, "clip": 1.0, "eps": 1e-5},
        deepspeed=deepspeed,
        run={"dir": run},
        log={"tensorboard": False},
    )


def plain_run(recipe):
    """The model after a plain loop that starts from `from_pretrained`, and its losses."""
    run = Run(recipe)
    engine = ZooEngine(recipe, run.assets)
    model = ZOO[recipe.architecture].kind.from_pretrained(recipe.model, dtype=torch.float32).train()
    with torch.device("meta"):
        as_written = ZOO[recipe.architecture].kind.from_config(model.config)
    for name, parameter in model.named_parameters():
        # from_pretrained thaws what the model's own code froze, such as a fixed table of positions.
        parameter.requires_grad_(as_written.get_parameter(name).requires_grad)
    if recipe.lora:
        model = with_lora(model)
        drawn = first_model(engine).whole().state_dict()
        model.load_state_dict({name: drawn[name] for name in drawn if "lora_A" in name}, strict=False)
    losses = train_plainly(engine, model, Mixture(recipe, run.train), DEVICE).losses
    return model, list(losses.values())


def gap(found, expected):
    return float(np.max(np.abs(np.array(found) - expected) / np.abs(expected)))


@pytest.fixture(scope="module")
def saved_models(tmp_path_factory):
    """A folder with a tiny model of each architecture."""
    folder = tmp_path_factory.mktemp("models")
    transformers.logging.disable_progress_bar()
    for name in CHOSEN:
        architecture = name.split()[0]
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(architecture, **ZOO[architecture].sizes)
        ZOO[architecture].kind.from_config(config).save_pretrained(folder / name)
    return folder


@pytest.fixture(scope="module")
def results(saved_models, shapes, tmp_path_factory):
    """For each model and layout, the largest relative gap in the losses, or the refusal."""
    folder = tmp_path_factory.mktemp("zoo")
    recipes = {}
    for name in CHOSEN:
        for preset in LAYOUTS:
            run = folder / preset / name
            recipes[name, preset] = recipe_of(
                name.split()[0], saved_models / name, shapes, run, preset, lora=name == LORA
            )

    errors = {}
    for preset, ranks in LAYOUTS.items():
        reports = train_all(ranks, [recipes[name, preset] for name in CHOSEN])
        errors |= {(name, preset): report["error"] for name, report in zip(CHOSEN, reports, strict=True)}

    found = {}
    for name in CHOSEN:
        model, expected = plain_run(recipes[name, "zero1"])
        found[name] = {
            "modules": [module for module, _ in model.named_modules() if module],
            **{
                preset: errors[name, preset] or gap(curve(recipes[name, preset].run.dir), expected)
                for preset in LAYOUTS
            },
        }
        print(name, {preset: found[name][preset] for preset in LAYOUTS})
    return found


def named_module(refusal, modules):
    words = {word.removesuffix(".weight") for word in re.findall(r"[\w.]*\w", refusal)}
    return max((module for module in modules if module in words), key=len, default=None)


@pytest.mark.parametrize("name", CHOSEN)
def test_a_model_matches_the_plain_loop_or_is_refused_by_name(results, name):
    for preset in LAYOUTS:
        result = results[name][preset]
        if isinstance(result, str):
            assert named_module(result, results[name]["modules"]), result
        else:
            assert result <= TOLERANCE


def test_nine_in_ten_work_and_the_docs_show_which(results):
    """Set WRITE_DOCS=1 to bring the table up to date."""

    def cell(result, modules):
        return f"refused, naming `{named_module(result, modules)}`" if isinstance(result, str) else "matches"

    rows = ["| Model | Field | ZeRO-1, one rank | ZeRO-3, two ranks |", "|---|---|---|---|"]
    for name, result in results.items():
        cells = [cell(result[preset], result["modules"]) for preset in LAYOUTS]
        rows.append(f"| {' | '.join([name, ZOO[name.split()[0]].field, *cells])} |")
    table = "\n".join(rows) + "\n"
    assert table.count("matches | matches") >= max(27, 0.9 * len(results))
    if os.environ.get("WRITE_DOCS"):
        PAGE.write_text(re.sub(r"\| Model \| Field .*\n(\|.*\n)*", table, PAGE.read_text()))
    assert table in PAGE.read_text()


@pytest.fixture(scope="module", params=["fp32", "bf16"])
def exact_runs(request, saved_models, shapes, tmp_path_factory):
    """The precision, the folder and the refusals of exact runs: one on one rank, and one that moves."""
    folder = tmp_path_factory.mktemp("exact-zoo")

    def exact(name, run, preset, stop_after=None):
        keys = {"lora": name == LORA, "precision": request.param}
        recipe = recipe_of(name.split()[0], saved_models / name, shapes, folder / name / run, preset, **keys)
        return changed(
            recipe,
            data={"val": shapes / "val"},
            train={"steps": 4, "global_batch": 12},
            eval={"every": 2},
            run={"deterministic": True, "stop_after": stop_after},
        )

    reports = train_all(1, [exact(name, "still", "zero1") for name in CHOSEN])
    refusals = {name: report["error"] for name, report in zip(CHOSEN, reports, strict=True)}
    names = [name for name in CHOSEN if not refusals[name]]
    train(2, [exact(name, "moved", "zero1" if name in BRANCHING else "zero3", 2) for name in names])
    train(3, [exact(name, "moved", "zero0" if name in BRANCHING else "zero2") for name in names])
    return request.param, folder, refusals


@pytest.mark.parametrize("name", CHOSEN)
def test_an_exact_run_keeps_its_bits(exact_runs, name):
    precision, folder, refusals = exact_runs
    if (name, precision) == ("switch_transformers", "bf16"):
        assert re.search(r"converts its parameter \S+router\.classifier", refusals[name])
        return
    assert refusals[name] is None
    assert_same_bits(folder / name / "moved", folder / name / "still")


@pytest.mark.parametrize(
    ("architecture", "name"),
    [("resnet", "microsoft/resnet-50"), ("llama", "HuggingFaceTB/SmolLM2-135M-Instruct")],
)
def test_a_real_model_matches_the_plain_loop_and_its_export_opens(architecture, name, shapes, tmp_path):
    # At 32 pixels, ResNet-50's last BatchNorms see four values. Two plain loops that differ only in
    # AdamW's rounding are then 2e-3 apart after five steps.
    keys = {"lr": 1e-6, "enlarge": 4} if architecture == "resnet" else {"lr": 1e-5}
    recipe = recipe_of(architecture, name, shapes, tmp_path / "run", "zero3", **keys)
    train(2, [recipe])
    model, expected = plain_run(recipe)
    print(name, gap(curve(recipe.run.dir), expected))
    assert gap(curve(recipe.run.dir), expected) <= TOLERANCE

    export(SavedModel.find(tmp_path / "run"), tmp_path / "export", ExportOptions())
    opened = ZOO[architecture].kind.from_pretrained(tmp_path / "export")
    inputs = ZOO[architecture].inputs(np.random.default_rng(0), 2)
    with torch.no_grad():
        torch.testing.assert_close(
            opened(**inputs).logits, model.cpu().eval()(**inputs).logits, rtol=1e-3, atol=1e-3
        )
    processor = transformers.AutoTokenizer.from_pretrained if architecture == "llama" else None
    assert (tmp_path / "export" / "preprocessor_config.json").exists() or processor(
        tmp_path / "export"
    ).chat_template
