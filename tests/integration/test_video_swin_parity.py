"""The video-swin model at its published size, against the original's recorded outputs."""

import torch

from ds_train.tensors.formats.weight_files import open_tensors
from ds_train.toolkit.models.swin_sizes import SWIN_SIZES
from ds_train.toolkit.models.video_swin import VideoSwin, from_published
from tests.support.parity import Case, capture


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
    outputs = capture(taps | {f"stage{at}": stage for at, stage in enumerate(model.layers)})
    for clip, video in case.inputs().items():
        model(video)
        outputs["block0"] = outputs["block0"].view_as(outputs["patches"])
        for name, output in outputs.items():
            case.check(f"{clip}.{name}", output[0] if name.startswith("stage") else output)
    assert not case.unchecked
