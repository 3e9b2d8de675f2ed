import math

import pytest
import torch

from ds_train.distributed.ranks import Ranks
from ds_train.zero.exact_sums import order_free_norm


@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e30])
def test_the_norm_is_right_and_does_not_depend_on_order_or_pieces(scale):
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(200_001, generator=generator) * torch.logspace(-8, 0, 200_001) * scale
    norm = order_free_norm([values], Ranks()).item()
    assert norm == pytest.approx(values.double().norm().item(), rel=1e-7)
    shuffled = values[torch.randperm(len(values), generator=generator)]
    assert order_free_norm([*shuffled.split(33_333), torch.zeros(5), torch.zeros(0)], Ranks()).item() == norm


@pytest.mark.parametrize(("value", "norm"), [(0.0, 0.0), (math.nan, math.inf), (-math.inf, math.inf)])
def test_the_norm_of_zeros_and_of_values_that_are_not_finite(value, norm):
    assert order_free_norm([torch.zeros(3), torch.tensor([0.0, value])], Ranks()).item() == norm


def test_a_sum_over_micro_batches_does_not_depend_on_fillers():
    rows = torch.randn(11, 1000, generator=torch.Generator().manual_seed(0))
    ranks = Ranks(is_exact=True)
    total = ranks.sum_micro_batches(rows)
    torch.testing.assert_close(total, rows.sum(0))
    for fillers in (1, 5, 6, 40):
        assert torch.equal(ranks.sum_micro_batches(torch.cat([rows, torch.zeros(fillers, 1000)])), total)
