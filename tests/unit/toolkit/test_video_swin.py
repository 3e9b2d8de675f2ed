import pytest
import torch

from ds_train.tensors.formats.weight_files import open_tensors
from ds_train.toolkit.models.swin_sizes import SWIN_SIZES
from ds_train.toolkit.models.video_swin import Block, VideoSwin, from_published
from tests.support.parity import Case, capture


@pytest.mark.parametrize(
    ("size", "parameters"), [("tiny", 27_850_470), ("small", 49_509_078), ("base", 87_638_984)]
)
def test_parameter_counts(size, parameters):
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in VideoSwin(SWIN_SIZES[size]).parameters()) == parameters


@torch.no_grad()
def test_outputs_match_the_original(shared, tmp_path):
    case = Case(shared / "parity" / "video-swin")
    extras = {
        "cls_head.fc_cls.weight": torch.zeros(400, 768),
        "backbone.layers.0.blocks.0.attn.relative_position_index": torch.zeros(392, 392, dtype=torch.long),
    }
    torch.save({"meta": {"epoch": 30}, "state_dict": case.weights() | extras}, tmp_path / "swin.pth")
    model = VideoSwin(SWIN_SIZES["tiny"]).eval()
    published = from_published(open_tensors(tmp_path / "swin.pth"), prefix="")
    model.load_state_dict({name: torch.tensor(tensor.whole()) for name, tensor in published.items()})

    first = model.layers[0]
    taps = {
        "patches": model.patch_embed,
        "block0": first.blocks[0],
        "merged0": first.downsample,
        "output": model,
    }
    outputs = capture(taps | {f"stage{at}": stage.blocks[-1] for at, stage in enumerate(model.layers)})
    for clip, video in case.inputs().items():
        model(video)
        for name, output in outputs.items():
            case.check(f"{clip}.{name}", output)
    assert not case.unchecked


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
