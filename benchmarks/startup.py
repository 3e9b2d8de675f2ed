"""Start a pretrained model of a billion parameters at ZeRO-3 on four ranks: the time, and each rank's memory.

It needs about 20 GB of memory.
"""

import json
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks.launcher import at_most, started, under_deepspeed
from benchmarks.startup_task import READY
from data_tools.generators import labelled_shapes
from data_tools.packing.writer import PackOptions, write_dataset
from ds_train.commands.plan.workload import open_workload
from ds_train.recipe.loading import load_recipe
from ds_train.zero.ds_config import PRESETS, resolve_deepspeed

_BILLION = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 20, "num_key_value_heads": 4}
_TINY = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 1000}
# The same bucket for both, which is the one that ds-train would choose.
_BUCKET = 100_000_000


class Start(NamedTuple):
    seconds: float
    # The most private memory that any rank had at any moment.
    peak_bytes: int


def measure(folder: Path) -> Iterator[str]:
    ranks = at_most(4)
    write_dataset(labelled_shapes.source("train", 64, 0), folder / "data", PackOptions())
    sizes = _save_model(folder / "large", _BILLION)
    _save_model(folder / "tiny", _TINY)
    recipe = {
        "task": "benchmarks.startup_task",
        "model": str(folder / "large"),
        "data": {"train": str(folder / "data"), "workers": 0},
        "train": {"steps": 10, "global_batch": ranks, "micro_batch": 1},
        "optim": {"lr": 1e-5},
        "deepspeed": "zero3",
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    config = json.loads(PRESETS["zero3"].read_text())
    config["zero_optimization"]["reduce_bucket_size"] = _BUCKET
    (folder / "zero3.json").write_text(json.dumps(config))

    def start_ours(model: str) -> Start:
        keys = [f"model={folder / model}", f"run.dir={folder / f'{model}-run'}"]
        return _start(under_deepspeed(ranks, "ds_train", "train", folder / "recipe.yaml", *keys), ranks)

    interpreter = start_ours("tiny").peak_bytes
    ours = start_ours("large")
    arguments = (folder / "large", folder / "trainer", folder / "zero3.json")
    rival = under_deepspeed(ranks, "benchmarks.startup_task", *arguments)
    theirs = _start(["env", "THP_MEM_ALLOC_ENABLE=1", *rival], ranks)

    share = _planned_share(folder / "recipe.yaml", ranks)
    yield f"\n| {sum(sizes) / 1e9:.2f}B parameters, {ranks} ranks | Seconds | A rank's peak private GB |"
    yield "|---|---|---|"
    yield f"| Ours | {ours.seconds:.1f} | {ours.peak_bytes / 1e9:.2f} |"
    yield f"| Trainer | {theirs.seconds:.1f} | {theirs.peak_bytes / 1e9:.2f} |"
    yield (
        f"\nThe planned weights, gradients and optimizer are {share / 1e9:.2f} GB, the largest tensor "
        f"{4 * max(sizes) / 1e9:.2f} GB, and a rank with a tiny model {interpreter / 1e9:.2f} GB. "
        "The Trainer has yet to allocate Adam's moments."
    )


def _save_model(folder: Path, sizes: dict[str, int]) -> list[int]:
    """Write a Llama with random bf16 weights, and return the size of each parameter."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**sizes), dtype=torch.bfloat16)
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data[:] = 0.02 * torch.randn(parameter.shape[-1])
    model.save_pretrained(folder)
    return [parameter.numel() for parameter in model.parameters()]


def _planned_share(recipe_file: Path, ranks: int) -> float:
    recipe = load_recipe(recipe_file)
    with open_workload(recipe) as workload:
        planned = workload.footprint(resolve_deepspeed(recipe, ranks, 10), recipe, ranks)
    return planned.weights + planned.gradients + planned.optimizer


def _start(command: list[str], ranks: int) -> Start:
    """Run a command until all its ranks have reached their first step."""
    peaks = [0]
    is_done = threading.Event()
    began = time.perf_counter()
    with started(command) as process:
        watcher = threading.Thread(target=_watch_memory, args=(process.pid, peaks, is_done))
        watcher.start()
        output = ""
        for line in process.stdout or ():
            output += line
            if output.count(READY) == ranks:
                break
        seconds = time.perf_counter() - began
        is_done.set()
        watcher.join()
    if output.count(READY) < ranks:
        sys.exit(output)
    return Start(seconds, max(peaks))


def _watch_memory(pid: int, peaks: list[int], is_done: threading.Event) -> None:
    """Every 20 ms, note the resident memory of each descendant that no file backs."""
    while not is_done.wait(0.02):
        with suppress(psutil.NoSuchProcess):
            memories = [child.memory_info() for child in psutil.Process(pid).children(recursive=True)]
            peaks += [memory.rss - memory.shared for memory in memories]
