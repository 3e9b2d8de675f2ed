"""Train a task as a plain PyTorch script would: one process, torch's own optimizers, and no DeepSpeed.

`check_task` holds real runs against this. It shares their data order, seeds and schedule, and none of the
code that takes a step.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ds_train.config import Optim
from ds_train.data.loader import MicroBatch, load, step_jobs, training_batches
from ds_train.data.mixture import Mixture
from ds_train.distributed.ranks import Ranks
from ds_train.modeling.building import tensors_of
from ds_train.modeling.constants import move_constants
from ds_train.modeling.deferred import LARGE
from ds_train.modeling.first_weights import first_model
from ds_train.modeling.lora import parameter_group_of
from ds_train.modeling.modes import start_training
from ds_train.recipe.schedule import learning_rate, weight_decay
from ds_train.task import Engine, Outcome, Pairs
from ds_train.tensors.stored import matches
from ds_train.zero.groups import muon_matrices


@dataclass
class PlainRun:
    """What a plain loop gave, for comparison with a real run."""

    # Each step's loss, by its number.
    losses: dict[int, float] = field(default_factory=dict)
    # The first step's gradients, after clipping.
    first_gradients: dict[str, np.ndarray] = field(default_factory=dict)
    last_buffers: dict[str, np.ndarray] = field(default_factory=dict)
    # The moving average of each trained parameter at the end, with `optim.ema`.
    averages: dict[str, np.ndarray] = field(default_factory=dict)


def train_plainly(engine: Engine[Any], model: nn.Module, mixture: Mixture, device: torch.device) -> PlainRun:
    """Take all of a run's steps in fp32.

    Args:
        model: An ordinary module with its first weights. It is trained in place.
        mixture: The run's training data.
    """
    optim = engine.recipe.optim
    move_constants(model, device)
    start_training(model.to(device))
    parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    groups = {name: parameter_group_of(engine)(name) for name in parameters}
    matrices = muon_matrices(engine, model)
    optimizers = {
        name: _torch_optimizer(parameter, optim, is_matrix=name in matrices)
        for name, parameter in parameters.items()
    }
    averages = {name: parameter.detach().clone() for name, parameter in parameters.items() if optim.ema}

    run = PlainRun()
    steps = range(1, mixture.total_steps + 1)
    with closing(training_batches(engine, mixture, steps, Ranks(device=device))) as batches:
        for step, loaded in zip(steps, batches, strict=True):
            micro_batches = [batch for batch in loaded if batch.rows]
            factors = _term_factors(engine, micro_batches) if micro_batches else {}
            if not factors:
                continue

            model.zero_grad()
            run.losses[step], statistics = _backpropagate(engine, model, micro_batches, factors, device)
            for name, group in groups.items():
                if group.terms and not factors.keys() & group.terms:
                    parameters[name].grad = None
            if optim.clip:
                nn.utils.clip_grad_norm_(parameters.values(), optim.clip)
            if step == 1:
                run.first_gradients = {
                    name: parameter.grad.cpu().numpy().copy()
                    for name, parameter in parameters.items()
                    if parameter.grad is not None
                }

            for name, optimizer in optimizers.items():
                settings = optimizer.param_groups[0]
                decays = groups[name].decay and not matches(name, optim.no_decay)
                settings["lr"] = learning_rate(optim, step - 1, mixture.total_steps, groups[name].lr_scale)
                settings["weight_decay"] = weight_decay(optim, step - 1, mixture.total_steps) * decays
                optimizer.step()
            for name, average in averages.items():
                average.lerp_(parameters[name].detach(), 1 - optim.ema)
            if statistics:
                with torch.no_grad():
                    engine.absorb(model, statistics)
    run.last_buffers = {name: buffer.cpu().numpy() for name, buffer in model.named_buffers()}
    run.averages = {name: average.cpu().numpy() for name, average in averages.items()}
    return run


def _torch_optimizer(parameter: nn.Parameter, optim: Optim, *, is_matrix: bool) -> torch.optim.Optimizer:
    """Return torch's own optimizer for one parameter, which is Muon for a matrix of a hidden layer."""
    if is_matrix:
        return torch.optim.Muon(
            [parameter], momentum=optim.effective_momentum, adjust_lr_fn="match_rms_adamw"
        )
    if optim.name == "sgd":
        return torch.optim.SGD([parameter], momentum=optim.effective_momentum)
    return torch.optim.AdamW([parameter], betas=optim.betas, eps=optim.eps)


def other_first_weights(engine: Engine[Any], model: nn.Module) -> Iterator[str]:
    """Name the tensors of `model` that an ordinary call of `build_model` would have started otherwise.

    Large tensors draw their random numbers from seeds of their own, which shifts all later draws. So in a
    model that has any, random tensors need only have the same mean and spread.
    """
    found = tensors_of(model)
    is_exact = all(tensor.numel() < LARGE for tensor in found.values())
    for name, expected in tensors_of(first_model(engine, defer=False).whole()).items():
        if torch.equal(found[name], expected):
            continue
        if is_exact or not _is_drawn_alike(found[name].double(), expected.double()):
            yield f"{name} starts with other values"


@torch.no_grad()
def means_for_sums(
    engine: Engine[Any], model: nn.Module, mixture: Mixture, device: torch.device
) -> Iterator[str]:
    """Name the loss terms that stay as they are when a micro-batch is doubled, though their count doubles."""
    job = step_jobs(mixture, 1, Ranks(device=device))[0]
    doubled = replace(job, picks=job.picks * 2)
    batches = list(load(engine, mixture.datasets, [job, doubled], 0, Ranks(device=device)))
    once, twice = (_forward(engine, model.eval(), batch, device).sums for batch in batches)
    for term in once:
        count_doubles = batches[1].counts[term] >= 1.9 * batches[0].counts[term] > 0
        if count_doubles and once[term] and 0.8 < twice[term] / once[term] < 1.25:
            yield f"the loss term {term!r} is a mean, and must be a sum over what `counts` counts"


def _is_drawn_alike(found: Tensor, expected: Tensor) -> bool:
    """Whether means and standard deviations agree to eight standard errors. A few values tell nothing."""
    if found.numel() < 16:
        return True
    error = 8 * max(found.std(), expected.std()) / found.numel() ** 0.5
    return bool(abs(found.mean() - expected.mean()) <= error and abs(found.std() - expected.std()) <= error)


def _term_factors(engine: Engine[Any], micro_batches: Sequence[MicroBatch]) -> dict[str, float]:
    """What each term's sum is multiplied by: its weight over its count in the whole step."""
    weights = engine.weights(micro_batches[0].job.context)
    counts = {term: sum(batch.counts[term] for batch in micro_batches) for term in weights}
    return {term: weights[term] / counts[term] for term in weights if weights[term] and counts[term]}


def _backpropagate(
    engine: Engine[Any],
    model: nn.Module,
    micro_batches: Sequence[MicroBatch],
    factors: dict[str, float],
    device: torch.device,
) -> tuple[float, dict[str, Tensor]]:
    """Accumulate a step's gradients, and return its loss and its summed statistics."""
    # Negatives from the whole step need all of it in one graph.
    is_one_graph = engine.negatives_span_step(micro_batches[0].job.context)
    graphs = [micro_batches] if is_one_graph else [[batch] for batch in micro_batches]
    total = 0.0
    statistics: dict[str, Any] = {}
    for graph in graphs:
        outcomes = [_forward(engine, model, micro_batch, device) for micro_batch in graph]
        loss = torch.stack([factor * _sum_of(term, outcomes) for term, factor in factors.items()]).sum()
        loss.backward()
        total += loss.item()
        for outcome in outcomes:
            for name, value in outcome.statistics.items():
                statistics[name] = statistics.get(name, 0) + value.detach().float()
    return total, statistics


def _forward(engine: Engine[Any], model: nn.Module, micro_batch: MicroBatch, device: torch.device) -> Outcome:
    Ranks(device=device).seed_generators(micro_batch.job.seed)
    return engine.losses(model, micro_batch.on(device))


def _sum_of(term: str, outcomes: Sequence[Outcome]) -> Tensor:
    """Add up one loss term. A contrastive one takes its negatives from all of the outcomes."""
    if term not in outcomes[0].pairs:
        return torch.stack([outcome.sums[term].float() for outcome in outcomes]).sum()
    pairs: list[Pairs] = [outcome.pairs[term] for outcome in outcomes]
    logits = (
        pairs[0].scale
        * torch.cat([pair.first for pair in pairs])
        @ torch.cat([pair.second for pair in pairs]).T
    )
    if pairs[0].bias is not None:
        is_pair = torch.eye(len(logits), device=logits.device)
        return functional.binary_cross_entropy_with_logits(logits + pairs[0].bias, is_pair, reduction="sum")
    targets = torch.arange(len(logits), device=logits.device)
    both_ways = [functional.cross_entropy(rows, targets, reduction="sum") for rows in (logits, logits.T)]
    return (both_ways[0] + both_ways[1]) / 2
