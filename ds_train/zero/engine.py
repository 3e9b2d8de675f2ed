"""A task's model under DeepSpeed, behaving alike at every ZeRO stage."""

import io
import logging
import math
import os
from bisect import insort
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal, TypeVar

import psutil
import torch

if not torch.cuda.device_count():
    os.environ.setdefault("DS_ACCELERATOR", "cpu")  # Said before the import, or every rank warns.

import deepspeed
from pydantic import ValidationError
from torch import Tensor, nn

from data_tools.errors import UserError
from ds_train.checkpoint.zero.state import ParameterState
from ds_train.distributed import launch
from ds_train.distributed.ranks import Ranks
from ds_train.modeling.blocks import compile_blocks, find_blocks, recompute_blocks
from ds_train.modeling.building import empty_model
from ds_train.modeling.constants import move_constants, share_constants
from ds_train.modeling.extra_state import copy_extra_state, save_extra_state_as_tensors
from ds_train.modeling.first_weights import FirstModel
from ds_train.modeling.modes import evaluation_mode, start_training
from ds_train.modeling.precision import DTYPES, accept_fp32_inputs
from ds_train.task import Engine
from ds_train.zero import internals
from ds_train.zero.ds_config import resolve_deepspeed
from ds_train.zero.memory_layout import keep_channels_last, keep_recurrent_weights_in_place
from ds_train.zero.optimizer import MISSED_STEPS, Optimizer, Stretch
from ds_train.zero.passes import GradientWatch, Passes
from ds_train.zero.running_statistics import unsync_batch_norms
from ds_train.zero.tuning import gathered_copy_fits, tuned

log = logging.getLogger(__name__)

Decision = TypeVar("Decision")
Skipped = Literal["non-finite gradient", "loss scale overflow"]


@dataclass(frozen=True)
class Update:
    grad_norm: float
    skipped: Skipped | None
    loss_scale: float | None = None


class ZeroEngine:
    def __init__(self, engine: Engine[Any], first: FirstModel, ranks: Ranks, total_steps: int) -> None:
        self._engine, self._recipe = engine, engine.recipe
        config = resolve_deepspeed(self._recipe, ranks.world, total_steps)
        self.stage: int = config["zero_optimization"]["stage"]

        internals.prepare_deepspeed(ranks.device)
        deepspeed.init_distributed(torch.distributed.get_backend(), verbose=False)
        self._validate(config)
        self.module = self._prepare(first.module, config, ranks.device)
        sizes = {one: math.prod(internals.full_shape(one)) for one in self.module.parameters()}
        config = tuned(
            config, [sizes[one] for one in sizes if one.requires_grad], ranks.device.type == "cuda"
        )
        self.optimizer = Optimizer(self.module, engine.parameter_group, self._recipe.optim, total_steps)
        gradients = GradientWatch(self.module)
        with redirect_stdout(io.StringIO()):  # Some set-ups print a page of memory figures.
            self.model = deepspeed.initialize(
                model=self.module, optimizer=self.optimizer.adamw, config=config
            )[0]
        # Losses carry a factor of the world size. Taking it out of the scale makes fp16 gradients, and so
        # the steps that overflow, the same on any number of ranks.
        factor = self._recipe.train.micro_batches / ranks.world
        self._scale = internals.LossScale(self.model, factor) if self._recipe.precision == "fp16" else None
        # Created now and not at the first step, so that every checkpoint has them and resuming can fill them.
        for _, tensor in internals.optimized_tensors(self.model, self.optimizer.adamw):
            moments = {name: torch.zeros_like(tensor) for name in ("exp_avg", "exp_avg_sq")}
            self.optimizer.adamw.state[tensor] = {"step": torch.zeros((), device=tensor.device), **moments}
            self.optimizer.stretches[tensor] = []
        self._load_weights(first)
        if first.summary:
            log.info("first weights: %s", first.summary)
        self.passes = Passes(self.model, gradients, self._recipe.train, ranks)
        # Whether evaluation gets a whole model, which each rank may call as often as it likes.
        self.gathers = self._decide_gathering(sizes, ranks)
        log.info(
            "%s parameters in %s, ZeRO-%d on %d × %s",
            f"{sum(sizes.values()):,}",
            self._recipe.precision,
            self.stage,
            ranks.world,
            ranks.device.type,
        )

    def _validate(self, config: dict[str, Any]) -> None:
        try:
            deepspeed.DeepSpeedConfig(config)
        except ValidationError as error:
            problems = (
                f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in error.errors()
            )
            raise UserError(f"{self._recipe.deepspeed}: DeepSpeed refuses {'; '.join(problems)}") from None
        except (AssertionError, ValueError, TypeError) as error:
            raise UserError(f"{self._recipe.deepspeed}: DeepSpeed refuses it: {error}") from None

    def _prepare(self, module: nn.Module, config: dict[str, Any], device: torch.device) -> nn.Module:
        """Put the model on the device, with memory for its parameters but no values in them yet."""
        train, dtype = self._recipe.train, DTYPES[self._recipe.precision]
        keep_channels_last(module)
        keep_recurrent_weights_in_place(module)
        partition = internals.partitioner(config, dtype) if self.stage == 3 else None
        for parameter in module.parameters():
            parameter.data = torch.empty(parameter.shape, dtype=dtype, device=device)
            if partition:
                partition(parameter)
        move_constants(module, device)
        unsync_batch_norms(module)
        save_extra_state_as_tensors(module)
        accept_fp32_inputs(module, dtype, custom_modules=not train.compile)
        if train.compile:
            compile_blocks(self._blocks(module, "train.compile"))
        if train.checkpoint_activations:
            recompute_blocks(self._blocks(module, "train.checkpoint_activations"))
        return start_training(module)

    def _blocks(self, module: nn.Module, key: str) -> list[nn.Module]:
        blocks = list(self._engine.blocks(module)) or find_blocks(module)
        if not blocks:
            raise UserError(
                f"{key}=true would do nothing, because {type(module).__name__} has no repeated blocks. "
                f"Return the modules that it should apply to from Engine.blocks, or set {key}=false."
            )
        return blocks

    def _decide_gathering(self, sizes: Mapping[nn.Parameter, int], ranks: Ranks) -> bool:
        if self._recipe.eval.gather is not None or self.stage < 3:
            return self._recipe.eval.gather is not False
        trained_size = sum(size for parameter, size in sizes.items() if parameter.requires_grad)
        if ranks.device.type == "cuda":
            memory = torch.cuda.get_device_properties(ranks.device).total_memory
            trained_size = 0 if self.model.zero_cpu_offload() else trained_size
        else:
            memory = psutil.virtual_memory().total // launch.local_world()
        weight_bytes = sum(sizes.values()) * DTYPES[self._recipe.precision].itemsize
        fits = all(ranks.gather(gathered_copy_fits(weight_bytes, trained_size, ranks.world, memory)))
        if not fits:
            log.info("the model is too large to gather, so evaluations give only losses; see eval.gather")
        return fits

    def _load_weights(self, first: FirstModel) -> None:
        """Set every parameter, one at a time, so that no rank holds a second copy of the model.

        Masters get the fp32 values themselves; DeepSpeed would have started them from 16-bit weights.
        """
        for name, parameter in self.module.named_parameters():
            value = first.value(name)
            internals.set_working_copy(parameter, value)
            if owned := internals.owned_fragment(self.model, self.optimizer.adamw, parameter):
                owned.of(owned.flat).copy_(value.reshape(-1)[owned.start : owned.start + owned.size])
                insort(
                    self.optimizer.stretches[owned.flat],
                    Stretch(owned.offset, owned.offset + owned.size, name),
                )
            del value  # Before the next one is computed.

    def load_optimizer(
        self, saved: Mapping[str, ParameterState], loss_scaler: dict[str, float], step: int
    ) -> None:
        adamw = self.optimizer.adamw
        if frozen := [name for names in self.optimizer.names for name in names if name not in saved]:
            raise UserError(
                f"the checkpoint did not train {frozen[0]}; start from it with init.weights instead"
            )
        for group, tensor in internals.optimized_tensors(self.model, adamw):
            adamw.state[tensor]["step"].fill_(saved[self.optimizer.names[group][0]].step)
        self.optimizer.trained = {
            group for group, names in enumerate(self.optimizer.names) if saved[names[0]].step
        }
        for names, missed_steps in zip(self.optimizer.names, self.optimizer.missed_steps, strict=True):
            missed_steps.update(saved[names[0]].scalars.get(MISSED_STEPS, {}))
        for name, parameter in self.module.named_parameters():
            if (owned := internals.owned_fragment(self.model, adamw, parameter)) and owned.size:
                for key, moment in saved[name].moments.items():
                    values = moment.read(owned.start, owned.start + owned.size)
                    owned.of(adamw.state[owned.flat][key]).copy_(torch.tensor(values))
        if self._scale:
            self._scale.restore(loss_scaler)
        self.model.global_steps = step

    @property
    def loss_scaler(self) -> dict[str, float]:
        return self._scale.state() if self._scale else {}

    def next_micro_batch(self) -> None:
        self.model.step()  # Between accumulation boundaries this only counts.

    def step(self, sums: Tensor, decide: Callable[[list[float]], Decision]) -> tuple[Update, Decision]:
        """Clip and apply the accumulated gradients, unless they are not finite.

        `decide` gets the values of `sums` before any weight moves. They are read from the device together
        with the gradient's norm, so that a step waits for it only once.
        """
        take_step = self._step_partitioned if self.stage else self._step_unpartitioned
        result = take_step(sums, decide)
        self.optimizer.check_groups_train()
        return result

    def _step_partitioned(
        self, sums: Tensor, decide: Callable[[list[float]], Decision]
    ) -> tuple[Update, Decision]:
        scale, may_be_overflow = (self._scale.value, self._scale.can_fall) if self._scale else (None, False)
        read = cache(lambda: _read(internals.gradient_norm(self.model), sums, decide))
        self.optimizer.before_step = read
        self.model.step()
        norm, decision = read()
        if self.model.was_step_applied():
            self.optimizer.count_missed_steps()
            return Update(norm, None, scale), decision
        cause: Skipped = "loss scale overflow" if may_be_overflow else "non-finite gradient"
        return Update(math.inf, cause, scale), decision

    def _step_unpartitioned(
        self, sums: Tensor, decide: Callable[[list[float]], Decision]
    ) -> tuple[Update, Decision]:
        """At stage 0, DeepSpeed would write non-finite gradients into the weights."""
        parameters = [parameter for parameter in self.module.parameters() if parameter.grad is not None]
        on_device = nn.utils.get_total_norm([one.grad for one in parameters if one.grad is not None])
        norm, decision = _read(on_device, sums, decide)
        if not math.isfinite(norm):
            self.optimizer.move_only([])
        elif self._recipe.optim.clip:
            nn.utils.clip_grads_with_norm_(parameters, self._recipe.optim.clip, on_device)
        self.model.step()
        self.optimizer.count_missed_steps()
        return Update(norm, None if math.isfinite(norm) else "non-finite gradient"), decision

    @contextmanager
    def evaluating(self, gather: bool) -> Iterator[nn.Module]:
        """The model in evaluation mode. Without `gather`, ZeRO-3 ranks must call it in step."""
        with evaluation_mode(self.module):
            yield self.module if self.stage < 3 else self._gathered_copy() if gather else self.model

    def _gathered_copy(self) -> nn.Module:
        """A plain module without ZeRO's hooks, so that each rank can call it as often as it likes."""
        copy = empty_model(self._engine)
        keep_channels_last(copy)
        self.model.empty_partition_cache()
        whole = {}
        for parameter in self.module.parameters():
            with deepspeed.zero.GatheredParameters(parameter):
                whole[parameter] = nn.Parameter(parameter.detach().clone(), requires_grad=False)
        for module, twin in zip(self.module.modules(), copy.modules(), strict=True):
            for key, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
                setattr(twin, key, whole[parameter])
        share_constants(self.module, copy)
        copy_extra_state(self.module, copy)
        accept_fp32_inputs(copy, DTYPES[self._recipe.precision])
        return copy.eval()

    def checkpoint_files(self) -> dict[str, Any]:
        """The name and content of each of this rank's native files. The tensors are the live ones."""
        adamw = self.optimizer.adamw
        missed_steps = [dict(counts) for counts in self.optimizer.missed_steps]
        for group, tensor in internals.optimized_tensors(self.model, adamw):
            if missed_steps[group]:
                adamw.state[tensor][MISSED_STEPS] = missed_steps[group]
        # At stage 0 nothing else says which parameter each optimizer state belongs to.
        return internals.capture_checkpoint(self.model, {"parameter_names": self.optimizer.names})

    def close(self) -> None:
        self.model.destroy()


def _read(
    norm: Tensor | float, sums: Tensor, decide: Callable[[list[float]], Decision]
) -> tuple[float, Decision]:
    *values, last = torch.cat([sums, torch.as_tensor(norm).view(1).to(sums, non_blocking=True)]).tolist()
    return last, decide(values)


def conversion_script() -> Path:
    """DeepSpeed puts a copy of this beside its checkpoints, and users look for it there."""
    return Path(deepspeed.__file__).parent / "utils" / "zero_to_fp32.py"
