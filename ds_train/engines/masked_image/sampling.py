"""Draw token grids scale by scale, and redraw their least confident tokens."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from data_tools.errors import UserError
from ds_train.engines.masked_image.config import Sampling
from ds_train.engines.masked_image.model import Generator, Modulations, hidden_flags
from ds_train.engines.masked_image.networks.quantizer import Quantizer
from ds_train.engines.masked_image.scales import Scales
from ds_train.toolkit.reproducibility import derive_seed

# Each sample's row in the class table, and its number within that class.
SampleIds = Sequence[tuple[int, int]]
_PUBLISHED_SCHEDULE: Sequence[tuple[int, ...]] = ((1, 3), (1, 1, 2, 5))


class Known(NamedTuple):
    """The tokens of an image that is being edited."""

    # [positions].
    tokens: Tensor
    # Boolean [positions], true for the tokens to draw again. The others are kept.
    is_redrawn: Tensor


def schedule(refine: Any, scales: Scales, *, can_refine: bool) -> list[tuple[int, ...]]:
    """Turn `sampling.refine` into the number of tokens that each pass fixes, for each scale.

    Args:
        refine: "auto", a number of passes, or lists of counts. A list is for the scale that it adds up to.
        can_refine: Whether the model has a masked branch.
    """
    if refine == "auto":
        lists = [counts for counts in _PUBLISHED_SCHEDULE if can_refine and sum(counts) in scales.sizes]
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
    """Split `total` into whole numbers that are as equal as possible, with the smaller ones first."""
    return tuple((total + index) // parts for index in range(parts))


def filter_logits(logits: Tensor, top_k: int, top_p: float) -> tuple[Tensor, Tensor]:
    """Apply top-k and then top-p filtering to logits [..., codes].

    Returns:
        The probabilities [..., top_k] in falling order, with zeros beyond `top_p`, and their tokens.
    """
    best, tokens = logits.topk(min(top_k or logits.shape[-1], logits.shape[-1]))
    probabilities = best.softmax(-1)
    if top_p < 1:
        probabilities = probabilities.masked_fill(probabilities.cumsum(-1) - probabilities >= top_p, 0)
    return probabilities / probabilities.sum(-1, keepdim=True), tokens


@dataclass
class Sampler:
    """Generates tokens with classifier-free guidance and masked refinement.

    A sample depends on the seed, its class and its number, and not on its batch or rank.
    """

    model: Generator
    quantizer: Quantizer
    config: Sampling
    _: KW_ONLY
    seal_hidden: bool

    def __post_init__(self) -> None:
        self.scales = self.model.scales
        self.schedule = schedule(self.config.refine, self.scales, can_refine=self.model.masked is not None)

    def __call__(self, sample_ids: SampleIds, known: Known | None = None) -> Tensor:
        """Generate tokens [batch, positions]: all of them, or those of `known` that are to be redrawn."""
        model = self.model
        count = len(sample_ids)
        labels = [label for label, _ in sample_ids]
        if self.config.guidance:  # The second half of the batch has no class.
            labels += [model.classes.num_embeddings - 1] * count
        condition = model.classes(torch.tensor(labels, device=model.start.device))
        modulations = model.modulations(condition, model.next_scale)
        if model.masked and any(len(passes) > 1 for passes in self.schedule):
            modulations |= model.modulations(condition[:count], model.masked, with_shared=False)
        rngs = self.generators(sample_ids)

        logits = model.logits(model.next_scale, model.embed_first(condition[:count]), modulations, [1])
        grids = [self.draft(logits, 0, known, rngs)[0]]
        latent = torch.zeros((), device=condition.device)
        for scale in range(1, len(self.scales)):
            latent = latent + self.quantizer.detail(grids[-1], scale - 1)
            coarser = self.scales.shrink(latent, scale)
            logits = self.guided_logits(coarser, scale, modulations)
            tokens, hidden, confidence = self.draft(logits, scale, known, rngs)
            # Each pass fixes the most confident tokens, and the masked branch draws the others again.
            for remaining in self.remaining(scale, hidden.shape[1]):
                fixed = hidden.shape[1] - remaining
                least_confident = confidence.argsort(dim=1, descending=True, stable=True)[:, fixed:]
                hidden = hidden.gather(1, least_confident.sort(dim=1).values)
                logits = self.refined_logits(coarser, tokens, hidden, scale, modulations)
                redrawn, confidence = self.draw(logits, rngs)
                tokens = tokens.scatter(1, hidden, redrawn)
            grids.append(tokens)
        return torch.cat(grids, dim=1)

    def draft(
        self, logits: Tensor, scale: int, known: Known | None, rngs: Sequence[np.random.Generator]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Draw a scale's first draft from logits [batch, side², codes], around any tokens that are kept.

        Returns:
            The draft [batch, side²], and the positions that were drawn and their confidence, [batch, drawn].
        """
        tokens, confidence = self.draw(logits, rngs)
        drawn = torch.arange(tokens.shape[1], device=tokens.device)
        if known:
            span = self.scales.spans[scale]
            tokens = torch.where(known.is_redrawn[span], tokens, known.tokens[span])
            drawn = drawn[known.is_redrawn[span]]
        return tokens, drawn.expand(len(tokens), -1), confidence[:, drawn]

    def remaining(self, scale: int, drawn: int) -> list[int]:
        """Count the tokens that each later pass redraws. If fewer were `drawn`, the schedule shrinks."""
        size = self.scales.sizes[scale]
        fixed_so_far = accumulate(self.schedule[scale][:-1])
        return [math.ceil(drawn * (size - fixed) / size) for fixed in fixed_so_far if drawn]

    def generators(self, sample_ids: SampleIds) -> list[np.random.Generator]:
        """Make each sample's own random generator."""
        return [
            np.random.default_rng(derive_seed(self.config.seed, "sample", *sample_id))
            for sample_id in sample_ids
        ]

    def guided_logits(self, coarser: Tensor, scale: int, modulations: Modulations) -> Tensor:
        """Predict a scale's logits [batch, side², codes] from `coarser` [batch, side², channels].

        The strength of guidance grows linearly from zero at the first scale.
        """
        model = self.model
        strength = self.config.guidance * scale / (len(self.scales) - 1)
        embedded = model.embed(coarser, range(scale, scale + 1))
        if not strength:
            return model.logits(model.next_scale, embedded, modulations, [embedded.shape[1]])
        both = model.logits(model.next_scale, embedded.repeat(2, 1, 1), modulations, [embedded.shape[1]])
        with_class, without_class = both.chunk(2)
        return torch.lerp(without_class, with_class, 1 + strength)

    def refined_logits(
        self, coarser: Tensor, draft: Tensor, hidden: Tensor, scale: int, modulations: Modulations
    ) -> Tensor:
        """Predict logits [batch, count, codes] for the `hidden` positions of a `draft` [batch, side²].

        Refinement has no guidance, so it needs no second half of the batch.
        """
        assert self.model.masked is not None
        left_out = hidden_flags(hidden, draft.shape[1]) if self.seal_hidden else None
        own = self.scales.shrink(self.quantizer.detail(draft, scale, left_out), scale)
        embedded = self.model.embed_masked(coarser, own, hidden, range(scale, scale + 1))
        return self.model.logits(self.model.masked, embedded, modulations, [draft.shape[1]], hidden)

    def draw(self, logits: Tensor, rngs: Sequence[np.random.Generator]) -> tuple[Tensor, Tensor]:
        """Draw tokens from logits [batch, positions, codes], and return them with their probabilities."""
        probabilities, tokens = filter_logits(logits, self.config.top_k, self.config.top_p)
        uniform = torch.from_numpy(np.stack([rng.random((logits.shape[1], 1), np.float32) for rng in rngs]))
        cumulative = probabilities.cumsum(-1)
        index = (cumulative < uniform.to(cumulative) * cumulative[..., -1:]).sum(-1, keepdim=True)
        return tokens.gather(-1, index)[..., 0], probabilities.gather(-1, index)[..., 0]
