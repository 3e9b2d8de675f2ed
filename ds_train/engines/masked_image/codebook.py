"""A codebook that follows its assignments as a moving average, from sums that add up over micro-batches."""

import torch
from torch import Tensor

from ds_train.engines.masked_image.config import Tokenizer
from ds_train.engines.masked_image.quantizer import Quantizer, Stage


def statistics(stages: list[Stage], codes: int, micro_batches: int) -> dict[str, Tensor]:
    """Sums of vectors with their count in a last column: those assigned to each code, and spares for it.

    A micro-batch offers spares for only its share of the codes, so that most are a single real vector.
    """
    targets = torch.cat([stage.target.flatten(0, 1) for stage in stages])
    tokens = torch.cat([stage.tokens.flatten() for stage in stages])
    counted = torch.cat([targets, torch.ones_like(targets[:, :1])], dim=1)
    spares = counted[torch.randint(len(counted), (codes,), device=counted.device)]
    return {
        "assigned": torch.zeros_like(spares).index_add_(0, tokens, counted),
        "spares": spares * (torch.rand(codes, 1, device=counted.device) < 1 / micro_batches),
    }


def update(quantizer: Quantizer, totals: dict[str, Tensor], config: Tokenizer) -> None:
    assigned, spares = totals["assigned"] / totals["assigned"][:, -1].mean(), totals["spares"]
    usage = torch.lerp(assigned[:, -1], quantizer.usage, config.decay)
    sums = torch.lerp(assigned[:, :-1], quantizer.codebook * quantizer.usage[:, None], config.decay)
    moved = torch.where(assigned[:, -1:] > 0, sums / usage[:, None], quantizer.codebook)
    revived = (usage <= config.revive_below) & (spares[:, -1] > 0)
    quantizer.codebook.copy_(torch.where(revived[:, None], spares[:, :-1] / spares[:, -1:], moved))
    quantizer.usage.copy_(usage.masked_fill(revived, 1.0))
