"""What the core does to a model by itself, without DeepSpeed."""

import copy

import pytest
import torch
import transformers
from torch import nn

from data_tools.errors import UserError
from ds_train.config import Optim
from ds_train.modeling.blocks import cache_configs, caches_off, find_blocks, recompute_blocks
from ds_train.modeling.extra_state import load_extra_state, save_extra_state_as_tensors
from ds_train.modeling.modes import evaluation_mode, start_training
from ds_train.modeling.precision import place_model
from ds_train.modeling.refusals import check_model
from ds_train.recipe.schedule import learning_rate
from ds_train.task import ParameterGroup
from ds_train.tensors.stored import in_memory
from ds_train.zero.groups import group_parameters
from ds_train.zero.tuning import gathered_copy_fits
from tests.support.helpers import DEVICE
from tests.support.ordinary_models import MODELS


def tiny_llama():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes))


def test_blocks_are_found_by_themselves():
    llama, norms, assorted = tiny_llama(), MODELS["Norms"](), MODELS["Assorted"]()
    assert find_blocks(nn.Sequential(llama, nn.Linear(2, 2))) == list(llama.model.layers)
    assert find_blocks(norms) == list(norms.inner)
    assert find_blocks(assorted) == [assorted.slotted, assorted.spaced]
    assert find_blocks(MODELS["Plain"]()) == []


@pytest.mark.parametrize("use_cache", [None, True])
def test_a_causal_models_cache_does_not_disturb_recomputation(use_cache):
    plain = tiny_llama()
    recomputed = copy.deepcopy(plain)
    recompute_blocks(find_blocks(recomputed))
    tokens, mask = torch.randint(32, (2, 6)), torch.tensor([[1] * 6, [1] * 4 + [0] * 2])
    plain(tokens, attention_mask=mask, labels=tokens).loss.backward()
    with caches_off(cache_configs(recomputed)):
        output = recomputed(tokens, attention_mask=mask, labels=tokens, use_cache=use_cache)
        output.loss.backward()
    assert (output.past_key_values is not None) == bool(use_cache)
    assert recomputed.config.use_cache
    for ours, theirs in zip(recomputed.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)


def test_a_module_left_in_evaluation_mode_stays_there():
    model = start_training(MODELS["Norms"]())
    with evaluation_mode(model):
        assert not any(module.training for module in model.modules())
    assert [name for name, module in model.named_modules() if not module.training] == ["frozen"]


@pytest.mark.parametrize("name", ["Norms", "Assorted", "Spectral", "Attending"])
@pytest.mark.parametrize("is_training", [True, False])
def test_a_16_bit_model_takes_fp32_inputs(name, is_training):
    torch.manual_seed(0)
    attending = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0, batch_first=True))
    model, width = (attending, 8) if name == "Attending" else (MODELS[name](), 7)
    predict = getattr(model, "predict", nn.Module.__call__)
    inputs = torch.randn(8, 4, width, device=DEVICE)
    place_model(model, DEVICE, torch.float32).eval()
    if is_training or name == "Spectral":
        for _ in range(20):  # The spectral norms converge.
            predict(model.train(), inputs)
    with torch.set_grad_enabled(is_training):
        expected = predict(model.train(is_training), inputs)
        place_model(model, DEVICE, torch.bfloat16)
        for _ in range(2):  # The first call is watched more closely than later ones.
            torch.testing.assert_close(predict(model, inputs).float(), expected, atol=0.1, rtol=0.05)
    assert {one.dtype for key, one in model.named_buffers() if "running" in key} <= {torch.float32}


@pytest.mark.full
def test_norm_layers_compile_in_16_bits():
    model = place_model(nn.Sequential(nn.Linear(7, 7), nn.BatchNorm1d(4)), DEVICE, torch.bfloat16)
    inputs = torch.randn(8, 4, 7, device=DEVICE)
    torch.testing.assert_close(torch.compile(model, backend="aot_eager")(inputs), model(inputs))


@pytest.mark.parametrize(
    "operation",
    [lambda x: torch.cdist(x, torch.eye(3), p=1), lambda x: torch.fft.rfft(x).abs(), torch.linalg.inv],
    ids=["mixed", "fft", "inverse"],
)
def test_an_operation_with_no_16_bit_kernel_runs_in_fp32(operation):
    class Using(nn.Linear):
        def forward(self, x):
            return operation(self.weight + x.to(self.weight.dtype))

    torch.manual_seed(0)
    model = place_model(Using(3, 3), torch.device("cpu"), torch.bfloat16)
    for _ in range(2):  # The first call is watched more closely than later ones.
        assert torch.equal(model(torch.zeros(3)), operation(model.weight.float()))
    with pytest.raises(RuntimeError, match="must match the size"):
        model(torch.zeros(2))


def test_fp32_values_that_meet_no_weight_are_not_rounded():
    class Timed(nn.Linear):
        def forward(self, x, time):
            return super().forward(x), time * 2

    model = place_model(Timed(2, 2), torch.device("cpu"), torch.bfloat16)
    assert model(torch.ones(2), torch.tensor(999.0))[1].item() == 1998


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.LazyLinear(2), r"part\.weight is lazy"),
        (lambda: nn.Embedding(2, 2, sparse=True), "part has sparse gradients.*sparse=False"),
        (lambda: nn.ParameterList([torch.eye(2).to_sparse()]), r"part\.0 is a sparse parameter"),
        (lambda: nn.Linear(2, 2, dtype=torch.complex64), r"part\.weight.*view_as_real"),
        (lambda: nn.Linear(2, 2, dtype=torch.float64), r"part\.weight.*torch\.float32"),
        (lambda: nn.ParameterList([nn.Parameter(torch.arange(2), requires_grad=False)]), "register_buffer"),
    ],
)
def test_parameters_that_cannot_train_are_refused_by_name(make, message):
    with pytest.raises(UserError, match=message):
        check_model(nn.ModuleDict({"part": make()}))


def test_extra_state_passes_through_tensors():
    model, fresh = MODELS["Counting"](), MODELS["Counting"]()
    save_extra_state_as_tensors(model)
    model.state = {"calls": 3, "names": ["a", None]}
    load_extra_state(fresh, {name: in_memory(one.numpy()) for name, one in model.state_dict().items()})
    assert fresh.state == model.state
    fresh.state = {"code": print}
    with pytest.raises(UserError, match="_extra_state cannot be saved"):
        save_extra_state_as_tensors(fresh)


def test_no_decay_takes_patterns_that_must_match():
    model = MODELS["Plain"]()
    groups = group_parameters(model, lambda name: ParameterGroup("all"), ["*.bias", "first"])
    assert {group.decay: list(names) for group, names in groups.items()} == {
        False: ["first.weight", "first.bias", "last.bias"],
        True: ["last.weight"],
    }
    with pytest.raises(UserError, match="'bias' matches no parameter"):
        group_parameters(model, lambda name: ParameterGroup("all"), ["bias"])


def test_a_group_with_no_learning_rate_is_not_raised_to_the_floor():
    optim = Optim(lr=0.1, min_lr=0.01)
    assert [learning_rate(optim, 5, 10, scale) for scale in (0.0, 1e-3)] == [0.0, 0.01]


@pytest.mark.parametrize(("size", "world", "fits"), [(7e9, 8, True), (30e9, 64, False), (13e9, 4, False)])
def test_a_model_is_gathered_only_if_it_fits_beside_its_share(size, world, fits):
    assert gathered_copy_fits(2 * size, size, world, memory=80e9) == fits
