from functools import partial

import pytest
import torch

from ds_train.toolkit.attention import attend_within_segments, segments_of
from tests.support.helpers import DEVICE

LENGTHS = [1, 9, 4, 6]


def plain_attention(query, key, value, *, is_causal, window):
    """One softmax over all pairs, in fp64, with a mask."""
    segment = torch.arange(len(LENGTHS)).repeat_interleave(torch.tensor(LENGTHS))
    distance = torch.arange(len(segment))[:, None] - torch.arange(len(segment))
    is_seen = segment[:, None] == segment
    if is_causal:
        is_seen &= (distance >= 0) & (distance < (window or len(segment)))
    key, value = (tensor.double().repeat_interleave(2, dim=2) for tensor in (key, value))
    scores = 0.3 * torch.einsum("bqhc,bkhc->bhqk", query.double(), key)
    chances = scores.masked_fill(~is_seen.to(DEVICE), -torch.inf).softmax(-1)
    return torch.einsum("bhqk,bkhc->bqhc", chances, value)


@pytest.mark.parametrize("is_compiling", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.05)])
@pytest.mark.parametrize(("is_causal", "window"), [(False, None), (True, None), (True, 3)])
def test_each_path_attends_as_a_mask_would(is_causal, window, dtype, tolerance, is_compiling, monkeypatch):
    """On a GPU, bf16 takes FlashAttention's path."""
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: is_compiling)
    generator = torch.Generator().manual_seed(0)
    inputs = [
        torch.randn(2, sum(LENGTHS), heads, 16, generator=generator).to(DEVICE, dtype).requires_grad_()
        for heads in (4, 2, 2)
    ]
    ours = partial(attend_within_segments, segments=segments_of(LENGTHS, 2, DEVICE), scale=0.3)
    results = []
    for attend in (ours, plain_attention):
        output = attend(*inputs, is_causal=is_causal, window=window).double()
        results.append([output, *torch.autograd.grad(output.sin().sum(), inputs)])
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)
