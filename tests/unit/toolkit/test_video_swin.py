import pytest
import torch

from ds_train.toolkit.models.swin_sizes import SWIN_SIZES
from ds_train.toolkit.models.video_swin import Block, VideoSwin


@pytest.mark.parametrize(
    ("size", "parameters"), [("tiny", 27_850_470), ("small", 49_509_078), ("base", 87_638_984)]
)
def test_parameter_counts(size, parameters):
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in VideoSwin(SWIN_SIZES[size]).parameters()) == parameters


def test_stochastic_depth_rises_linearly():
    with torch.device("meta"):
        rates = [block.drop_rate for block in VideoSwin(SWIN_SIZES["tiny"]).blocks()]
    assert rates == pytest.approx(torch.linspace(0, 0.2, 12).tolist())


def test_stochastic_depth_drops_whole_samples_and_keeps_the_mean():
    torch.manual_seed(0)
    added = Block(32, 1, shifted=False, drop_rate=0.25)._add(
        torch.zeros(4000, 1, 1, 1, 2), torch.ones(4000, 1, 1, 1, 2)
    )
    assert added.unique().tolist() == pytest.approx([0, 4 / 3])
    assert torch.equal(added[..., 0], added[..., 1])
    assert added.mean() == pytest.approx(1, abs=0.03)
