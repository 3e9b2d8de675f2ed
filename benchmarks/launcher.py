"""Run a part of the benchmarks on several ranks."""

import subprocess
import sys
from pathlib import Path

import torch

from ds_train.runtime.launch import free_port


def launch(module: str, folder: Path, ranks: int, *arguments: str) -> None:
    launcher = [str(Path(sys.executable).with_name("deepspeed")), f"--master_port={free_port()}"]
    command = [*launcher, f"--num_gpus={min(ranks, torch.cuda.device_count() or ranks)}", "--module", module]
    result = subprocess.run([*command, str(folder), *arguments], capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stdout + result.stderr)
