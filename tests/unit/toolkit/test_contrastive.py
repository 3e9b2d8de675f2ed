import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from ds_train.task import Outcome, Pairs
from ds_train.toolkit.contrastive import contrastive_sum, gather_step, with_contrasts


@given(st.lists(st.integers(0, 4), min_size=1, max_size=5), st.floats(1, 100))
def test_replayed_micro_batches_give_the_loss_and_gradients_of_one_large_batch(sizes, scale):
    torch.manual_seed(0)
    leaves = [*torch.randn(2, sum(sizes), 6, dtype=torch.float64), torch.tensor(scale, dtype=torch.float64)]
    first, second, scale = (leaf.requires_grad_() for leaf in leaves)
    units = functional.normalize(first), functional.normalize(second)
    parts = [
        {"term": Pairs(*part, scale)} for part in zip(*(unit.split(sizes) for unit in units), strict=True)
    ]
    with torch.no_grad():
        step = gather_step(parts, 4, lambda rows: rows)
    replayed = sum(with_contrasts(Outcome({}, pairs=part), step).sums["term"] for part in parts)

    logits, own = scale * units[0] @ units[1].T, torch.arange(sum(sizes))
    large = sum(functional.cross_entropy(one, own, reduction="sum") for one in (logits, logits.T)) / 2
    assert replayed.item() == pytest.approx(large.item(), abs=1e-9)
    assert contrastive_sum(Pairs(*units, scale)).item() == pytest.approx(large.item(), abs=1e-9)
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, leaves, retain_graph=True) for loss in (replayed, large))
    )
