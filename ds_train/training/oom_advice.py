"""Turn running out of memory into advice on what to change."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from data_tools.errors import UserError
from ds_train.config import Recipe

_DEVICE = r"(CUDA|HIP)( error:)? out of memory|CUBLAS_STATUS_ALLOC_FAILED"
_HOST = r"can't allocate memory|not enough memory|DataLoader worker .* signal: Killed"
_SHARED = r"unable to (write to file|allocate shared memory)|DataLoader worker .* signal: Bus error"
_LEANER_PRESET = {
    "zero0": "zero2",
    "zero1": "zero2",
    "zero2": "zero3",
    "zero2-offload": "zero3-offload",
    "zero3": "zero3-offload",
}
SHARED_MEMORY_REMEDY = "enlarge /dev/shm (in Docker, --shm-size=16g), or lower data.workers"


@contextmanager
def with_oom_advice(recipe: Recipe, *, training: bool = True) -> Iterator[None]:
    """Turn an out-of-memory error in this block into a UserError that lists the keys to change.

    Args:
        training: Whether the block trains, and does not evaluate.
    """
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        text = str(error).strip() or "MemoryError"
        remedies = _for_training(recipe) if training else _for_evaluation(recipe)
        if re.search(_SHARED, text):
            memory = "shared"
            remedies = [SHARED_MEMORY_REMEDY]
        elif re.search(_DEVICE, text):
            memory = "GPU"
        elif isinstance(error, MemoryError) or re.search(_HOST, text):
            memory = "host"
            remedies = _for_host(recipe, training=training) + remedies
        else:
            raise
        activity = "training" if training else "evaluation"
        lines = [
            f"out of {memory} memory in {activity}: {text.splitlines()[0]}\nTry, in this order:",
            *remedies,
        ]
        raise UserError("\n  ".join(lines)) from None


def _for_training(recipe: Recipe) -> list[str]:
    train = recipe.train
    remedies = []
    if not train.checkpoint_activations:
        remedies.append("train.checkpoint_activations=true, which keeps the run the same")
    if recipe.deepspeed in _LEANER_PRESET:
        remedies.append(
            f"deepspeed={_LEANER_PRESET[recipe.deepspeed]} or more GPUs, which keep the run the same"
        )
    if train.micro_batch > 1:
        divisors = [size for size in range(1, train.micro_batch) if train.global_batch % size == 0]
        half = min(divisors, key=lambda size: abs(size - train.micro_batch / 2))
        remedies.append(f"train.micro_batch={half}, with `ds-train branch` if the run has a checkpoint")
    if recipe.precision == "fp32":
        remedies.append("precision=bf16, likewise with `ds-train branch`")
    return [*remedies, "`ds-train plan RECIPE --gpus N --memory SIZE`, which shows what fits"]


def _for_evaluation(recipe: Recipe) -> list[str]:
    size = recipe.eval.micro_batch or recipe.train.micro_batch
    remedies = [f"eval.micro_batch={size // 2}"] if size > 1 else []
    return [
        *remedies,
        "the task's own batch key, if it has one",
        "eval.gather=false, which leaves a ZeRO-3 model partitioned while it trains",
    ]


def _for_host(recipe: Recipe, *, training: bool) -> list[str]:
    remedies = ["more memory for the job (in Slurm, --mem)"]
    if recipe.data.workers:
        remedies.append(f"data.workers={recipe.data.workers // 2}")
    if training and recipe.checkpoint.background:
        remedies.append("checkpoint.background=false, which needs no copy of the checkpoint")
    return remedies
