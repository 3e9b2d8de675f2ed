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
from ds_train.zero.ds_keys import check_keys

log = logging.getLogger(__name__)

PRESETS = {path.stem: path for path in Path(ds_configs.__file__).parent.glob("*.json")}
_SCHEDULERS = {"linear": "WarmupDecayLR", "cosine": "WarmupCosineLR", "constant": "WarmupLR"}
_OPTIMIZERS = {"adamw": "AdamW", "sgd": "SGD", "muon": "Muon"}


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
    config = _Config(read_deepspeed(path))
    if "bfloat16" in config.tree:
        config.tree.setdefault("bf16", config.tree.pop("bfloat16"))
    check_keys(path, config.tree)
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
        device = config.get(f"zero_optimization.{key}.device")
        if device == "nvme":
            raise UserError(f'{path}: zero_optimization.{key}.device is "nvme", but only "cpu" is supported')
        if stage < least_stage and device == "cpu":
            raise UserError(
                f"{path}: zero_optimization.{key} would do nothing at stage {stage}. "
                f"Remove it, or set zero_optimization.stage to {least_stage}."
            )
    if config.get("zero_optimization.round_robin_gradients"):
        warn("ignoring round_robin_gradients, under which DeepSpeed mislocates master weights")
        config.set("zero_optimization.round_robin_gradients", False)
    if stage == 0:
        config.set("gradient_clipping", 0.0)  # ZeroEngine clips here, because it must see the norm first.
    config.set("zero_force_ds_cpu_optimizer", False)  # torch's fused optimizers need no compiler.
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
    given_type = str(config.get("optimizer.type")).lower()
    if ("adamw" if given_type in ("adam", "fusedadam") else given_type) != optim.name:
        config.require("optimizer.type", _OPTIMIZERS[optim.name], "optim.name", shown=optim.name)
    config.require("optimizer.params.adam_w_mode", True, "ds-train's optimizer", shown="AdamW")
    for name, value in {
        "lr": optim.lr,
        "betas": list(optim.betas),
        "eps": optim.eps,
        "momentum": optim.effective_momentum,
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

    def __init__(self, tree: dict[str, Any]) -> None:
        self.tree = tree
        self.conflicts: list[str] = []

    def get(self, key: str) -> Any:
        """Return the value at a dotted key, or None if it is not set."""
        value: Any = self.tree
        for name in key.split("."):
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
