import pytest
import torch

from ds_train.toolkit.models.swin_sizes import SWIN_SIZES
from ds_train.toolkit.models.swin_windows import windows_of
from ds_train.toolkit.models.video_swin import VideoSwin, branch_scales


@pytest.mark.parametrize(
    ("size", "parameters"), [("tiny", 27_850_470), ("small", 49_509_078), ("base", 87_638_984)]
)
def test_parameter_counts(size, parameters):
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in VideoSwin(SWIN_SIZES[size]).parameters()) == parameters


def test_stochastic_depth_rises_linearly():
    with torch.device("meta"):
        rates = [rate for stage in VideoSwin(SWIN_SIZES["tiny"]).layers for rate in stage.drop_rates]
    assert rates == pytest.approx(torch.linspace(0, 0.2, 12).tolist())


def test_stochastic_depth_drops_whole_samples_and_keeps_the_mean():
    torch.manual_seed(0)
    scales = branch_scales(torch.zeros(4000, 5, 2), 0.25)
    assert scales.shape == (2, 4000, 1, 1) and not torch.equal(*scales)
    assert scales.unique().tolist() == pytest.approx([0, 4 / 3])
    assert scales.mean() == pytest.approx(1, abs=0.03)


def test_windows_are_a_padded_and_rolled_grid_with_the_same_gradient():
    grid = torch.randn(2, 3, 9, 5, 4, requires_grad=True)
    windows = windows_of(grid, shifted=True)
    ours = windows.split(grid.flatten(1, 3))
    rolled = torch.nn.functional.pad(grid, (0, 0, 0, 0, 0, 5)).roll(-3, 2)
    plain = torch.stack([part.flatten(1, 3) for part in rolled.split(7, dim=2)], dim=1)
    assert torch.equal(ours, plain) and torch.equal(windows.join(ours), grid.flatten(1, 3))
    weights = torch.randn_like(plain)
    assert torch.equal(*(torch.autograd.grad(result, grid, weights)[0] for result in (ours, plain)))


def test_window_indices_and_masks_are_made_on_the_features_device():
    class Devices(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                seen.add(result.device.type)
            return result

    seen = set()
    features = torch.zeros(1, 11, 13, 17, 4, device="meta")
    with Devices():
        assert windows_of(features, shifted=True).mask.shape == (12, 1, 392, 392)
    assert seen == {"meta"}
