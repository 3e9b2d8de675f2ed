"""Train a task's model with DeepSpeed, alike at every ZeRO stage.

What happens to a gradient, in order:

1. `training/step.py` scales each loss term by weight × ranks / its count over the whole step.
2. `internals.robust_backward` backpropagates that, and tells DeepSpeed not to divide by the number of
   micro-batches. In fp16, DeepSpeed first multiplies it by the loss scale (`internals.LossScale`).
3. DeepSpeed sums the micro-batches' gradients in fp32 and averages them over the ranks, which cancels the
   factor of ranks.
4. In `ZeroEngine.step`, DeepSpeed divides by the loss scale, clips to `optim.clip` and runs AdamW. At stage
   0, `ZeroEngine` clips instead.

With `run.deterministic`, the loss has no factor of ranks, and `exact_gradients` sums, unscales and clips.
"""

import ctypes
import io
import logging
import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch

if not torch.cuda.device_count():
    os.environ.setdefault("DS_ACCELERATOR", "cpu")  # Said before the import, or every rank warns.

import deepspeed
from torch import Tensor, nn

from data_tools.errors import UserError
from ds_train.checkpoint.zero.state import ParameterState
from ds_train.distributed.ranks import Ranks
from ds_train.modeling.first_weights import FirstModel
from ds_train.modeling.modes import evaluation_mode
from ds_train.task import Engine
from ds_train.tensors.stored import StoredTensor
from ds_train.zero import internals, optimizer_state
from ds_train.zero.averaged_weights import averaged_weights
from ds_train.zero.ds_config import resolve_deepspeed
from ds_train.zero.exact_gradients import ExactGradients
from ds_train.zero.exact_sums import weights_fingerprint
from ds_train.zero.frozen_weights import FrozenWeights
from ds_train.zero.gathering import gathered_copy, should_gather
from ds_train.zero.groups import optimizer_groups
from ds_train.zero.optimizer import Optimizer
from ds_train.zero.passes import GradientWatch, Passes
from ds_train.zero.preparation import prepare_model, validate_config
from ds_train.zero.restoring import restore_parameter
from ds_train.zero.tuning import for_exact_sums, tuned

log = logging.getLogger(__name__)

Decision = TypeVar("Decision")
Skipped = Literal["non-finite gradient", "loss scale overflow"]


@dataclass(frozen=True)
class Update:
    """What an optimizer step did. `grad_norm` is from before clipping, and `loss_scale` is only for fp16."""

    grad_norm: float
    skipped: Skipped | None
    loss_scale: float | None = None


class ZeroEngine:
    """A task's model and optimizer, wrapped by DeepSpeed and filled with the first weights.

    Attributes:
        module: The task's own `nn.Module`.
        model: DeepSpeed's engine, through which forward passes must go.
        passes: Runs a step's forward and backward passes.
        loss_factor: What losses must be multiplied by, to make up for DeepSpeed's average over the ranks.
        frozen: The frozen parameters that are stored once per run, and not in `checkpoint_files`.
        gathers: Whether evaluation gets a whole model, which each rank may call as often as it likes.
    """

    def __init__(
        self,
        engine: Engine[Any],
        first: FirstModel,
        ranks: Ranks,
        total_steps: int,
        saved: Mapping[str, StoredTensor] | None = None,
    ) -> None:
        self._engine = engine
        self._ranks = ranks
        self._recipe = engine.recipe
        config = resolve_deepspeed(self._recipe, ranks.world, total_steps)
        self.stage: int = config["zero_optimization"]["stage"]

        internals.prepare_deepspeed(ranks.device)
        deepspeed.init_distributed(torch.distributed.get_backend(), verbose=False)
        validate_config(config, self._recipe.deepspeed)
        groups = optimizer_groups(engine, first.module)
        self.module = prepare_model(engine, first.module, config, ranks.device)
        sizes = {
            parameter: math.prod(internals.full_shape(parameter)) for parameter in self.module.parameters()
        }
        trained_sizes = [size for parameter, size in sizes.items() if parameter.requires_grad]
        config = tuned(config, trained_sizes, on_gpu=ranks.device.type == "cuda")
        if ranks.is_exact:
            _refuse_offload_from_gpu(config, ranks)
            config = for_exact_sums(config, self._recipe.precision)
        self.optimizer = Optimizer(groups, self._recipe.optim, total_steps, ranks)
        internals.vouch_for(Optimizer)
        gradients = GradientWatch(self.module)
        with redirect_stdout(io.StringIO()):  # Some set-ups print a page of memory figures.
            self.model = deepspeed.initialize(model=self.module, optimizer=self.optimizer, config=config)[0]
        _trim_heap()
        self.loss_factor = 1 if ranks.is_exact else ranks.world
        # Losses carry that factor. Taking it out of the scale makes fp16 gradients, and so
        # the steps that overflow, the same on any number of ranks.
        factor = self._recipe.train.micro_batches / self.loss_factor
        self._scale = internals.LossScale(self.model, factor) if self._recipe.precision == "fp16" else None
        self._load_weights(first, saved or {})
        optimizer_state.create_state(self.model, self.optimizer, ranks)
        self.frozen = FrozenWeights(
            self.module, self._recipe.precision, ranks, is_partitioned=self.stage == 3
        )
        _trim_heap()
        if first.summary:
            log.info("first weights: %s", first.summary)
        bucket_size = int(config["zero_optimization"]["reduce_bucket_size"])
        self._exact = (
            ExactGradients(self.model, self.optimizer, bucket_size, ranks) if ranks.is_exact else None
        )
        self.passes = Passes(self.model, gradients, self._exact, self._recipe, ranks)
        self.gathers = should_gather(self._recipe, self.model, sizes, ranks)
        log.info(
            "%s parameters in %s, ZeRO-%d on %d × %s",
            f"{sum(sizes.values()):,}",
            self._recipe.precision,
            self.stage,
            ranks.world,
            ranks.device.type,
        )

    def _load_weights(self, first: FirstModel, saved: Mapping[str, StoredTensor]) -> None:
        """Set every parameter, one at a time, so that no rank holds a second copy of the model.

        Masters get the fp32 values themselves; DeepSpeed would have started them from 16-bit weights.

        Args:
            saved: The weights of the sound checkpoint that `first` was restored from, if any. Each rank then
                reads only its own part of them.
        """
        for name, parameter in self.module.named_parameters():
            if name in saved:
                restore_parameter(self.model, self.optimizer, parameter, saved[name], self._ranks)
                continue
            value = first.value(name)
            internals.set_working_copy(parameter, value)
            owned = internals.owned_fragment(self.model, self.optimizer, parameter)
            if owned:
                owned.of(owned.flat).copy_(value.reshape(-1)[owned.start : owned.start + owned.size])
            del value  # Before the next one is computed.

    def load_optimizer(
        self, saved: Mapping[str, ParameterState], loss_scaler: dict[str, float], step: int
    ) -> None:
        """Fill this rank's part of the optimizer's state from a checkpoint of any layout.

        Args:
            saved: Each parameter's state, by name.
            loss_scaler: What the property `loss_scaler` gave when the checkpoint was saved.
            step: The checkpoint's step.
        """
        optimizer_state.load_state(self.model, self.optimizer, saved)
        if self._scale:
            self._scale.restore(loss_scaler)
        self.model.global_steps = step

    @property
    def loss_scaler(self) -> dict[str, float]:
        """The state of fp16's dynamic loss scaler, to save with a checkpoint. Empty if there is none."""
        return self._scale.state() if self._scale else {}

    def next_micro_batch(self) -> None:
        """Tell DeepSpeed that another micro-batch of the same step follows. No weight moves."""
        self.model.step()  # Between accumulation boundaries this only counts.

    def step(self, sums: Tensor, decide: Callable[[list[float]], Decision]) -> tuple[Update, Decision]:
        """Unscale, clip and apply the accumulated gradients, unless they are not finite.

        Args:
            sums: A vector on the device. It is read together with the gradient's norm, so that a step waits
                for the device only once.
            decide: Called with the values of `sums` before any weight moves.

        Returns:
            What the step did, and what `decide` returned.
        """
        take_step = self._step_partitioned if self.stage else self._step_unpartitioned
        result = (self._step_exactly if self._exact else take_step)(sums, decide)
        self.optimizer.check_groups_train()
        return result

    def _step_exactly(
        self, sums: Tensor, decide: Callable[[list[float]], Decision]
    ) -> tuple[Update, Decision]:
        """Step with the gradient and the norm that do not depend on the layout."""
        assert self._exact
        scale = self._scale.value if self._scale else None
        cause = self._cause_of_skipping()
        whole_scale = scale * self._recipe.train.micro_batches if scale else 1.0
        scaled_norm, decision = _read_and_decide(self._exact.norm(), sums, decide)
        norm = scaled_norm / whole_scale
        if not math.isfinite(norm):
            self.optimizer.move_only([])  # Stage 0 would not skip the step.
        with self._exact.hand_over(norm, whole_scale, self._recipe.optim.clip):
            self.model.step()
        self.optimizer.count_missed_steps()
        return Update(norm, None if math.isfinite(norm) else cause, scale), decision

    def _cause_of_skipping(self) -> Skipped:
        """Say what a gradient that is not finite would mean in the coming step."""
        return "loss scale overflow" if self._scale and self._scale.can_fall else "non-finite gradient"

    def _step_partitioned(
        self, sums: Tensor, decide: Callable[[list[float]], Decision]
    ) -> tuple[Update, Decision]:
        """Step at stages 1 to 3, where DeepSpeed unscales, clips, and skips non-finite gradients."""
        scale = self._scale.value if self._scale else None
        cause = self._cause_of_skipping()
        read = cache(lambda: _read_and_decide(internals.gradient_norm(self.model), sums, decide))
        self.optimizer.before_step = read
        self.model.step()
        norm, decision = read()
        if self.model.was_step_applied():
            self.optimizer.count_missed_steps()
            return Update(norm, None, scale), decision
        return Update(math.inf, cause, scale), decision

    def _step_unpartitioned(
        self, sums: Tensor, decide: Callable[[list[float]], Decision]
    ) -> tuple[Update, Decision]:
        """Clip and step at stage 0, where DeepSpeed would write non-finite gradients into the weights."""
        parameters = [parameter for parameter in self.module.parameters() if parameter.grad is not None]
        device_norm = nn.utils.get_total_norm(
            [parameter.grad for parameter in parameters if parameter.grad is not None]
        )
        norm, decision = _read_and_decide(device_norm, sums, decide)
        if not math.isfinite(norm):
            self.optimizer.move_only([])
        elif self._recipe.optim.clip:
            nn.utils.clip_grads_with_norm_(parameters, self._recipe.optim.clip, device_norm)
        self.model.step()
        self.optimizer.count_missed_steps()
        return Update(norm, None if math.isfinite(norm) else "non-finite gradient"), decision

    def fingerprint(self) -> str:
        """Return a short hash of the weights that train, the same on any layout. All ranks call this."""
        return weights_fingerprint(self.model, self.optimizer, self._ranks)

    @contextmanager
    def evaluating(self, gather: bool) -> Iterator[nn.Module]:
        """Yield the model in evaluation mode. Without `gather`, ZeRO-3 ranks must call it equally often."""
        with evaluation_mode(self.module):
            if self.stage < 3:
                yield self.module
            else:
                yield gathered_copy(self._engine, self.model) if gather else self.model

    def averaged(self) -> AbstractContextManager[None]:
        """Return a context manager in which the model has the weights that `optim.ema` has averaged."""
        return averaged_weights(self.model, self.optimizer, self._ranks)

    def checkpoint_files(self) -> dict[str, Any]:
        """Return this rank's DeepSpeed checkpoint files, by name. Their tensors are live, not copies."""
        optimizer_state.record_missed_steps(self.model, self.optimizer)
        # At stage 0 nothing else says which parameter each optimizer state belongs to.
        client_state = {"parameter_names": self.optimizer.names}
        stored_apart = set(self.frozen.parameters.values())
        files = internals.capture_checkpoint(self.model, client_state, stored_apart)
        return {
            name: self.frozen.leave_out(content) if stored_apart and "module" in content else content
            for name, content in files.items()
        }

    def close(self) -> None:
        """Remove DeepSpeed's hooks, and free its memory."""
        self.model.destroy()
        internals.restore_linear()


def _refuse_offload_from_gpu(config: dict[str, Any], ranks: Ranks) -> None:
    """Raise UserError if the optimizer would run on the CPU, and so round otherwise than on the GPU."""
    offload = config["zero_optimization"].get("offload_optimizer") or {}
    if ranks.device.type == "cuda" and offload.get("device") == "cpu":
        raise UserError(
            "run.deterministic cannot offload the optimizer from a GPU, because a CPU rounds its steps "
            "differently. Use deepspeed=zero2 or zero3, or set run.deterministic=false."
        )


def _read_and_decide(
    norm: Tensor | float, sums: Tensor, decide: Callable[[list[float]], Decision]
) -> tuple[float, Decision]:
    """Read `norm` and `sums` from the device in one transfer. Return the norm and `decide`'s result."""
    *values, norm_value = torch.cat(
        [sums, torch.as_tensor(norm).view(1).to(sums, non_blocking=True)]
    ).tolist()
    return norm_value, decide(values)


def _trim_heap() -> None:
    """Hand freed host memory back to the system. glibc would keep the partitions that DeepSpeed flattened."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)


def conversion_script() -> Path:
    """Return the path of DeepSpeed's zero_to_fp32.py, which users look for beside a checkpoint."""
    return Path(deepspeed.__file__).parent / "utils" / "zero_to_fp32.py"
