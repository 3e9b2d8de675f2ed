"""Check the config and prepare the model, before DeepSpeed is handed either."""

import logging
from typing import Any

import deepspeed
import torch
from pydantic import ValidationError
from torch import nn

from data_tools.errors import UserError
from ds_train.modeling.blocks import compile_blocks, find_blocks, recompute_blocks
from ds_train.modeling.constants import move_constants
from ds_train.modeling.extra_state import save_extra_state_as_tensors
from ds_train.modeling.modes import start_training
from ds_train.modeling.precision import DTYPES, accept_fp32_inputs
from ds_train.task import Engine
from ds_train.zero import internals
from ds_train.zero.memory_layout import keep_channels_last, keep_recurrent_weights_in_place
from ds_train.zero.running_statistics import unsync_batch_norms

log = logging.getLogger(__name__)


def validate_config(config: dict[str, Any], source: str) -> None:
    """Have DeepSpeed check its config, and turn a complaint into a UserError that names `source`."""
    try:
        deepspeed.DeepSpeedConfig(config)
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in error.errors())
        raise UserError(f"{source}: DeepSpeed refuses {'; '.join(problems)}") from None
    except (AssertionError, ValueError, TypeError) as error:
        raise UserError(f"{source}: DeepSpeed refuses it: {error}") from None


def prepare_model(
    engine: Engine[Any], module: nn.Module, config: dict[str, Any], device: torch.device
) -> nn.Module:
    """Put the model on the device, with memory for its parameters but no values in them yet."""
    train = engine.recipe.train
    dtype = DTYPES[engine.recipe.precision]
    compiles = engine.recipe.compiles(on_gpu=device.type == "cuda")
    keep_channels_last(module)
    keep_recurrent_weights_in_place(module)
    partition = internals.partitioner(config, dtype) if config["zero_optimization"]["stage"] == 3 else None
    for parameter in module.parameters():
        parameter.data = torch.empty(parameter.shape, dtype=dtype, device=device)
        if partition:
            partition(parameter)
    move_constants(module, device)
    unsync_batch_norms(module)
    save_extra_state_as_tensors(module)
    accept_fp32_inputs(module, dtype, custom_modules=not compiles)
    if train.compile is True and not compiles:
        log.info("run.deterministic turns train.compile off")
    if compiles:
        log.info("compiling the model's blocks, which makes the first step slow")
        compile_blocks(_blocks(engine, module, "train.compile"))
    if train.checkpoint_activations:
        recompute_blocks(_blocks(engine, module, "train.checkpoint_activations"))
    return start_training(module)


def _blocks(engine: Engine[Any], module: nn.Module, key: str) -> list[nn.Module]:
    """Return the model's repeated blocks, to which the recipe's `key` applies."""
    blocks = list(engine.blocks(module)) or find_blocks(module)
    if not blocks:
        raise UserError(
            f"{key}=true would do nothing, because {type(module).__name__} has no repeated blocks. "
            f"Return the modules that it should apply to from Engine.blocks, or set {key}=false."
        )
    return blocks
