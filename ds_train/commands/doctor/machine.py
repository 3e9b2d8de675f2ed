"""Checks of this machine and its software."""

import os
import resource
import shutil
import time
from collections import Counter
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import torch
from packaging.requirements import Requirement

from data_tools.errors import first_line
from data_tools.util.parallel import available_cores
from ds_train.commands.doctor.findings import Finding
from ds_train.config import Recipe
from ds_train.data.order import WINDOW_BLOCKS
from ds_train.distributed import supervisor
from ds_train.util.units import bytes_text

_SHOWN = ("ds-train", "torch", "deepspeed", "transformers")
_STALE_SECONDS = 900
_USUAL_SHARED_BYTES = 1e9
# For sockets, pipes, libraries and each tensor on its way from a worker.
_OTHER_FILES = 512


def versions() -> str:
    """Name the installed versions of the main packages."""
    return ", ".join(f"{name} {metadata.version(name)}" for name in _SHOWN)


def check_packages() -> Iterator[Finding]:
    """Check that every requirement is installed in a suitable version, and that DeepSpeed imports."""
    wrong = {}
    for wanted in map(Requirement, metadata.requires("ds-train") or ()):
        try:
            found = metadata.version(wanted.name)
        except metadata.PackageNotFoundError:
            found = None
        if not wanted.marker and not (found and wanted.specifier.contains(found, prereleases=True)):
            wrong[f"'{wanted}'"] = f"{wanted.name} is {found or 'missing'}"
    if wrong:
        yield Finding("FAILED", "versions", ", ".join(wrong.values()), f"pip install {' '.join(wrong)}")
        return
    try:
        import ds_train.zero.engine  # noqa: F401
    except Exception as error:
        remedy = "install torch first, then DeepSpeed again; with a GPU, set CUDA_HOME if it asks for that"
        yield Finding("FAILED", "versions", f"DeepSpeed does not import: {error}", remedy)
    else:
        yield Finding("ok", "versions", versions())


def check_devices(recipe: Recipe | None) -> Iterator[Finding]:
    """Check that torch can use this machine's GPUs, if it has any, in the recipe's precision."""
    if not torch.cuda.is_available():
        if supervisor.has_gpu_driver() and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
            built = f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "has no CUDA"
            remedy = "ask the scheduler for GPUs, and install a torch that suits the driver (see nvidia-smi)"
            yield Finding(
                "FAILED", "devices", f"there is a driver, but torch sees no GPU; it {built}", remedy
            )
        else:
            yield Finding("ok", "devices", f"no GPU, so ranks would share {available_cores()} CPU cores")
        return
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    models = Counter(f"{gpu.name} ({bytes_text(gpu.total_memory)})" for gpu in gpus)
    yield Finding("ok", "devices", ", ".join(f"{count} × {model}" for model, count in models.items()))
    if recipe and recipe.precision == "bf16" and not torch.cuda.is_bf16_supported(including_emulation=False):
        yield Finding("FAILED", "devices", f"{gpus[0].name} has no bf16", "set precision=fp16")
    try:
        torch.ones(1, device="cuda").add(1).item()
    except RuntimeError as error:
        remedy = "see whether another job holds it (nvidia-smi), or install a torch that is built for it"
        yield Finding("FAILED", "devices", f"the GPU runs nothing: {first_line(error)}", remedy)


def check_compiler(recipe: Recipe | None) -> Iterator[Finding]:
    """Check for the C++ compiler that train.compile needs, and for locks that killed builds left."""
    name = os.environ.get("CXX", "g++")
    found = shutil.which(name)
    if found:
        yield Finding("ok", "compiler", f"{found}, for train.compile; offload needs none")
    elif recipe and recipe.compiles(on_gpu=torch.cuda.is_available()):
        remedy = "install it, name another in CXX, or set train.compile=false"
        yield Finding("FAILED", "compiler", f"train.compile needs {name}, which is not on the PATH", remedy)
    else:
        yield Finding("ok", "compiler", f"no {name}; only train.compile needs one, and offload does not")
    cache = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "torch_extensions").expanduser()
    for lock in Path(os.environ.get("TORCH_EXTENSIONS_DIR", cache)).glob("**/lock"):
        if time.time() - lock.stat().st_mtime > _STALE_SECONDS:
            text = (
                f"{lock} is stale. ds-train builds no extension, but a task that builds this one would hang"
            )
            yield Finding("warning", "compiler", text, "delete that file")


def check_shared_memory() -> Iterator[Finding]:
    """Check the room in /dev/shm, through which NCCL connects the ranks of one machine."""
    free = shutil.disk_usage("/dev/shm").free if Path("/dev/shm").is_dir() else 0
    text = f"{bytes_text(free)} free in /dev/shm"
    if free < _USUAL_SHARED_BYTES:
        yield Finding("warning", "shared memory", f"only {text}", "enlarge it (in Docker, --shm-size=16g)")
    else:
        yield Finding("ok", "shared memory", text)


def check_open_files(shard_counts: list[int]) -> Iterator[Finding]:
    """Check the hard limit on open files, to which a job raises its own, against its datasets' shards."""
    needed = _OTHER_FILES + sum(min(count, WINDOW_BLOCKS) for count in shard_counts or [WINDOW_BLOCKS])
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if 0 <= limit < needed:
        remedy = f"have the hard limit (ulimit -Hn) raised to {max(needed, 4096):,} or more"
        yield Finding(
            "FAILED", "open files", f"the limit is {limit:,}, and a rank may need {needed:,}", remedy
        )
    else:
        yield Finding("ok", "open files", f"the limit is {limit:,}" if limit > 0 else "no limit")
