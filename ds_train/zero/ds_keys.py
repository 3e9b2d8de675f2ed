"""The keys that a DeepSpeed JSON may have. Any other could change the loss curve or the checkpoints."""

import difflib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from data_tools.errors import UserError

# The keys that may have any value, by section. `ds_config` checks those that the recipe also sets.
_SECTIONS = {
    "": """
        train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps gradient_clipping
        communication_data_type zero_allow_untested_optimizer zero_force_ds_cpu_optimizer
        steps_per_print wall_clock_breakdown memory_breakdown dump_state log_level timers comms_logger
        tensorboard wandb csv_monitor comet aio
    """,
    "fp16": """
        enabled loss_scale initial_scale_power loss_scale_window hysteresis consecutive_hysteresis
        min_loss_scale
    """,
    "bf16": "enabled check_grad_overflow",
    "data_types": "grad_accum_dtype keep_in_fp32_modules",
    "optimizer": "type",
    "optimizer.params": "lr betas eps weight_decay momentum adam_w_mode torch_adam",
    "scheduler": "type",
    "scheduler.params": """
        warmup_max_lr warmup_min_lr warmup_min_ratio warmup_num_steps warmup_type total_num_steps
        cos_min_ratio
    """,
    "activation_checkpointing": """
        contiguous_memory_optimization number_checkpoints synchronize_checkpoint_boundary profile
    """,
    "zero_optimization": """
        stage contiguous_gradients overlap_comm reduce_scatter reduce_bucket_size allgather_partitions
        allgather_bucket_size use_multi_rank_bucket_allreduce round_robin_gradients parameter_alignment
        sub_group_size leaf_module memory_efficient_linear log_trace_cache_warnings
        stage3_prefetch_bucket_size prefetch_bucket_size stage3_max_live_parameters max_live_parameters
        stage3_max_reuse_distance max_reuse_distance
        stage3_param_persistence_threshold param_persistence_threshold
        stage3_model_persistence_threshold model_persistence_threshold
        stage3_gather_16bit_weights_on_model_save gather_16bit_weights_on_model_save
        stage3_gather_fp16_weights_on_model_save
    """,
    "zero_optimization.offload_optimizer": """
        device pin_memory nvme_path buffer_count pipeline_read pipeline_write fast_init
    """,
    "zero_optimization.offload_param": "device pin_memory nvme_path buffer_count buffer_size max_in_cpu",
}
_FREE = {f"{section}.{key}".lstrip(".") for section, keys in _SECTIONS.items() for key in keys.split()}

# The keys that pass only with the value that leaves DeepSpeed as it is.
_DEFAULTS = {
    "prescale_gradients": False,
    "gradient_predivide_factor": 1,
    "sparse_gradients": False,
    "sequence_parallel_size": 1,
    "compile.deepcompile": False,
    "fp16.auto_cast": False,
    "bf16.immediate_grad_update": False,
    "optimizer.params.bias_correction": True,
    "optimizer.params.amsgrad": False,
    "optimizer.params.nesterov": False,
    "scheduler.params.last_batch_iteration": -1,
    "zero_optimization.compute_grad_norm": True,
    "zero_optimization.ignore_unused_parameters": True,
    "zero_optimization.zero_hpz_partition_size": 1,
    "zero_optimization.offload_optimizer.ratio": 1,
    "zero_optimization.offload_optimizer.super_offload": False,
}

# The keys that pass only when they are off, each with the reason.
_UNSUPPORTED = {
    "amp": "set the recipe's precision instead",
    "torch_autocast": "set the recipe's precision instead",
    "fp16.fp16_master_weights_and_grads": "master weights stay in fp32",
    "bf16.bf16_master_weights_and_grads": "master weights stay in fp32",
    "bf16.bf16_optimizer_states": "optimizer state stays in fp32",
    "data_types.buffer_dtype": "buffers stay in fp32, and are cast where they meet 16-bit weights",
    "activation_checkpointing.partition_activations": "it would do nothing; see train.checkpoint_activations",
    "activation_checkpointing.cpu_checkpointing": "it would do nothing; see train.checkpoint_activations",
    "tensor_parallel.autotp_size": "only ZeRO data parallelism is supported",
    "pipeline": "only ZeRO data parallelism is supported",
    "expert_parallel": "only ZeRO data parallelism is supported",
    "checkpoint": "ds-train writes its own checkpoints",
    "elasticity": "a run resumes on any number of ranks without it",
    "flops_profiler": "ds-train counts FLOPs itself, and logs them in metrics.jsonl",
    "zero_optimization.elastic_checkpoint": "any layout can resume without it",
    "zero_optimization.cpu_offload": 'write "offload_optimizer": {"device": "cpu"} instead',
    "zero_optimization.cpu_offload_param": 'write "offload_param": {"device": "cpu"} instead',
    "zero_optimization.zero_quantized_weights": "it changes the loss curve",
    "zero_optimization.zero_quantized_nontrainable_weights": "it changes the loss curve",
    "zero_optimization.zero_quantized_gradients": "it changes the loss curve",
}

_KNOWN = sorted({*_FREE, *_DEFAULTS, *_UNSUPPORTED})


def check_keys(path: Path, tree: dict[str, Any]) -> None:
    """Raise a UserError that names every key of a DeepSpeed JSON that ds-train cannot vouch for."""
    problems = list(_problems(tree, prefix=""))
    if problems:
        raise UserError("\n".join(f"{path}: {problem}" for problem in problems))


def _problems(section: dict[str, Any], prefix: str) -> Iterator[str]:
    """Yield what is wrong with each key of a section, whose dotted names start with `prefix`."""
    for name, value in section.items():
        key = prefix + name
        if key in _FREE or value is None:
            continue
        if key in _DEFAULTS:
            if value != _DEFAULTS[key]:
                yield f"remove {key}: only {json.dumps(_DEFAULTS[key])} is supported"
        elif any(known.startswith(f"{key}.") for known in _KNOWN):
            if isinstance(value, dict):
                yield from _problems(value, f"{key}.")
            else:
                yield f"the settings of {key} must be inside an object, not {value!r}"
        elif isinstance(value, dict) and value.get("enabled") is False and not prefix:
            continue  # A feature that is switched off.
        elif key not in _UNSUPPORTED:
            yield f"remove {key}: it is not known to leave the run as it is{_nearest(key)}"
        elif value:
            yield f"remove {key}: {_UNSUPPORTED[key]}"


def _nearest(key: str) -> str:
    """Suggest the accepted key of the same section that a misspelt one is nearest to, if any is near."""
    section, _, name = key.rpartition(".")
    nearest = difflib.get_close_matches(name, _SECTIONS.get(section, "").split(), 1, cutoff=0.8)
    return f"; did you mean {nearest[0]}?" if nearest else ""
