import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from ds_train.task import Outcome, Pairs
from ds_train.toolkit.contrastive import contrastive_sum, gather_step, with_contrasts


def micro_batches(first, second, sizes, scale, bias):
    parts = zip(first.split(sizes), second.split(sizes), strict=True)
    return [{"term": Pairs(*part, scale, bias)} for part in parts]


def share_of(part, step):
    return with_contrasts(Outcome({}, pairs=part), step).sums["term"]


@given(st.lists(st.integers(0, 4), min_size=1, max_size=5), st.floats(1, 100), st.booleans())
def test_replayed_micro_batches_give_the_loss_and_gradients_of_one_large_batch(sizes, scale, is_sigmoid):
    torch.manual_seed(0)
    leaves = [*torch.randn(2, sum(sizes), 6, dtype=torch.float64), *torch.tensor([scale, -3.0]).double()]
    first, second, scale, bias = (leaf.requires_grad_() for leaf in leaves)
    if not is_sigmoid:
        leaves, bias = leaves[:3], None
    units = functional.normalize(first), functional.normalize(second)
    parts = micro_batches(*units, sizes, scale, bias)
    with torch.no_grad():
        step = gather_step(parts, len(parts), 4, lambda rows: rows)
    replayed = sum(share_of(part, step) for part in parts)

    logits, own = scale * units[0] @ units[1].T, torch.arange(sum(sizes))
    if is_sigmoid:
        targets = torch.eye(len(own), dtype=torch.float64)
        large = functional.binary_cross_entropy_with_logits(logits + bias, targets, reduction="sum")
    else:
        large = sum(functional.cross_entropy(one, own, reduction="sum") for one in (logits, logits.T)) / 2
    assert replayed.item() == pytest.approx(large.item(), rel=1e-9, abs=1e-9 + 1e-8 * is_sigmoid)
    assert contrastive_sum(Pairs(*units, scale, bias)).item() == pytest.approx(large.item(), abs=1e-9)
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, leaves, retain_graph=True) for loss in (replayed, large))
    )


@torch.no_grad()
def gathered_by(world, parts, most):
    """What `gather_step` gives on so many ranks. Each try learns the result of one more collective."""
    pairs = parts[0]["term"]
    filler = {"term": pairs._replace(first=pairs.first[:0], second=pairs.second[:0])}
    dealt = parts + [filler] * (math.ceil(len(parts) / world) * world - len(parts))
    finished = []
    while True:
        waiting = []
        for rank in range(world):
            results = iter(finished)

            def concatenate(rows, results=results, waiting=waiting):
                result = next(results, None)
                if result is None:
                    waiting.append(rows)
                    raise BlockingIOError
                return result

            try:
                return gather_step(dealt[rank::world], len(parts), most, concatenate)
            except BlockingIOError:
                pass
        finished.append(torch.cat(waiting))


@pytest.mark.parametrize("bias", [None, torch.tensor(-2.0)])
def test_losses_and_gradients_have_the_same_bits_on_any_number_of_ranks(bias):
    torch.manual_seed(0)
    sizes = [9, 9, 4, 9, 0, 9, 9]
    leaves = [functional.normalize(torch.randn(sum(sizes), 24)).requires_grad_() for _ in range(2)]
    leaves.append(torch.tensor(7.0, requires_grad=True))
    parts = micro_batches(*leaves[:2], sizes, leaves[2], bias)

    def results(world):
        step = gathered_by(world, parts, 9)
        losses = [share_of(part, step) for part in parts]
        return [(loss, torch.autograd.grad(loss, leaves, retain_graph=True)) for loss in losses]

    for world in (2, 3, 4, 8):
        torch.testing.assert_close(results(world), results(1), rtol=0, atol=0)
