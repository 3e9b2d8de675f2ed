"""The export of a transformers model opens with from_pretrained, and still opens in ds-train."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers

import ds_train
from ds_train import pretrained
from ds_train.checkpoint.saved import SavedModel
from ds_train.config import Recipe
from ds_train.task import Engine, Outcome
from tests.support.many_runs import train
from tests.support.other_writers import ds_ckpt
from tests.support.saved_runs import RELEASED

KIND = transformers.AutoModelForCausalLM
WRAPPERS = {"plain": "", "wrapped": "inner.", "with-head": "inner.", "tied-by-hand": ""}


class LanguageRecipe(Recipe):
    model: str
    variant: str


class Wrapper(torch.nn.Module):
    def __init__(self, inner, has_head):
        super().__init__()
        self.inner = inner
        self.head = torch.nn.Linear(16, 16) if has_head else torch.nn.Identity()

    def forward(self, tokens):
        output = self.inner(tokens)
        output.logits = self.head(output.logits)
        return output


class Language(Engine):
    @classmethod
    def write_assets(cls, recipe, origins, folder):
        pretrained.write_config("model", recipe.model, folder)

    def build_model(self):
        model = pretrained.blank_model(KIND, self.assets)
        if self.recipe.variant == "tied-by-hand":
            model.model.layers[0].mlp.up_proj.weight = model.model.layers[0].mlp.gate_proj.weight
        if WRAPPERS[self.recipe.variant]:
            return Wrapper(model, has_head=self.recipe.variant == "with-head")
        return model

    def prepare(self, sample, rng, context):
        return torch.tensor(rng.integers(0, 16, 6))

    def collate(self, examples, rng, context):
        return {"tokens": torch.stack(examples)}

    def weights(self, context):
        return {"next": 1.0}

    def counts(self, batch):
        return {"next": batch["tokens"][:, 1:].numel()}

    def losses(self, model, batch):
        logits = model(batch["tokens"]).logits[:, :-1].float()
        total = torch.nn.functional.cross_entropy(logits.mT, batch["tokens"][:, 1:], reduction="sum")
        return Outcome({"next": total})


RECIPE, ENGINE = LanguageRecipe, Language


def save_language_model(folder):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=16, tie_word_embeddings=True, **sizes)
    model = transformers.LlamaForCausalLM(config).to(torch.bfloat16)
    model.generation_config.max_new_tokens = 5
    model.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({"?": 0, "red": 1, "ball": 2}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("language")
    save_language_model(folder / "model")
    shared = {
        "task": "tests.integration.checkpoint.test_transformers_export",
        "model": str(folder / "model"),
        "data": {"train": str(RELEASED / "packed" / "train"), "workers": 0},
        "train": {"steps": 1, "global_batch": 4, "micro_batch": 2},
        "optim": {"lr": 0.01},
        "log": {"tensorboard": False},
        "deepspeed": "zero3",
    }
    train(1, [LanguageRecipe(**shared, variant=name, run={"dir": folder / name}) for name in WRAPPERS])
    return folder


def assert_from_pretrained_loads(export, run, dtype=torch.float32):
    model, report = KIND.from_pretrained(export, output_loading_info=True)
    trained = ds_train.load(run).model.state_dict()
    expected = {name.removeprefix(WRAPPERS[run.name]): one.to(dtype) for name, one in trained.items()}
    assert not any(report.values())
    torch.testing.assert_close(dict(model.state_dict()), expected, rtol=0, atol=0)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    return model


@pytest.mark.parametrize("variant", ["plain", "wrapped", "tied-by-hand"])
def test_from_pretrained_and_ds_train_both_open_it(runs, tmp_path, variant):
    ds_ckpt("export", runs / variant, tmp_path)
    model = assert_from_pretrained_loads(tmp_path, runs / variant)
    assert model.generation_config.max_new_tokens == 5
    assert transformers.AutoTokenizer.from_pretrained(tmp_path)("red ball").input_ids == [1, 2]
    assert "lm_head.weight" not in load_file(tmp_path / "model.safetensors")
    assert ds_ckpt("diff", runs / variant, tmp_path) == ds_ckpt("verify", tmp_path) == 0
    ours = [ds_train.load(path).model.state_dict() for path in (tmp_path, runs / variant)]
    torch.testing.assert_close(*ours, rtol=0, atol=0)


def test_an_export_converts_to_another_type_in_shards(runs, tmp_path):
    ds_ckpt("export", runs / "wrapped", tmp_path / "whole", "--strip-prefix", "inner")
    ds_ckpt("export", tmp_path / "whole", tmp_path / "half", "--dtype", "fp16", "--shard-mb", 0.001)
    assert json.loads((tmp_path / "half" / "config.json").read_text())["dtype"] == "float16"
    assert_from_pretrained_loads(tmp_path / "half", runs / "wrapped", torch.float16)


@pytest.mark.parametrize(
    ("variant", "options"),
    [("with-head", []), ("plain", ["--exclude", "model.norm"]), ("plain", ["--strip-prefix", "model"])],
)
def test_what_is_not_the_whole_transformers_model_gets_no_config(runs, tmp_path, variant, options):
    ds_ckpt("export", runs / variant, tmp_path, *options)
    assert not (tmp_path / "config.json").exists()
    assert any(name.endswith("lm_head.weight") for name in load_file(tmp_path / "model.safetensors"))


def test_a_single_file_has_every_name_of_the_state_dict(runs, tmp_path):
    ds_ckpt("export", runs / "wrapped", tmp_path / "all.safetensors")
    assert (
        load_file(tmp_path / "all.safetensors").keys() == SavedModel.find(runs / "wrapped").weights().keys()
    )
