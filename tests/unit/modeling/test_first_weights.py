"""Where a new run's first values come from: the model's own code, or files under any wrapper."""

import copy
import json
import random
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

from data_tools.errors import UserError
from ds_train import pretrained
from ds_train.config import Recipe
from ds_train.modeling.assets import write_assets
from ds_train.modeling.building import make_engine
from ds_train.modeling.first_weights import first_model
from ds_train.task import Engine, WeightFile

CAUSAL = transformers.AutoModelForCausalLM


def engine_of(build, folder, seed=0, init=None, **methods):
    settings = {"train": {"steps": 1, "global_batch": 1, "micro_batch": 1}, "optim": {"lr": 1}}
    recipe = Recipe(task="any", run={"dir": folder, "seed": seed}, init=init or {}, **settings)
    unused = dict.fromkeys(["prepare", "collate", "weights", "counts", "losses"])
    kind = type("Task", (Engine,), {**unused, "build_model": build, **methods})
    assets = Path(tempfile.mkdtemp(dir=folder))
    write_assets(kind, recipe, [], assets)
    return make_engine(kind, recipe, assets)


def state_of(engine):
    return first_model(engine).whole().state_dict()


def assert_equal(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.rates = [rate.item() for rate in torch.linspace(0, 0.1, 3)]
        self.table = nn.Embedding(5, 4)
        self.layer = nn.Linear(4, 4)
        self.gate = nn.Parameter(torch.zeros(4, 4))
        self.scale = nn.Parameter(torch.tensor(2.659))
        self.register_buffer("drawn", torch.randn(4) + np.random.rand() + random.random())
        nn.init.eye_(self.layer.weight)


def test_first_values_are_those_of_seeded_plain_pytorch(tmp_path):
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(7)
    expected = Gated().state_dict()
    state = torch.get_rng_state()
    assert_equal(state_of(engine_of(lambda _: Gated(), tmp_path, seed=7)), expected)
    assert torch.equal(state, torch.get_rng_state())
    assert not torch.equal(state_of(engine_of(lambda _: Gated(), tmp_path))["drawn"], expected["drawn"])


def test_an_engines_own_draws_follow_the_seed(tmp_path):
    def construct(self, recipe, assets):
        self.recipe, self.drawn = recipe, (torch.rand(()).item(), (assets / "drawn").read_text())

    def write(cls, recipe, origins, folder):
        (folder / "drawn").write_text(str(np.random.rand()))

    def draws(seed):
        engine = engine_of(
            lambda _: Gated(), tmp_path, seed, __init__=construct, write_assets=classmethod(write)
        )
        return engine.drawn

    assert draws(0) == draws(0) and not set(draws(0)) & set(draws(1))


def test_initialize_changes_only_what_it_names_and_empty_parameters_are_filled(tmp_path):
    def build(_):
        model = Gated()
        model.unset = nn.Parameter(torch.empty(64, 64))
        return model

    def initialize(self, name, tensor, generator):
        if name == "scale":
            tensor.neg_()

    state = state_of(engine_of(build, tmp_path, initialize=initialize))
    assert state["scale"] == -2.659 and torch.equal(state["layer.weight"], torch.eye(4))
    assert state["unset"].std() == pytest.approx(0.02, rel=0.1)


@pytest.mark.parametrize(
    ("in_file", "wrap"),
    [
        ("module._orig_mod.", lambda model: model),
        ("", lambda model: nn.ModuleDict({"backbone": model})),
        ("student.", lambda model: nn.ModuleDict({"_orig_mod": model})),
    ],
)
def test_init_weights_load_under_wrappers_and_a_grown_table_keeps_its_rows(tmp_path, in_file, wrap):
    stored = {name: torch.rand_like(tensor) for name, tensor in Gated().state_dict().items()}
    stored["table.weight"] = stored["table.weight"][:3]
    save_file({in_file + name: tensor for name, tensor in stored.items()}, tmp_path / "w.safetensors")
    engine = engine_of(lambda _: wrap(Gated()), tmp_path, init={"weights": tmp_path / "w.safetensors"})
    found = dict(zip(stored, state_of(engine).values(), strict=True))
    assert found["table.weight"].shape == (5, 4)
    assert_equal(found | {"table.weight": found["table.weight"][:3]}, stored)


def test_a_file_that_supplies_nothing_and_a_misspelt_pattern_are_refused(tmp_path):
    save_file({"other.weight": torch.ones(2)}, tmp_path / "w.safetensors")
    files = [WeightFile("weights", tmp_path / "w.safetensors", None, dict)]
    with pytest.raises(UserError, match=r"none of its tensors.*other\.weight"):
        first_model(engine_of(lambda _: Gated(), tmp_path, pretrained=lambda _: files))
    with pytest.raises(UserError, match=r"no tensor matches 'tabel'.*table"):
        first_model(engine_of(lambda _: Gated(), tmp_path, init={"replace": "tabel"}))


@pytest.fixture(scope="module", params=["llama", "mixtral"])
def folder(request, tmp_path_factory):
    """A bf16 model with deferred tables. Mixtral's file has a tensor for each expert, and its module one."""
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 8}
    is_llama = request.param == "llama"
    sizes |= {} if is_llama else {"intermediate_size": 1024, "num_local_experts": 4}
    config = transformers.AutoConfig.for_model(
        request.param, vocab_size=4096, tie_word_embeddings=is_llama, **sizes
    )
    folder = tmp_path_factory.mktemp(request.param)
    CAUSAL.from_config(config).bfloat16().save_pretrained(folder, max_shard_size="10GB")
    (folder / "tokenizer_config.json").write_text("{}")
    return folder


def language(folder, tmp_path, change=lambda model: model, kind=CAUSAL, init=None, **settings):
    def write(cls, recipe, origins, assets):
        pretrained.write_config("model", str(folder), assets, **settings)

    return engine_of(
        lambda self: change(pretrained.blank_model(kind, self.assets)),
        tmp_path,
        init=init,
        write_assets=classmethod(write),
        pretrained=lambda self: [pretrained.weights_for(kind, "model", str(folder), self.assets)],
    )


def plain(folder):
    return CAUSAL.from_pretrained(folder, dtype=torch.float32)


def rewritten(folder, tmp_path, change):
    (tmp_path / "config.json").write_text((folder / "config.json").read_text())
    save_file(change(load_file(folder / "model.safetensors")), tmp_path / "model.safetensors")
    return tmp_path


def test_pretrained_weights_are_those_of_from_pretrained(folder, tmp_path):
    compiled = rewritten(folder, tmp_path, lambda all: {f"_orig_mod.{name}": all[name] for name in all})
    for source in (folder, compiled):
        first = first_model(language(source, tmp_path))
        assert_equal(first.whole().state_dict(), plain(folder).state_dict())
        count = len(list(first.module.parameters()))
        assert first.summary == f"{count} tensors from {source / 'model.safetensors'}"


def test_build_model_may_call_from_pretrained_itself(folder, tmp_path):
    def build(_):
        return transformers.AutoModelForSequenceClassification.from_pretrained(
            folder, num_labels=4096, dtype=torch.float32
        )

    found = state_of(engine_of(build, tmp_path))
    assert found.pop("score.weight").std() == pytest.approx(0.02, rel=0.05)
    assert_equal(found, {name: plain(folder).state_dict()[name] for name in found})


def test_the_assets_describe_a_transformers_model_unless_it_was_changed(folder, tmp_path):
    def grow(model):
        model.resize_token_embeddings(4100, mean_resizing=False)
        return nn.ModuleDict({"inner": model})

    assets = language(folder, tmp_path, grow).assets
    described = json.loads((assets / "transformers.json").read_text())
    assert (described["prefix"], described["config"]["vocab_size"]) == ("inner.", 4100)
    assert (assets / "tokenizer_config.json").exists() and (assets / "generation_config.json").exists()
    with_head = language(folder, tmp_path, lambda model: nn.Sequential(model, nn.Linear(2, 2)))
    assert not (with_head.assets / "transformers.json").exists()


def test_adapters_and_copies_are_made_from_the_pretrained_values(folder, tmp_path):
    import peft

    def adapt(model):
        settings = peft.LoraConfig(r=2, target_modules=["q_proj"], use_dora=True, modules_to_save=["norm"])
        return nn.ModuleDict(
            {"teacher": copy.deepcopy(model), "student": peft.get_peft_model(model, settings)}
        )

    found, expected = state_of(language(folder, tmp_path, adapt)), adapt(plain(folder)).state_dict()
    drawn = {name: found[name] for name in found if "lora_A" in name}
    assert drawn and all(tensor.std() > 0.01 for tensor in drawn.values())
    assert_equal(found, expected | drawn)


@pytest.mark.parametrize("way", ["config", "resize"])
def test_a_grown_vocabulary_keeps_its_old_rows(folder, tmp_path, way):
    def resize(model):
        model.resize_token_embeddings(4100)
        return model

    engine = language(folder, tmp_path, **({"change": resize} if way == "resize" else {"vocab_size": 4100}))
    found, expected = state_of(engine), plain(folder).state_dict()
    assert len(found["lm_head.weight"]) == 4100 and found["lm_head.weight"].isfinite().all()
    assert_equal({name: found[name][: len(expected[name])] for name in found}, expected)


def test_only_a_new_head_or_a_named_tensor_starts_afresh(folder, tmp_path):
    classifier = first_model(language(folder, tmp_path, kind=transformers.AutoModelForSequenceClassification))
    assert classifier.summary.endswith("1 from the task's own code (score.weight)")

    name = "model.layers.0.self_attn.q_proj.weight"
    cut = rewritten(folder, tmp_path, lambda all: {key: all[key] for key in all if key != name})
    with pytest.raises(UserError, match=rf"{name}: missing from the file"):
        first_model(language(cut, tmp_path))
    with pytest.raises(UserError, match=r"embed_tokens.weight: \[4096, 64\] in the file"):
        first_model(language(folder, tmp_path, vocab_size=100))

    expected = plain(folder).state_dict()
    for source in (cut, folder):
        found = state_of(language(source, tmp_path, init={"replace": "*.q_proj"}))
        assert found[name].std() == pytest.approx(0.02, rel=0.1) and not found[name].equal(expected[name])
        assert_equal(found, expected | {name: found[name]})
