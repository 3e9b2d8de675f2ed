import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from ds_train.tracking.dry_run import FusedKernels


def test_attention_is_fused_inside_torchs_layers_and_when_it_is_recomputed():
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, device="meta")
    tokens = torch.empty(2, 8, 16, device="meta")
    with FusedKernels(on_gpu=True), FlopCounterMode(display=False) as counter:
        checkpoint(layer, tokens, use_reentrant=False).sum().backward()
    flops = counter.get_flop_counts()["Global"]
    assert flops[torch.ops.aten._scaled_dot_product_efficient_attention] == 2 * (4 * 2 * 8 * 8 * 16)
    assert torch.ops.aten.bmm not in flops
