"""Convert the state of the fp16 loss scaler between ZeRO stages.

Stages 1 to 3 save the scaler as an object, and stage 0 saves its fields.
"""

from typing import Any

from data_tools.util.pickles import inert_class
from ds_train.checkpoint.zero.reader import ZeroCheckpoint

_MODULE = "deepspeed.runtime.fp16.loss_scaler"
_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "scale_factor", "scale_window", "cur_hysteresis")


def for_stage_0(source: ZeroCheckpoint) -> dict[str, Any]:
    """Return the loss scaler's entries for the state dict of a stage 0 optimizer."""
    saved = source.shard["loss_scaler"].state if "loss_scaler" in source.shard else source.shard
    fields = {"cur_scale": 1.0, "cur_iter": 0} | {name: saved[name] for name in _FIELDS if name in saved}
    return {"dynamic_loss_scale": source.shard.get("dynamic_loss_scale", False), **fields}


def for_zero(source: ZeroCheckpoint) -> dict[str, Any]:
    """Return the loss scaler's entries for an optimizer shard of stage 1, 2 or 3."""
    fields = for_stage_0(source)
    is_dynamic = fields.pop("dynamic_loss_scale")
    scaler = source.shard.get("loss_scaler")
    if scaler is None:
        scaler_class = inert_class(_MODULE, "DynamicLossScaler" if is_dynamic else "LossScaler")
        scaler = scaler_class.__new__(scaler_class)
        scaler.state = {"dynamic": is_dynamic, **(_settings(source) if is_dynamic else {}), **fields}
    return {"loss_scaler": scaler, "dynamic_loss_scale": is_dynamic}


def _settings(source: ZeroCheckpoint) -> dict[str, Any]:
    """Return what a dynamic scaler takes from the configuration, with DeepSpeed's defaults."""
    fp16 = source.config.get("fp16") or {}
    return {
        "min_scale": fp16.get("min_loss_scale", 1),
        "delayed_shift": fp16.get("hysteresis", 2),
        "cur_hysteresis": fp16.get("hysteresis", 2),
        "consecutive_hysteresis": fp16.get("consecutive_hysteresis", False),
        "raise_error_at_min_scale": True,
        "dtype": inert_class("torch", "float16"),
    }
