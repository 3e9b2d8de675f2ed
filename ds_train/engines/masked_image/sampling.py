"""Draw token grids scale by scale, and redraw their least confident tokens."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data_tools.errors import UserError
from ds_train.engines.masked_image.config import Sampling
from ds_train.engines.masked_image.quantizer import Quantizer
from ds_train.engines.masked_image.scales import Scales
from ds_train.engines.masked_image.transformer import Generator, Modulations, hidden_flags
from ds_train.util.seeds import derive_seed

_PUBLISHED: Sequence[tuple[int, ...]] = ((1, 3), (1, 1, 2, 5))


def schedule(refine: Any, scales: Scales, can_refine: bool) -> list[tuple[int, ...]]:
    """For each scale, how many tokens each pass fixes. A list belongs to the scale that it adds up to."""
    if refine == "auto":
        lists = [counts for counts in _PUBLISHED if can_refine and sum(counts) in scales.sizes]
    elif isinstance(refine, int):
        lists = [_even_parts(size, min(refine, size)) for size in scales.sizes]
    else:
        lists = list(refine)
    by_size = {sum(counts): counts for counts in lists}
    if len(by_size) < len(lists) or by_size.keys() - set(scales.sizes):
        raise UserError(f"refine: each list must add up to a different one of the grid sizes {scales.sizes}")
    if not can_refine and any(len(counts) > 1 for counts in lists):
        raise UserError("refine: this model has no masked branch; train the masked phase first")
    return [by_size.get(size, (size,)) for size in scales.sizes]


def _even_parts(total: int, parts: int) -> tuple[int, ...]:
    return tuple((total + at) // parts for at in range(parts))


def filtered(logits: Tensor, top_k: int, top_p: float) -> tuple[Tensor, Tensor]:
    """The chances of the best `top_k` tokens, falling, and those tokens. Beyond `top_p`, chances are zero."""
    best, tokens = logits.topk(min(top_k or logits.shape[-1], logits.shape[-1]))
    chances = best.softmax(-1)
    if top_p < 1:
        chances = chances.masked_fill(chances.cumsum(-1) - chances >= top_p, 0)
    return chances / chances.sum(-1, keepdim=True), tokens


class Sampler:
    """A sample depends on the seed, its class and its number, and not on its batch or rank."""

    def __init__(self, model: Generator, quantizer: Quantizer, config: Sampling, seal_hidden: bool) -> None:
        self.model, self.quantizer, self.config, self.seal_hidden = model, quantizer, config, seal_hidden
        self.scales = model.scales
        self.schedule = schedule(config.refine, self.scales, model.masked is not None)

    def __call__(self, wanted: Sequence[tuple[int, int]]) -> Tensor:
        """Tokens for each class and number."""
        model, scales, count = self.model, self.scales, len(wanted)
        labels = [label for label, _ in wanted]
        labels += [model.classes.num_embeddings - 1] * count if self.config.guidance else []
        condition = model.classes(torch.tensor(labels, device=model.start.device))
        modulations = model.modulations(condition, model.next_scale)
        if model.masked and any(len(passes) > 1 for passes in self.schedule):
            modulations |= model.modulations(condition[:count], model.masked, with_shared=False)
        rngs = self.generators(wanted)

        logits = model.logits(model.next_scale, model.embed_first(condition[:count]), modulations, [1])
        grids = [self.draw(logits, rngs)[0]]
        latent = torch.zeros((), device=condition.device)
        for scale in range(1, len(scales)):
            latent = latent + self.quantizer.detail(grids[-1], scale - 1)
            coarser = scales.shrink(latent, scale)
            tokens, confidence = self.draw(self.guided_logits(coarser, scale, modulations), rngs)
            hidden = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
            for fixed in self.schedule[scale][:-1]:
                unsure = confidence.argsort(dim=1, descending=True, stable=True)[:, fixed:]
                hidden = hidden.gather(1, unsure.sort(dim=1).values)
                logits = self.refined_logits(coarser, tokens, hidden, scale, modulations)
                redrawn, confidence = self.draw(logits, rngs)
                tokens = tokens.scatter(1, hidden, redrawn)
            grids.append(tokens)
        return torch.cat(grids, dim=1)

    def generators(self, wanted: Sequence[tuple[int, int]]) -> list[np.random.Generator]:
        return [np.random.default_rng(derive_seed(self.config.seed, "sample", *one)) for one in wanted]

    def guided_logits(self, coarser: Tensor, scale: int, modulations: Modulations) -> Tensor:
        model, strength = self.model, self.config.guidance * scale / (len(self.scales) - 1)
        embedded = model.embed(coarser, range(scale, scale + 1))
        if not strength:
            return model.logits(model.next_scale, embedded, modulations, [embedded.shape[1]])
        both = model.logits(model.next_scale, embedded.repeat(2, 1, 1), modulations, [embedded.shape[1]])
        with_class, without = both.chunk(2)
        return torch.lerp(without, with_class, 1 + strength)

    def refined_logits(
        self, coarser: Tensor, draft: Tensor, hidden: Tensor, scale: int, modulations: Modulations
    ) -> Tensor:
        """Refinement has no guidance, so it needs no second half of the batch."""
        assert self.model.masked is not None
        left_out = hidden_flags(hidden, draft.shape[1]) if self.seal_hidden else None
        own = self.scales.shrink(self.quantizer.detail(draft, scale, left_out), scale)
        embedded = self.model.embed_masked(coarser, own, hidden, range(scale, scale + 1))
        return self.model.logits(self.model.masked, embedded, modulations, [draft.shape[1]], hidden)

    def draw(self, logits: Tensor, rngs: Sequence[np.random.Generator]) -> tuple[Tensor, Tensor]:
        """Tokens, and the chance that each had."""
        chances, tokens = filtered(logits, self.config.top_k, self.config.top_p)
        uniform = torch.from_numpy(np.stack([rng.random((logits.shape[1], 1), np.float32) for rng in rngs]))
        running = chances.cumsum(-1)
        at = (running < uniform.to(running) * running[..., -1:]).sum(-1, keepdim=True)
        return tokens.gather(-1, at)[..., 0], chances.gather(-1, at)[..., 0]
