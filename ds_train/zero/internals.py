"""Every use of DeepSpeed's private names. tests/integration/test_internals.py checks each assumption.

In this module, `engine` is DeepSpeed's engine and not a task's.
"""

import importlib
import math
import warnings
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple
from unittest.mock import patch

import deepspeed
import torch
from deepspeed.runtime import compiler
from deepspeed.runtime.checkpoint_engine.torch_checkpoint_engine import TorchCheckpointEngine
from deepspeed.runtime.zero import parameter_offload
from deepspeed.runtime.zero import utils as zero_utils
from deepspeed.runtime.zero.linear import zero3_linear_wrap
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer
from deepspeed.utils import z3_leaf_module
from torch import Tensor, nn
from torch.nn import functional

_TORCH_LINEAR = functional.linear
_SCALER_COUNTERS = ("cur_iter", "last_overflow_iter", "cur_hysteresis")


def prepare_deepspeed(device: torch.device) -> None:
    """Silence DeepSpeed's needless warnings, and let it run on any CPU. Call this before it starts."""
    # DeepSpeed's use of older collectives is nothing that a user can act on.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    zero_utils.warned = True  # Of outputs whose type it does not know, which `stage3` looks into.
    _import_muon_uncompiled()
    if device.type == "cpu":
        # Otherwise start-up compiles a shared-memory collective, and fails where there is no compiler.
        deepspeed.ops.__compatible_ops__ = {}
        # torch runs fp16 on any CPU, if slowly; DeepSpeed only allows it where oneDNN does.
        deepspeed.get_accelerator().is_fp16_supported = lambda: True


def _import_muon_uncompiled() -> None:
    """Import DeepSpeed's own Muon, which ZeRO always looks for and no run uses, without `torch.compile`.

    Its decorators would import torch's whole compiler, which is a fifth of a small job's start.
    """
    compile_decorator = compiler.compile
    compiler.compile = lambda: lambda function: function
    try:
        importlib.import_module("deepspeed.runtime.zero.muon.original_muon")
    finally:
        compiler.compile = compile_decorator


def vouch_for(optimizer_type: type[torch.optim.Optimizer]) -> None:
    """Add an optimizer to those that ZeRO runs without a warning."""
    if optimizer_type not in zero_utils.ZERO_SUPPORTED_OPTIMIZERS:
        zero_utils.ZERO_SUPPORTED_OPTIMIZERS.append(optimizer_type)


def partitioner(config: dict[str, Any], dtype: torch.dtype) -> Callable[[nn.Parameter], None]:
    """Return a function that turns one parameter into a ZeRO-3 parameter, and keeps only this rank's part.

    Given a whole model, `zero.Init` would need all of it in memory, and would broadcast every parameter.
    """
    converter = deepspeed.zero.Init(module=nn.Module(), config_dict_or_path=config, dtype=dtype)

    def partition(parameter: Any) -> None:
        converter._convert_to_deepspeed_param(parameter)
        parameter.partition()

    return partition


def gradient_norm(engine: Any) -> Tensor | float:
    """Return the gradient norm of the step under way. The public method tells only after the step."""
    return engine.optimizer._global_grad_norm


def full_shape(tensor: Tensor) -> tuple[int, ...]:
    """Return a parameter's shape, even if ZeRO-3 has partitioned it."""
    return tuple(getattr(tensor, "ds_shape", tensor.shape))


@dataclass(frozen=True)
class Fragment:
    """The stretch of one parameter that this rank's optimizer owns."""

    # The tensor that the optimizer sees, and where the stretch lies in it.
    flat: Tensor
    offset: int
    # Where the stretch lies in the flattened parameter.
    start: int
    size: int

    def of(self, tensor: Tensor) -> Tensor:
        """Return a view of the fragment within `flat`, or within a tensor laid out like it."""
        return tensor.detach().view(-1).narrow(0, self.offset, self.size)


def optimized_tensors(engine: Any, optimizer: torch.optim.Optimizer) -> list[tuple[int, Tensor]]:
    """Return (index of its parameter group, tensor) for each tensor that the optimizer steps on this rank."""
    if engine.zero_optimization_stage() == 3:
        flats = engine.optimizer.fp32_partitioned_groups_flat
        return [(engine.optimizer.sub_group_to_group_id[index], flat) for index, flat in enumerate(flats)]
    return [
        (index, tensor) for index, group in enumerate(optimizer.param_groups) for tensor in group["params"]
    ]


def owned_fragment(engine: Any, optimizer: torch.optim.Optimizer, parameter: Any) -> Fragment | None:
    """Locate this rank's fp32 master weights of a parameter. Return None if it has none, or is frozen."""
    stage = engine.zero_optimization_stage()
    if not parameter.requires_grad:
        return None
    if stage == 0:
        return Fragment(parameter, 0, 0, parameter.numel())
    if stage == 3:
        zero = engine.optimizer
        sub_group, offset, _ = zero.grad_position[zero.get_param_id(parameter)]
        return Fragment(zero.fp32_partitioned_groups_flat[sub_group], offset, *own_partition(parameter))
    mapping = parameter._hp_mapping
    if mapping is None:
        return None
    flat = optimizer.param_groups[mapping.param_group_index]["params"][0]
    in_parameter = mapping.lp_fragment_address
    return Fragment(flat, mapping.hp_fragment_address.start, in_parameter.start, in_parameter.numel)


def own_partition(parameter: Any) -> tuple[int, int]:
    """Return the start and size of this rank's part of a ZeRO-3 parameter, without its padding."""
    length = parameter.ds_tensor.ds_numel
    start = min(length * torch.distributed.get_rank(), parameter.ds_numel)
    return start, min(length, parameter.ds_numel - start)


def working_copy(parameter: nn.Parameter) -> Tensor:
    """Return the weights that the forward pass uses. Under ZeRO-3 that is this rank's flat, padded part."""
    return getattr(parameter, "ds_tensor", parameter).detach()


def set_working_copy(parameter: nn.Parameter, value: Tensor) -> None:
    """Set the weights that the forward pass uses. Under ZeRO-3 that is only this rank's part."""
    part = getattr(parameter, "ds_tensor", None)
    if part is None:
        parameter.data.copy_(value)
        return
    start, size = own_partition(parameter)
    part.data[:size].copy_(value.reshape(-1)[start : start + size])
    part.data[size:].zero_()


def robust_backward(engine: Any) -> Callable[[Tensor], None]:
    """Return a function that backpropagates a loss, whatever the model returned and however often it ran.

    DeepSpeed would prepare for a backward pass once for each call of the model whose output it can look into.
    It would also divide the loss by the number of micro-batches, which the step's own scaling already covers.
    """
    prepare = engine._backward_prologue
    engine._backward_prologue = lambda: None

    def backward(loss: Tensor) -> None:
        loss.register_hook(lambda gradient: prepare())
        engine.backward(loss, scale_wrt_gas=False)

    return backward


def reduces_during_backward(engine: Any) -> bool:
    """Whether gradients are sent in the order in which they arrive, which all ranks must then share."""
    is_overlapped = isinstance(engine.optimizer, DeepSpeedZeroOptimizer) and engine.optimizer.overlap_comm
    return engine.zero_optimization_stage() >= 2 or is_overlapped


def pad_missing_gradients(engine: Any, from_all_ranks: Callable[[list[int]], list[list[int]]]) -> None:
    """Make ZeRO-1 send zeros for the gradients that only other ranks have. It would leave them out.

    Stage 0 and the optimizer for bf16 always send every gradient.
    """
    zero = engine.optimizer
    if not isinstance(zero, DeepSpeedZeroOptimizer):
        return
    parameters = [parameter for group in zero.bit16_groups for parameter in group]
    reduce_gradients = zero.reduce_gradients

    def pad_and_reduce(**options: Any) -> None:
        missing = [
            index
            for index, parameter in enumerate(parameters)
            if zero.get_gradient_for_reduction(parameter) is None
        ]
        missing_everywhere = set(missing).intersection(*from_all_ranks(missing))
        for index in missing:
            if index not in missing_everywhere:
                parameters[index].grad = torch.zeros_like(parameters[index])
                zero.process_gradients(parameters[index], None)
        reduce_gradients(**options)

    zero.reduce_gradients = pad_and_reduce


def divert_gradients(engine: Any, take: Callable[[nn.Parameter], None] | None) -> Callable[[float], None]:
    """Stop DeepSpeed from summing, measuring and clipping gradients. It steps with each partition's `grad`.

    Args:
        take: Called with each parameter whose gradient DeepSpeed would now send. Without it, gradients stay
            in `grad`.

    Returns:
        A function that tells DeepSpeed the coming step's norm, by which it skips steps and moves the scale.
    """
    zero = engine.optimizer
    stage = engine.zero_optimization_stage()
    norm = torch.zeros(())
    engine.enable_backward_allreduce = False
    if stage:
        zero.has_overflow = lambda *_, **__: False
        zero.unscale_and_clip_grads = lambda *_: None
    if stage in (1, 2):
        zero.process_gradients = lambda parameter, group: take and take(parameter)
        zero.scaled_global_norm = lambda: norm
        zero._get_preflattened_grad_partition = lambda group: zero.single_partition_of_fp32_groups[group].grad
    elif stage == 3:
        zero.reduce_ready_partitions_and_remove_grads = take
        zero._get_norm_groups = lambda: [norm]
        zero._fill_missing_grad_partitions = lambda: None
        zero._prepare_fp32_grad_for_sub_group = lambda sub_group: None
        # Its own memory for gradients is not needed.
        zero.grad_partitions_flat_buffer = None
        zero.grad_partitions_flat_buffers.clear()
        zero._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition.clear()

    def set_norm(value: float) -> None:
        norm.fill_(1.0 if math.isfinite(value) else math.inf)  # Only whether it is finite matters.

    return set_norm


def stage3_linear() -> AbstractContextManager[Any]:
    """Return a context manager in which `functional.linear` is ZeRO-3's, which keeps no gathered weight."""
    return patch.object(functional, "linear", zero3_linear_wrap)


def restore_linear() -> None:
    """Put torch's `functional.linear` back. ZeRO-3 replaces it for the whole process."""
    functional.linear = _TORCH_LINEAR


def boundary_modules(model: nn.Module) -> list[nn.Module]:
    """Return the modules on whose inputs and outputs ZeRO-3 puts nodes: all but those in a "leaf module"."""
    leaves = [module for module in model.modules() if z3_leaf_module(module)]
    inside = {part for leaf in leaves for part in leaf.modules() if part is not leaf}
    return [module for module in model.modules() if module not in inside]


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Apply a function to the tensors in a value, going into just the containers that ZeRO-3 goes into."""
    return zero_utils.apply_to_tensors_only(function, value)


def replace_input_hook(module: Any, choose: Callable[[Any, Callable[[Tensor], Tensor]], Any]) -> None:
    """Let `choose(inputs, add_node)` decide which inputs get the node that ends a ZeRO-3 backward pass."""

    def hook(module: Any, inputs: Any) -> Any:
        module.ds_grads_remaining = 0
        return choose(inputs, partial(map_tensors, module.post_bwd_fn.apply))

    for key, original in module._forward_pre_hooks.items():
        if getattr(original, "__name__", "") == "_post_backward_module_hook":
            module._forward_pre_hooks[key] = hook


def is_partitioned(value: Any) -> bool:
    """Whether this is a ZeRO-3 parameter that holds no values at the moment."""
    return isinstance(value, nn.Parameter) and vars(value).get("ds_status") == ZeroParamStatus.NOT_AVAILABLE


def is_hooked(module: nn.Module) -> bool:
    """Whether ZeRO-3 gathers for this module. It gathers for one of its "leaf modules" as a whole."""
    return "pre_bwd_fn" in vars(module)


def is_in_leaf_module(parameter: nn.Parameter) -> bool:
    return hasattr(parameter, "ds_z3_leaf_module")


def before_backward(module: Any) -> Callable[[Tensor], Tensor]:
    """Return an identity function whose backward pass has ZeRO-3 gather the module's weights."""
    return module.pre_bwd_fn.apply


class Fetch(NamedTuple):
    """A moment in a forward pass at which ZeRO-3 may communicate, or changes what it will fetch later."""

    # The model's call starts, a module is entered or left, or a module reads another's parameter.
    action: Literal["start", "enter", "leave", "borrow"]
    # The module, or the borrowed parameter.
    target: Any


@contextmanager
def reporting_fetches(engine: Any, report: Callable[[Fetch], None]) -> Iterator[None]:
    """Call `report` before each `Fetch` that happens in this block."""
    offload = engine.optimizer.parameter_offload
    places = {
        "start": (offload.param_coordinator, "reset_step"),
        "enter": (offload, "pre_sub_module_forward_function"),
        "leave": (offload, "post_sub_module_forward_function"),
        "borrow": (parameter_offload, "register_external_parameter"),
    }

    def reporting(action: Any, original: Callable[..., None]) -> Callable[..., None]:
        def call(*args: Any) -> None:
            report(Fetch(action, args[-1] if args else engine.module))
            original(*args)

        return torch.compiler.disable(call)

    depth = len(parameter_offload.FWD_MODULE_STACK)
    with ExitStack() as stack:
        for action, (owner, name) in places.items():
            original = getattr(owner, name)
            stack.callback(setattr, owner, name, original)
            setattr(owner, name, reporting(action, original))
        try:
            yield
        finally:
            del parameter_offload.FWD_MODULE_STACK[depth:]  # A pass that was broken off leaves entries.


def repeat_fetches(engine: Any, fetches: Iterable[Fetch]) -> None:
    """Gather and release weights as a forward pass did, without computing anything."""
    offload = engine.optimizer.parameter_offload
    for action, module in fetches:
        if action == "start":
            offload.param_coordinator.reset_step()
        elif action == "enter":
            offload.pre_sub_module_forward_function(module)
            parameter_offload.FWD_MODULE_STACK.pop()
        else:
            offload.post_sub_module_forward_function(module)


class _Capture(TorchCheckpointEngine):
    """A checkpoint engine that keeps each file's content in memory instead of writing it."""

    def __init__(self) -> None:
        super().__init__()
        self.files: dict[str, Any] = {}

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        pass

    def save(self, state_dict: Any, path: str) -> None:
        self.files[Path(path).name] = state_dict


def capture_checkpoint(
    engine: Any, client_state: dict[str, Any], stored_apart: Collection[nn.Parameter] = frozenset()
) -> dict[str, Any]:
    """Return what `save_checkpoint` would write, by file name. No disk is touched, so no rank fails alone.

    Args:
        client_state: Further entries for the model's file.
        stored_apart: A set of frozen parameters to leave out of `frozen_param_fragments`, for which
            DeepSpeed would copy them to the host. Its own option leaves out all or none.
    """
    describe_frozen = engine._get_zero_frozen_param_attributes

    def describe_the_rest(describe: Callable[[nn.Parameter], Any]) -> dict[str, Any] | None:
        described = describe_frozen(lambda tensor: None if tensor in stored_apart else describe(tensor))
        return OrderedDict((name, value) for name, value in described.items() if value is not None) or None

    if stored_apart:
        engine._get_zero_frozen_param_attributes = describe_the_rest
    original = engine.checkpoint_engine
    engine.checkpoint_engine = capture = _Capture()
    engine._copy_recovery_script = lambda folder: None
    try:
        engine.save_checkpoint("unwritten", "checkpoint", client_state=client_state, save_latest=False)
    finally:
        engine.checkpoint_engine = original
        del engine._copy_recovery_script
        vars(engine).pop("_get_zero_frozen_param_attributes", None)
    return capture.files


class LossScale:
    """DeepSpeed's fp16 loss scaler, whose scale is kept `factor` times the one that a run sees and saves."""

    def __init__(self, engine: Any, factor: float) -> None:
        self._scaler = engine.optimizer.loss_scaler
        self._factor = factor
        self._scaler.cur_scale *= factor
        if self._scaler.dynamic:
            self._scaler.min_scale *= factor
            # DeepSpeed would raise at the lowest scale; the trainer counts those steps as non-finite.
            self._scaler.raise_error_at_min_scale = False

    @property
    def value(self) -> float:
        """The loss scale as the run logs it, which is the same on any number of ranks."""
        return self._scaler.cur_scale / self._factor

    @property
    def can_fall(self) -> bool:
        """Whether an overflow would lower the scale. At its floor, the gradient itself is not finite."""
        return self._scaler.dynamic and self._scaler.cur_scale > self._scaler.min_scale

    def state(self) -> dict[str, float]:
        """Return the scale and the counters that a checkpoint keeps. A static scale has none."""
        if not self._scaler.dynamic:
            return {}
        return {"scale": self.value, **{name: getattr(self._scaler, name) for name in _SCALER_COUNTERS}}

    def restore(self, state: dict[str, float]) -> None:
        """Go back to what `state` returned, on any number of ranks."""
        if state and self._scaler.dynamic:
            self._scaler.cur_scale = state["scale"] * self._factor
            for name in _SCALER_COUNTERS:
                setattr(self._scaler, name, state[name])
