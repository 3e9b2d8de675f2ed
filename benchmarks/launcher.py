"""Run a part of the benchmarks on several ranks."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from ds_train.distributed.launch import free_port

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent


def at_most(ranks: int) -> int:
    """Limit a number of ranks to the number of GPUs, if there are any, so that each has its own."""
    return min(ranks, torch.cuda.device_count() or ranks)


def deepspeed_options(ranks: int) -> list[str]:
    """Return the `deepspeed` launcher's options for this many ranks on the visible GPUs.

    With --num_gpus, the launcher would take the machine's first GPUs and not the visible ones.
    """
    visible = ",".join(os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[:ranks])
    chosen = f"--include=localhost:{visible}" if visible else f"--num_gpus={at_most(ranks)}"
    return [chosen, f"--master_port={free_port()}"]


def under_deepspeed(ranks: int, module: str, *arguments: object) -> list[str]:
    """Return the command that runs a module under the `deepspeed` launcher."""
    return [str(BIN / "deepspeed"), *deepspeed_options(ranks), "--module", module, *map(str, arguments)]


def launch(module: str, folder: Path, ranks: int, *arguments: str) -> None:
    """Run a module on several ranks, and exit with its output if it fails."""
    result = subprocess.run(
        under_deepspeed(ranks, module, folder, *arguments), capture_output=True, text=True
    )
    if result.returncode:
        sys.exit(result.stdout + result.stderr)


@contextmanager
def started(command: list[str]) -> Iterator["subprocess.Popen[str]"]:
    """Start a command, and kill whatever is left of it when the block ends."""
    with subprocess.Popen(
        command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True
    ) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
