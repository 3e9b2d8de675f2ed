"""LoRA runs agree on any layout, and their exports give the trained logits in transformers and peft."""

import json
import subprocess
import sys

import peft
import pytest
import torch
import transformers

import ds_train
from data_tools.errors import UserError
from ds_train import pretrained
from ds_train.checkpoint.saved import SavedModel
from ds_train.distributed.ranks import Ranks
from ds_train.inference import evaluate_saved
from ds_train.modeling.first_weights import first_model
from ds_train.recipe.loading import run_identity
from ds_train.run import branch
from tests.integration.checkpoint.test_transformers_export import (
    KIND,
    Language,
    LanguageRecipe,
    save_language_model,
)
from tests.support.helpers import DEVICE, SMALL_OF, curve
from tests.support.many_runs import TWENTY_STEPS, TaskRuns, train
from tests.support.other_writers import ds_ckpt
from tests.support.saved_runs import RELEASED

TOKENS = torch.arange(12).view(2, 6)
LORA = {"rank": 2, "alpha": 3, "dropout": 0.1, "train": ["model.norm", "embed_tokens"]}


class PretrainedLanguage(Language):
    def pretrained(self):
        return [pretrained.weights_for(KIND, "model", self.recipe.model, self.assets)]


RECIPE, ENGINE = LanguageRecipe, PretrainedLanguage


def recipe_of(folder, name, model="llama", stop_after=None, recompute=False, **changes):
    keys = {
        "task": __name__,
        "model": str(folder / model),
        "variant": "wrapped",
        "lora": LORA,
        "data": {"train": str(RELEASED / "packed" / "train"), "workers": 0},
        "train": {"steps": 3, "global_batch": 4, "micro_batch": 2, "checkpoint_activations": recompute},
        "optim": {"lr": 0.05, "eps": 1e-5},
        "log": {"tensorboard": False},
        "run": {"dir": folder / name, "stop_after": stop_after},
    }
    return LanguageRecipe(**keys | changes)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    save_language_model(folder / "llama")
    sizes = {"vocab_size": 16, "n_embd": 8, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).save_pretrained(folder / "gpt2")
    zero3 = {"deepspeed": "zero3", "recompute": True}
    recipes = [
        recipe_of(folder, "whole"),
        recipe_of(folder, "resumed", stop_after=2, **zero3),
        recipe_of(folder, "resumed", deepspeed="zero2"),
        recipe_of(folder, "bf16", precision="bf16", lora={"rank": 2, "targets": "v_proj"}, **zero3),
        recipe_of(folder, "transposed", "gpt2", variant="plain", lora={"rank": 2, "targets": "attn.c_proj"}),
        recipe_of(folder, "muon", optim={"lr": 0.05, "name": "muon", "ema": 0.5}),
    ]
    train(2, recipes)
    return folder


def logits(model):
    with torch.no_grad():
        return model(TOKENS).logits


def test_a_run_at_zero3_resumes_at_zero2_as_the_same_run(runs):
    assert curve(runs / "resumed") == pytest.approx(curve(runs / "whole"), rel=1e-5)
    torch.testing.assert_close(*(logits(ds_train.load(runs / run).model) for run in ("resumed", "whole")))


@pytest.mark.parametrize(("run", "base"), [("resumed", "llama"), ("bf16", "llama"), ("transposed", "gpt2")])
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_both_exports_give_the_trained_logits(runs, tmp_path, run, base):
    trained = logits(ds_train.load(runs / run).model)
    untrained = KIND.from_pretrained(runs / base, dtype=torch.float32)
    assert (logits(untrained) - trained).abs().max() > 1e-3

    ds_ckpt("export", runs / run, tmp_path / "merged")
    merged, report = KIND.from_pretrained(tmp_path / "merged", output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(logits(merged), trained)
    loaded = ds_train.load(tmp_path / "merged")
    assert loaded.recipe.lora.rank == 0
    torch.testing.assert_close(logits(loaded.model), trained)

    ds_ckpt("export", runs / run, tmp_path / "adapter", "--adapter")
    assert ds_ckpt("verify", tmp_path / "adapter") == 0
    config = json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(runs / base)
    torch.testing.assert_close(
        logits(peft.PeftModel.from_pretrained(untrained, tmp_path / "adapter")), trained
    )


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_both_exports_give_the_moving_average(runs, tmp_path):
    ds_ckpt("export", runs / "muon", tmp_path / "merged", "--ema")
    ds_ckpt("export", runs / "muon", tmp_path / "adapter", "--adapter", "--ema")
    averaged = logits(KIND.from_pretrained(tmp_path / "merged"))
    base = KIND.from_pretrained(runs / "llama", dtype=torch.float32)
    for other in (base, ds_train.load(runs / "muon").model):
        assert (logits(other) - averaged).abs().max() > 1e-3
    torch.testing.assert_close(logits(peft.PeftModel.from_pretrained(base, tmp_path / "adapter")), averaged)


def test_an_adapter_export_has_the_tokenizer_and_replaces_only_an_export(runs, tmp_path):
    ds_ckpt("export", runs / "whole", tmp_path)
    (tmp_path / "mine.txt").touch()
    with pytest.raises(UserError, match="--overwrite"):
        ds_ckpt("export", runs / "whole", tmp_path, "--adapter")
    with pytest.raises(UserError, match="has no adapters"):
        ds_ckpt("export", tmp_path, runs / "unused", "--adapter")
    ds_ckpt("export", runs / "whole", tmp_path, "--adapter", "--overwrite")
    names = {path.name for path in tmp_path.iterdir()}
    assert "mine.txt" in names and not names & {"config.json", "model.safetensors", "recipe.yaml"}
    assert transformers.AutoTokenizer.from_pretrained(tmp_path)("red ball").input_ids == [1, 2]
    with pytest.raises(UserError, match="holds only adapters"):
        ds_train.load(tmp_path)


@pytest.mark.parametrize("lora", [{}, {"rank": 3}])
def test_a_new_run_starts_from_what_a_lora_run_has_learnt(runs, lora):
    recipe = recipe_of(runs, "unused", init={"weights": runs / "whole"}, lora=lora)
    model = first_model(ENGINE(recipe, SavedModel.find(runs / "whole").assets)).whole().eval()
    torch.testing.assert_close(logits(model), logits(ds_train.load(runs / "whole").model))


def test_a_branch_cannot_drop_a_trained_module_from_the_adapter(runs):
    recipe = recipe_of(runs, "unused", lora=LORA | {"train": "model.norm"})
    with pytest.raises(UserError, match=r"trains the same modules(.|\n)*lora\.train"):
        branch.first_state(SavedModel.find(runs / "whole"), recipe, run_identity(recipe))


def test_exporting_needs_no_torch(runs, tmp_path):
    program = (
        "import sys; sys.modules['torch'] = None; from ds_train.commands.ds_ckpt import app;"
        "run, out = sys.argv[1:];"
        "app(['export', run, out + '/merged'], standalone_mode=False);"
        "app(['export', run, out + '/adapter', '--adapter'])"
    )
    subprocess.run([sys.executable, "-c", program, runs / "resumed", tmp_path], check=True)
    assert (tmp_path / "adapter" / "adapter_model.safetensors").is_file()


@pytest.mark.full
@pytest.mark.parametrize("task", ["polygon", "video-text"])
def test_a_built_in_task_trains_with_lora_on_any_layout(task, data_of, tmp_path):
    settings = [*SMALL_OF[task], *data_of(task), *TWENTY_STEPS, "data.workers=0", "lora.rank=2"]
    runs = TaskRuns(f"{task}/tiny", settings, tmp_path)
    zero3 = ["deepspeed=zero3", "train.checkpoint_activations=true"]
    train(
        2,
        [
            runs.recipe(runs.reference),
            runs.recipe(tmp_path / "zero3", *zero3),
            runs.recipe(tmp_path / "bf16", *zero3, "precision=bf16", "run.stop_after=2"),
        ],
    )
    runs.check(tmp_path / "zero3")
    ds_ckpt("export", tmp_path / "zero3", tmp_path / "merged")
    scores = evaluate_saved(SavedModel.find(tmp_path / "merged"), [], Ranks(device=DEVICE))
    assert scores["val"]["loss"] == pytest.approx(curve(tmp_path / "zero3", "eval/val/loss")[-1], rel=1e-4)
