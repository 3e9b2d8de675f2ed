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
def with_oom_advice(recipe: Recipe, training: bool = True) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        text = str(error).strip()
        if re.search(_SHARED, text):
            kind, remedies = "shared", [SHARED_MEMORY_REMEDY]
        elif re.search(_DEVICE, text):
            kind, remedies = "GPU", _for_training(recipe) if training else _for_evaluation(recipe)
        elif isinstance(error, MemoryError) or re.search(_HOST, text):
            kind, remedies = "host", _for_host(recipe, training)
        else:
            raise
        lines = "".join(f"\n  {remedy}" for remedy in remedies)
        raise UserError(
            f"out of {kind} memory in {'training' if training else 'evaluation'}: "
            f"{text.splitlines()[0] if text else 'MemoryError'}\nTry, in this order:{lines}"
        ) from None


def _for_training(recipe: Recipe) -> list[str]:
    train, remedies = recipe.train, []
    if not train.checkpoint_activations:
        remedies.append("train.checkpoint_activations=true, which keeps the run the same")
    if leaner := _LEANER_PRESET.get(recipe.deepspeed):
        remedies.append(f"deepspeed={leaner} or more GPUs, which keep the run the same")
    if smaller := [size for size in range(1, train.micro_batch) if not train.global_batch % size]:
        half = min(smaller, key=lambda size: abs(size - train.micro_batch / 2))
        remedies.append(f"train.micro_batch={half}, with `ds-train branch` if the run has a checkpoint")
    if recipe.precision == "fp32":
        remedies.append("precision=bf16, likewise with `ds-train branch`")
    return [*remedies, "`ds-train plan RECIPE --gpus N --memory SIZE`, which shows what fits"]


def _for_evaluation(recipe: Recipe) -> list[str]:
    size = recipe.eval.micro_batch or recipe.train.micro_batch
    return [
        *([f"eval.micro_batch={size // 2}"] if size > 1 else []),
        "the task's own batch key, if it has one",
        "eval.gather=false, which leaves a ZeRO-3 model partitioned while it trains",
    ]


def _for_host(recipe: Recipe, training: bool) -> list[str]:
    remedies = ["more memory for the job (in Slurm, --mem)"]
    if recipe.data.workers:
        remedies.append(f"data.workers={recipe.data.workers // 2}")
    if training and recipe.checkpoint.background:
        remedies.append("checkpoint.background=false, which needs no copy of the checkpoint")
    return [*remedies, *(_for_training(recipe) if training else _for_evaluation(recipe))]
