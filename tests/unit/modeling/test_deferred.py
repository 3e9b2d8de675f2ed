"""A deferred build gives what a plain one would, and holds none of its large tensors."""

import copy

import psutil
import pytest
import torch
from torch import nn

from ds_train.modeling.deferred import LARGE, DeferredTensors

SIDE = int(LARGE**0.5)


def ramp():
    return torch.ones(SIDE, SIDE).cumsum(0) + torch.arange(SIDE)


def by_rows():
    tensor = torch.zeros(SIDE, SIDE)
    for row in range(SIDE):
        tensor[row] = row
    return tensor


def changed_after_use():
    small = torch.ones(SIDE)
    first = ramp()
    second = first * small
    first.zero_()
    small.zero_()
    return second + first


def used_twice():
    tensor = ramp()
    doubled = tensor * 2
    tensor.add_(doubled).mul_(tensor)
    return tensor - doubled


def own_generator():
    generator = torch.Generator().manual_seed(1)
    first = torch.randn(SIDE, SIDE, generator=generator)
    second = nn.init.trunc_normal_(torch.empty(SIDE, SIDE), a=-1, b=1, generator=generator)
    return first + second


def through_numpy():
    tensor = ramp()
    tensor.numpy()[0] *= 2
    return tensor


def other_default_type():
    torch.set_default_dtype(torch.float64)
    tensor = torch.ones(SIDE, SIDE)
    torch.set_default_dtype(torch.float32)
    return tensor


MAKERS = {
    "by rows": by_rows,
    "changed after use": changed_after_use,
    "used twice": used_twice,
    "own generator": own_generator,
    "through numpy": through_numpy,
    "other default type": other_default_type,
    "identity": lambda: nn.init.eye_(torch.empty(SIDE, SIDE)),
    "transposed": lambda: torch.empty(SIDE, SIDE).t().copy_(ramp()),
    "normalised": lambda: ramp() / ramp().norm().item(),
    "stacked": lambda: torch.stack([ramp(), ramp().t()]).flatten(0, 1),
    "masked": lambda: ramp()[ramp() > 9],
    "copied": lambda: copy.deepcopy(nn.Parameter(ramp())).data + copy.deepcopy(ramp()),
    "channels last": lambda: ramp().view(8, 8, -1, 8).to(memory_format=torch.channels_last),
    "from a real one": lambda: torch.empty(SIDE, SIDE).copy_(torch.from_numpy(ramp().numpy())),
}


@pytest.mark.parametrize("name", MAKERS)
def test_a_value_is_that_of_a_plain_build(name):
    with DeferredTensors() as deferred:
        tensor = MAKERS[name]()
    expected = MAKERS[name]()
    for _ in range(2):
        value = deferred.value(tensor)
        assert value.dtype == expected.dtype and torch.equal(value, expected)
        value.zero_()


def test_random_values_follow_the_seed_and_not_the_order_of_reading():
    def build(seed):
        torch.manual_seed(seed)
        with DeferredTensors() as deferred:
            return deferred, [nn.init.normal_(torch.empty(SIDE, SIDE), 1, 3) for _ in range(2)]

    (first, (a, b)), (again, (c, d)), (other, (e, _)) = build(0), build(0), build(1)
    state = torch.get_rng_state()
    assert torch.equal(first.value(b), again.value(d)) and torch.equal(again.value(c), first.value(a))
    assert not torch.equal(first.value(a), first.value(b))
    assert not torch.equal(first.value(a), other.value(e))
    assert (first.value(a).mean(), first.value(a).std()) == pytest.approx((1, 3), abs=0.03)
    assert torch.equal(state, torch.get_rng_state())


def test_a_small_model_is_drawn_exactly_as_in_plain_pytorch():
    torch.manual_seed(3)
    expected = nn.TransformerEncoderLayer(8, 2, 16).state_dict()
    torch.manual_seed(3)
    with DeferredTensors():
        found = nn.TransformerEncoderLayer(8, 2, 16).state_dict()
    assert all(torch.equal(found[name], expected[name]) for name in expected)


def test_two_gigabytes_of_parameters_take_no_memory_but_a_buffer_gets_its_own():
    before = psutil.Process().memory_info().rss
    with DeferredTensors() as deferred:
        model = nn.TransformerEncoder(nn.TransformerEncoderLayer(2048, 8, 8192, batch_first=True), 10)
        model.scaled = nn.Parameter(torch.randn(8192, 8192) * 0.02)
        model.mask = torch.ones(SIDE, SIDE).triu()
    deferred.allocate_all_but(model.parameters())
    assert sum(parameter.nbytes for parameter in model.parameters()) > 2e9
    assert psutil.Process().memory_info().rss - before < 2e8
    assert torch.equal(model.mask, torch.ones(SIDE, SIDE).triu())


@pytest.mark.parametrize("side", [4, SIDE])
def test_a_label_follows_values_until_they_are_overwritten(side):
    with DeferredTensors() as deferred:
        loaded = torch.ones(side, side)
        deferred.label(loaded, "file")
        grown = torch.randn(side + 1, side)
        grown[:side] = loaded
        derived = [grown, loaded.clone(), loaded.norm(dim=0)]
        fresh = [torch.zeros_like(loaded), loaded.clone().normal_()]
    assert [deferred.label_of(tensor) for tensor in derived + fresh] == ["file"] * 3 + [None] * 2
