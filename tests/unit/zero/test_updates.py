"""The optimizers' arithmetic gives an element the same bits wherever a partition begins and ends."""

from itertools import pairwise

import pytest
import torch

from ds_train.distributed.ranks import Ranks
from ds_train.zero.muon import Matrix, muon_step
from ds_train.zero.updates import Part, adamw_step, move_towards, sgd_step

SIZE = 70_001
CUTS = [0, 1, 4, *range(19, 3000, 31), 3064, 3128, 36_001, SIZE]
DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
ADAMW = {"lr": 0.03, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1}
MOMENTUM = {"lr": 0.03, "momentum": 0.9, "weight_decay": 0.1}
RULES = {
    "adamw": lambda part: adamw_step([part], **ADAMW),
    "sgd": lambda part: sgd_step([part], **MOMENTUM),
    "average": lambda part: move_towards(part.weights, part.gradient, 0.03),
}


@pytest.fixture(autouse=True)
def restore_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def three_steps(rule, cuts, threads, device):
    """Return [weights and two moments, SIZE] after three steps on the pieces between `cuts`."""
    torch.set_num_threads(threads)
    generator = torch.Generator().manual_seed(0)
    state = torch.zeros(3, SIZE, device=device)
    state[0] = torch.randn(SIZE, generator=generator)
    for step in range(3):
        gradient = torch.randn(SIZE, generator=generator).to(device)
        steps = torch.tensor(float(step), device=device)
        for start, stop in pairwise(cuts):
            # Every other piece is a view at an odd address, and the rest are tensors of their own.
            rows = [row[start:stop] if start % 2 else row[start:stop].clone() for row in [gradient, *state]]
            RULES[rule](Part(rows[1], rows[0], rows[2:], steps))
            state[:, start:stop] = torch.stack(rows[1:])
    return state


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("rule", RULES)
def test_an_element_gets_the_same_bits_in_any_partition_and_on_any_threads(rule, device):
    whole = three_steps(rule, [0, SIZE], 1, device)
    assert torch.equal(three_steps(rule, CUTS, 1, device), whole)
    assert torch.equal(three_steps(rule, [0, 5, SIZE], 3, device), whole)


@pytest.mark.parametrize("shape", [(33, 7), (7, 33), (16, 16)])
def test_muon_matches_torchs(shape):
    torch.manual_seed(0)
    theirs = torch.nn.Parameter(torch.randn(shape))
    ours, momentum = theirs.detach().flatten().clone(), torch.zeros(theirs.numel())
    # With a momentum of one half the products are exact, so both sides round the same values to bf16.
    settings = MOMENTUM | {"momentum": 0.5}
    optimizer = torch.optim.Muon([theirs], **settings, adjust_lr_fn="match_rms_adamw")
    for _ in range(5):
        theirs.grad = torch.randint(-99, 99, shape).float()
        part = Part(ours, theirs.grad.flatten(), [momentum], torch.zeros(()))
        muon_step([Matrix("a", shape, [len(ours)])], {"a": part}, Ranks(), **settings)
        optimizer.step()
    torch.testing.assert_close(ours.view(shape), theirs.detach(), rtol=0, atol=1e-6)


def test_moving_towards_a_target_is_lerp_and_leaves_the_target_alone():
    values, target = torch.randn(2, 131, generator=torch.Generator().manual_seed(0))
    expected, before = values.lerp(target, 0.03), target.clone()
    move_towards(values, target, 0.03)
    torch.testing.assert_close(values, expected, rtol=0, atol=3e-7)
    assert torch.equal(target, before)
