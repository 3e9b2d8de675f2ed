"""Give each rank a whole copy of a ZeRO-3 model to evaluate with, if there is room for one."""

import logging
from collections.abc import Mapping
from typing import Any

import deepspeed
import psutil
import torch
from torch import nn

from ds_train.config import Recipe
from ds_train.distributed import launch
from ds_train.distributed.ranks import Ranks
from ds_train.modeling.building import empty_model
from ds_train.modeling.constants import share_constants
from ds_train.modeling.extra_state import copy_extra_state
from ds_train.modeling.precision import DTYPES, accept_fp32_inputs
from ds_train.task import Engine
from ds_train.zero.memory_layout import keep_channels_last
from ds_train.zero.tuning import gathered_copy_fits

log = logging.getLogger(__name__)


def should_gather(recipe: Recipe, model: Any, sizes: Mapping[nn.Parameter, int], ranks: Ranks) -> bool:
    """Return whether evaluation gets a whole model: as `eval.gather` says, or else if one fits on every rank.

    Args:
        model: DeepSpeed's engine.
        sizes: The full number of elements in each parameter.
    """
    if model.zero_optimization_stage() < 3:  # Every rank has the whole model anyway.
        return True
    if recipe.eval.gather is not None:
        return recipe.eval.gather
    trained_size = sum(size for parameter, size in sizes.items() if parameter.requires_grad)
    if ranks.device.type == "cuda":
        memory = torch.cuda.get_device_properties(ranks.device).total_memory
        trained_size = 0 if model.zero_cpu_offload() else trained_size
    else:
        memory = psutil.virtual_memory().total // launch.local_world()
    if recipe.optim.ema:
        memory -= 4 * trained_size // ranks.world
    weight_bytes = sum(sizes.values()) * DTYPES[recipe.precision].itemsize
    fits = all(ranks.gather(gathered_copy_fits(weight_bytes, trained_size, ranks.world, memory)))
    if not fits:
        log.info("the model is too large to gather, so evaluations give only losses; see eval.gather")
    return fits


def gathered_copy(engine: Engine[Any], model: Any) -> nn.Module:
    """Gather the weights of DeepSpeed's engine `model` into a new module, in evaluation mode.

    The copy has none of ZeRO's hooks, so each rank can call it as often as it likes.
    """
    copy = empty_model(engine)
    keep_channels_last(copy)
    model.empty_partition_cache()
    whole = {}
    for parameter in model.module.parameters():
        with deepspeed.zero.GatheredParameters(parameter):
            # Even under no_grad, torch chooses a product's kernel by whether its weight trains.
            whole[parameter] = nn.Parameter(parameter.detach().clone(), parameter.requires_grad)
    for module, copied_module in zip(model.module.modules(), copy.modules(), strict=True):
        for key, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            setattr(copied_module, key, whole[parameter])
    share_constants(model.module, copy)
    copy_extra_state(model.module, copy)
    accept_fp32_inputs(copy, DTYPES[engine.recipe.precision])
    return copy.eval()
