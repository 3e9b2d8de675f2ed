"""Which parameters train with `lora.rank` and `train.freeze`, their first values, and merging."""

import peft
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from data_tools.errors import UserError
from ds_train.checkpoint import adapters
from ds_train.config import Recipe
from ds_train.modeling.assets import write_assets
from ds_train.modeling.building import build
from ds_train.modeling.first_weights import first_model
from ds_train.modeling.lora import parameter_group_of
from ds_train.recipe.loading import load_recipe, run_identity
from ds_train.run.recipe_changes import changes
from ds_train.task import Engine, ParameterGroup, WeightFile
from ds_train.tensors.stored import in_memory


class Doubled(nn.Linear):
    def forward(self, inputs):
        return 2 * super().forward(inputs)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.tower = nn.Linear(8, 8).requires_grad_(False)
        self.body = nn.TransformerEncoderLayer(8, 2, 12, dropout=0, batch_first=True)
        self.doubled = Doubled(8, 8)
        self.first = self.again = nn.Linear(8, 8)
        self.read = nn.Linear(8, 8)
        self.head = nn.Linear(8, 3)

    def forward(self, inputs):
        hidden = self.again(self.first(self.doubled(self.body(self.tower(inputs)))))
        return self.head(hidden @ self.read.weight)


def engine_of(folder, model=Network, freeze=(), methods=None, kind=Recipe, **keys):
    train = {"steps": 1, "global_batch": 1, "micro_batch": 1, "freeze": freeze}
    recipe = kind(task="any", train=train, optim={"lr": 1}, run={"dir": folder, "seed": 7}, **keys)
    unused = dict.fromkeys(("prepare", "collate", "weights", "counts", "losses"))
    engine_type = type("Task", (Engine,), {**unused, "build_model": lambda _: model(), **(methods or {})})
    write_assets(engine_type, recipe, [], folder)
    return engine_type(recipe, folder)


def trained_in(model):
    """The layers with an adapter, and the modules that train in full."""
    names = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    adapted = {name.removesuffix(adapters.LORA_A) for name in names if name.endswith(adapters.LORA_A)}
    return adapted, {name.rpartition(".")[0] for name in names if not adapters.is_adapter(name)}


@pytest.mark.parametrize(
    ("lora", "freeze", "adapted", "in_full"),
    [
        ({}, (), {"body.linear1", "body.linear2", "first", "read", "head"}, set()),
        ({"targets": ["linear1", "h*"]}, (), {"body.linear1", "head"}, set()),
        ({"train": ["head", "norm1"]}, ["again", "linear*"], {"read"}, {"head", "body.norm1"}),
    ],
)
def test_what_trains(tmp_path, lora, freeze, adapted, in_full):
    engine = engine_of(tmp_path, freeze=freeze, lora={"rank": 2, **lora})
    assert trained_in(first_model(engine).module) == trained_in(build(engine).module) == (adapted, in_full)


def test_freezing_needs_no_lora(tmp_path):
    model = build(engine_of(tmp_path, freeze=["body", "*.bias", "first"])).module
    assert trained_in(model) == (set(), {"doubled", "read", "head"})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"lora": {"rank": 2, "targets": "linaer1"}}, "lora.targets: 'linaer1' .* did you mean 'linear1'"),
        ({"lora": {"rank": 2, "targets": "tower"}}, "lora.targets: 'tower' matches no plain linear layer"),
        ({"lora": {"rank": 2, "targets": "doubled"}}, "lora.targets: 'doubled' matches no plain linear"),
        ({"lora": {"rank": 2, "train": "tail"}}, "lora.train: 'tail' matches no parameter"),
        ({"lora": {"rank": 2}, "model": lambda: nn.Conv1d(1, 1, 1)}, "the model has no plain linear layer"),
        ({"freeze": "tail"}, "train.freeze: 'tail' matches no parameter"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(tmp_path, keys, message):
    with pytest.raises(UserError, match=message):
        build(engine_of(tmp_path, **keys))


def test_a_lora_key_needs_a_rank():
    with pytest.raises(UserError, match=r"lora\.alpha would do nothing"):
        load_recipe("polygon/tiny", ["lora.alpha=4"])


def test_a_checkpoint_from_before_these_keys_resumes_only_without_them():
    now = run_identity(load_recipe("polygon/tiny", []))
    saved = {key: value for key, value in now.items() if not key.startswith(("lora.", "train.freeze"))}
    assert changes(saved, now) == {}
    assert changes(saved, now | {"lora.rank": 2}) == {"lora.rank": (0, 2)}


def test_a_task_keeps_a_lora_key_of_its_own(tmp_path):
    class OwnRecipe(Recipe):
        lora: bool = True

    engine = engine_of(tmp_path, kind=OwnRecipe)
    assert list(engine.recipe.ignored_keys())
    assert build(engine).module.state_dict().keys() == Network().state_dict().keys()


def test_first_values_are_those_of_seeded_peft(tmp_path):
    torch.manual_seed(7)
    expected = Network()
    torch.manual_seed(7)
    peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["linear1", "head"]), expected)
    found = first_model(engine_of(tmp_path, lora={"rank": 2, "targets": ["linear1", "head"]})).whole()
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_large_adapters_are_deferred_and_still_get_their_values(tmp_path):
    engine = engine_of(tmp_path, lambda: nn.Sequential(nn.Linear(1024, 1024)), lora={"rank": 256})
    state = first_model(engine).whole().state_dict()
    assert state[f"0{adapters.LORA_A}"].std() == pytest.approx((3 * 1024) ** -0.5, rel=0.01)
    assert not state[f"0{adapters.LORA_B}"].any()


def test_the_task_sees_its_own_names_and_its_new_head_trains_also_on_resuming(tmp_path):
    file = tmp_path / "body.safetensors"
    stored = {name: value.clone() for name, value in Network().state_dict().items() if "head" not in name}
    save_file(stored, file)
    initialized = []
    methods = {
        "pretrained": lambda _: [WeightFile("body", file, None, lambda tensors: tensors)],
        "initialize": lambda _, name, *rest: initialized.append(name),
        "parameter_group": lambda _, name: ParameterGroup(name),
    }
    engine = engine_of(tmp_path, methods=methods, lora={"rank": 2})
    model = first_model(engine).whole()
    assert initialized == ["head.weight", "head.bias"]
    assert torch.equal(model.read.base_layer.weight, stored["read.weight"])
    assert parameter_group_of(engine)(f"read{adapters.LORA_B}").name == "read.weight"
    file.unlink()
    expected = {"body.linear1", "body.linear2", "first", "read"}, {"head"}
    assert trained_in(model) == trained_in(build(engine).module) == expected


def test_merging_keeps_the_outputs_of_a_model_that_reads_its_layers_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(adapters, "CHUNK", 5)  # So that chunks start and end inside rows.
    model = first_model(engine_of(tmp_path, lora={"rank": 2, "alpha": 3})).whole()
    for name, parameter in model.named_parameters():
        if name.endswith(adapters.LORA_B):
            nn.init.normal_(parameter)
    stored = {name: in_memory(value.numpy()) for name, value in model.state_dict().items()}
    merged = adapters.merge(stored, adapters.SavedLora(2, 3, 0, adapters.LoraFacts()))
    plain = Network()
    plain.load_state_dict({name: torch.from_numpy(tensor.whole()) for name, tensor in merged.items()})
    inputs = torch.randn(2, 4, 8)
    torch.testing.assert_close(model(inputs), plain(inputs))
    with torch.no_grad():  # torch's encoder layer now takes a path that calls none of its layers.
        torch.testing.assert_close(model.eval()(inputs), plain.eval()(inputs))
