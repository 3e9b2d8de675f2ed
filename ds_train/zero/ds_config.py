"""Merge a DeepSpeed JSON with the recipe. The recipe owns whatever changes the loss curve."""

import logging
from pathlib import Path
from typing import Any

import ds_configs
from data_tools.errors import UserError
from ds_train.config import Recipe
from ds_train.recipe.registry import suggest
from ds_train.recipe.schedule import in_steps
from ds_train.zero.ds_json import read_deepspeed

log = logging.getLogger(__name__)

PRESETS = {path.stem: path for path in Path(ds_configs.__file__).parent.glob("*.json")}
_SCHEDULERS = {"linear": "WarmupDecayLR", "cosine": "WarmupCosineLR", "constant": "WarmupLR"}
_UNSUPPORTED = {
    "amp.enabled": "set the recipe's precision instead",
    "torch_autocast.enabled": "set the recipe's precision instead",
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
    "zero_optimization.elastic_checkpoint": "any layout can resume without it",
    "zero_optimization.zero_quantized_weights": "it changes the loss curve",
    "zero_optimization.zero_quantized_gradients": "it changes the loss curve",
    "zero_optimization.zenflow": "it changes the loss curve",
}


def resolve_deepspeed(recipe: Recipe, world: int, total_steps: int, warns: bool = True) -> dict[str, Any]:
    """Return the DeepSpeed config for a run: the recipe's preset or file, completed from the recipe.

    Args:
        world: The number of ranks.
        total_steps: The length of the run, against which a scheduler in the file is checked.
        warns: Whether to warn of the settings that are overridden.

    Raises:
        UserError: If the file contradicts the recipe, or asks for something that is not supported.
    """
    warn = log.warning if warns else log.debug
    path = PRESETS.get(recipe.deepspeed, Path(recipe.deepspeed).expanduser())
    if not path.is_file():
        hint = suggest(recipe.deepspeed, PRESETS)
        raise UserError(f"deepspeed={recipe.deepspeed} is neither a file nor a preset; {hint}")
    config = _Config(path, read_deepspeed(path))
    if "bfloat16" in config.tree:
        config.tree.setdefault("bf16", config.tree.pop("bfloat16"))
    config.refuse_unsupported()
    _match_batches(config, recipe, world)
    _match_precision(config, recipe)
    _match_optimizer(config, recipe, total_steps)
    if config.conflicts:
        lines = "\n".join(f"  {conflict}" for conflict in config.conflicts)
        raise UserError(
            f'{path} conflicts with the recipe:\n{lines}\nChange one side, or write "auto" in the JSON.'
        )

    stage = config.get("zero_optimization.stage") or 0
    if stage not in (0, 1, 2, 3):
        raise UserError(f"{path}: zero_optimization.stage must be 0, 1, 2 or 3, not {stage!r}")
    if stage == 0 and recipe.precision != "fp32":
        warn("running ZeRO stage 1, because DeepSpeed gets %s gradients wrong at stage 0", recipe.precision)
        stage = 1
    config.set("zero_optimization.stage", int(stage))
    for key, least_stage in (("offload_optimizer", 1), ("offload_param", 3)):
        if stage < least_stage and config.get(f"zero_optimization.{key}.device") == "cpu":
            raise UserError(
                f"{path}: zero_optimization.{key} would do nothing at stage {stage}. "
                f"Remove it, or set zero_optimization.stage to {least_stage}."
            )
    if config.get("zero_optimization.round_robin_gradients"):
        warn("ignoring round_robin_gradients, under which DeepSpeed mislocates master weights")
        config.set("zero_optimization.round_robin_gradients", False)
    if stage == 0:
        config.set("gradient_clipping", 0.0)  # ZeroEngine clips here, because it must see the norm first.
    config.set("zero_force_ds_cpu_optimizer", False)  # torch's fused AdamW needs no compiler.
    config.tree.setdefault("timers", {"throughput": {"enabled": False}})  # It synchronises the device.
    return config.tree


def _match_batches(config: "_Config", recipe: Recipe, world: int) -> None:
    """Set the batch sizes and the gradient accumulation from the recipe."""
    train = recipe.train
    accumulation = train.accumulation(world)
    config.require("train_micro_batch_size_per_gpu", train.micro_batch, "train.micro_batch")
    config.require("train_batch_size", train.global_batch, "train.global_batch")
    config.require("gradient_accumulation_steps", accumulation, f"the accumulation derived for {world} ranks")
    config.set("train_batch_size", train.micro_batch * accumulation * world)  # DeepSpeed counts fillers.


def _match_precision(config: "_Config", recipe: Recipe) -> None:
    """Set the precision from the recipe. Gradients are accumulated in fp32 whatever it is."""
    for name in ("fp16", "bf16"):
        config.require(f"{name}.enabled", recipe.precision == name, "precision", shown=recipe.precision)
    config.require("data_types.grad_accum_dtype", "fp32", "ds-train's gradient accumulation")
    config.require("bf16.check_grad_overflow", True, "ds-train's check for non-finite gradients")
    # Only stage 3 without offload would keep some of a transformers model's weights in fp32.
    config.require("data_types.keep_in_fp32_modules", [], "what every ZeRO stage can do")
    # Summing over ranks in 16 bits would round differently for each world size.
    config.tree.setdefault("communication_data_type", "fp32")


def _match_optimizer(config: "_Config", recipe: Recipe, total_steps: int) -> None:
    """Check the file's optimizer and scheduler against the recipe, then drop them: ds-train makes both."""
    optim = recipe.optim
    config.require("gradient_clipping", optim.clip, "optim.clip")
    # DeepSpeed's "Adam" is AdamW unless adam_w_mode says otherwise.
    if str(config.get("optimizer.type")).lower() not in ("adam", "adamw", "fusedadam"):
        config.require("optimizer.type", "AdamW", "ds-train's optimizer")
    config.require("optimizer.params.adam_w_mode", True, "ds-train's optimizer", shown="AdamW")
    for name, value in {
        "lr": optim.lr,
        "betas": list(optim.betas),
        "eps": optim.eps,
        "weight_decay": optim.weight_decay,
    }.items():
        config.require(f"optimizer.params.{name}", value, f"optim.{name}")
    config.require("scheduler.type", _SCHEDULERS.get(optim.schedule), "optim.schedule", shown=optim.schedule)
    for name, expected, source in (
        ("warmup_max_lr", optim.lr, "optim.lr"),
        ("warmup_num_steps", in_steps(optim.warmup, total_steps), "optim.warmup, in steps,"),
        ("total_num_steps", total_steps, "the run's number of steps"),
        ("warmup_type", "linear", "ds-train's warm-up"),
        ("warmup_min_lr", optim.lr * optim.warmup_ratio, "optim.lr × optim.warmup_ratio"),
        ("warmup_min_ratio", optim.warmup_ratio, "optim.warmup_ratio"),
        ("cos_min_ratio", optim.final_ratio or 0.0, "optim.final_ratio"),
    ):
        config.require(f"scheduler.params.{name}", expected, source)
    del config.tree["optimizer"], config.tree["scheduler"]


class _Config:
    """A DeepSpeed JSON, addressed by dotted keys, which collects its conflicts with the recipe."""

    def __init__(self, path: Path, tree: dict[str, Any]) -> None:
        self.path = path
        self.tree = tree
        self.conflicts: list[str] = []

    def get(self, key: str) -> Any:
        """Return the value at a dotted key, or None if it is not set."""
        value: Any = self.tree
        for name in key.split("."):
            if not isinstance(value, dict | None):
                raise UserError(f"{self.path}: {key} must be inside an object, not {value!r}")
            value = (value or {}).get(name)
        return value

    def set(self, key: str, value: Any) -> None:
        """Set the value at a dotted key, creating its sections if need be."""
        *sections, name = key.split(".")
        tree = self.tree
        for section in sections:
            tree[section] = tree.get(section) or {}  # The JSON may have null there.
            tree = tree[section]
        tree[name] = value

    def require(self, key: str, value: Any, source: str, shown: Any = None) -> None:
        """Set a key, and note a conflict if the file gave it another value.

        Args:
            source: Where the value comes from, for the message.
            shown: How the message should show the value, if not as it is.
        """
        given = self.get(key)
        if given is not None and given != value:
            self.conflicts.append(f"{key} is {given!r}, but {source} is {shown or value!r}")
        self.set(key, value)

    def refuse_unsupported(self) -> None:
        """Raise UserError for the first setting that ds-train cannot honour."""
        for key, reason in _UNSUPPORTED.items():
            if self.get(key):
                raise UserError(f"{self.path}: remove {key}: {reason}")
        for key in ("zero_optimization.offload_optimizer.device", "zero_optimization.offload_param.device"):
            if self.get(key) == "nvme":
                raise UserError(f'{self.path}: {key} is "nvme", but only "cpu" offload is supported')
        if self.get("zero_optimization.compute_grad_norm") is False:
            raise UserError(
                f"{self.path}: remove zero_optimization.compute_grad_norm: the norm guards each step"
            )
