"""The masked-image generator in its plain formulation, on the same weights and kernels as ours."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ds_train.engines.masked_image.data import to_images
from ds_train.engines.masked_image.generator_engine import GeneratorEngine
from ds_train.engines.masked_image.model import hidden_flags
from ds_train.engines.masked_image.networks.transformer import modulate
from ds_train.engines.masked_image.sampling import Sampler
from ds_train.task import Batch


def plain_logits(model: Any, branch: Any, condition: Tensor, tokens: Tensor, mask: Tensor | None) -> Tensor:
    """One attention call over all tokens, and logits everywhere. Modulations are computed in each pass."""
    active = functional.silu(condition)[:, None]
    for block in (*model.shared, *branch.blocks):
        gate1, gate2, scale1, scale2, shift1, shift2 = block.modulation(active).chunk(6, dim=-1)
        query, key, value = (
            part.transpose(1, 2) for part in block.attention.project(modulate(tokens, scale1, shift1))
        )
        mixed = functional.scaled_dot_product_attention(query, key, value, mask, scale=1.0)
        tokens = torch.addcmul(tokens, gate1, block.attention.out(mixed.transpose(1, 2).flatten(2)))
        tokens = torch.addcmul(tokens, gate2, block.mlp(modulate(tokens, scale2, shift2)))
    return branch.head(tokens, branch.head.modulation(active))


def plain_loss(engine: GeneratorEngine, model: Any, batch: Batch) -> Tensor:
    """The mean training loss of either phase, from pixels."""
    scales, hidden = engine.scales, batch.get("hidden")
    tokens = engine.tokenizer.encode(to_images(batch["pixels"]))
    quantizer, condition = engine.tokenizer.quantizer(tokens.device), model.classes(batch["labels"])
    coarser, later = quantizer.coarser_inputs(tokens), range(1, len(scales))
    if hidden is None:
        branch, embedded = model.next_scale, model.embed(coarser, later)
    else:
        branch = model.masked
        embedded = model.embed_masked(coarser, quantizer.own_inputs(tokens), hidden - 1, later)
    sizes = torch.tensor(scales.sizes)
    scale_of = torch.arange(len(scales)).repeat_interleave(sizes)
    mask = (scale_of[:, None] == scale_of).to(tokens.device)
    logits = plain_logits(
        model, branch, condition, torch.cat([model.embed_first(condition), embedded], 1), mask
    )
    losses = functional.cross_entropy(logits.flatten(0, 1), tokens.flatten(), reduction="none").view_as(
        tokens
    )
    if hidden is not None:
        return losses.gather(1, hidden).mean()
    return (losses * (scales.weights("log-normal", scales.sizes) / sizes)[scale_of].to(losses)).sum(1).mean()


def plain_sample(sampler: Sampler, wanted: Sequence[tuple[int, int]]) -> Tensor:
    """Every pass runs the doubled batch. The draws are ours, so the tokens are too."""
    model: Any = sampler.model
    scales = sampler.scales
    quantizer = sampler.quantizer
    count = len(wanted)
    rngs = sampler.generators(wanted)
    labels = [label for label, _ in wanted] + [model.classes.num_embeddings - 1] * count
    condition = model.classes(torch.tensor(labels, device=model.start.device))

    def guided(branch: Any, embedded: Tensor, strength: float) -> Tensor:
        with_class, without = plain_logits(model, branch, condition, embedded, None).chunk(2)
        return (1 + strength) * with_class - strength * without

    grids = [sampler.draw(guided(model.next_scale, model.embed_first(condition), 0), rngs)[0]]
    latent = torch.zeros((), device=condition.device)
    for scale in range(1, len(scales)):
        latent = latent + quantizer.detail(grids[-1], scale - 1)
        coarser, here = scales.shrink(latent, scale), range(scale, scale + 1)
        strength = sampler.config.guidance * scale / (len(scales) - 1)
        logits = guided(model.next_scale, model.embed(coarser, here).repeat(2, 1, 1), strength)
        tokens, confidence = sampler.draw(logits, rngs)
        unfixed = tokens.shape[1]
        for fixed in sampler.schedule[scale][:-1]:
            unfixed -= fixed
            hidden = confidence.argsort(dim=1, descending=True, stable=True)[:, -unfixed:].sort(1).values
            own = scales.shrink(quantizer.detail(tokens, scale), scale)
            logits = guided(model.masked, model.embed_masked(coarser, own, hidden, here).repeat(2, 1, 1), 0)
            redrawn, chances = sampler.draw(logits.take_along_dim(hidden[..., None], 1), rngs)
            tokens = tokens.scatter(1, hidden, redrawn)
            confidence = torch.where(
                hidden_flags(hidden, tokens.shape[1]), confidence.scatter(1, hidden, chances), 2
            )
        grids.append(tokens)
    return torch.cat(grids, dim=1)
