"""Time how long ds-shard and ds-ckpt take for a tiny job, against a Python that only imports NumPy.

python -m benchmarks.commands
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image
from safetensors.numpy import save_file

_ROUNDS = 5
_PROGRAMS = Path(sys.executable).parent
_JOBS = (
    ("python", "-c", "import numpy"),
    ("ds-shard", "--help"),
    ("ds-shard", "pack", "imagefolder", "pictures", "data", "--overwrite"),
    ("ds-shard", "info", "data"),
    ("ds-ckpt", "--help"),
    ("ds-ckpt", "info", "model.safetensors"),
)


def measure(folder: Path) -> list[str]:
    """Return a Markdown table of each job's least time."""
    (folder / "pictures").mkdir()
    Image.new("RGB", (32, 32)).save(folder / "pictures" / "0.jpg")
    save_file({"weight": np.zeros(4, np.float32)}, folder / "model.safetensors")
    # [rounds, jobs, wall clock and CPU]
    seconds = np.array([[_run(job, folder) for job in _JOBS] for _ in range(_ROUNDS)]).min(axis=0)
    return [
        "| Command | Seconds | CPU seconds | CPU time over importing NumPy |",
        "|---|---|---|---|",
        *(
            f"| `{' '.join(job[:3])}` | {wall:.2f} | {cpu:.2f} | {cpu / seconds[0, 1]:.1f}× |"
            for job, (wall, cpu) in zip(_JOBS, seconds, strict=True)
        ),
    ]


def _run(job: tuple[str, ...], folder: Path) -> np.ndarray:
    """Run a job, and return its wall-clock and CPU seconds."""
    before = _clocks()
    subprocess.run([_PROGRAMS / job[0], *job[1:]], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return _clocks() - before


def _clocks() -> np.ndarray:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return np.array([time.perf_counter(), usage.ru_utime + usage.ru_stime])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print("\n".join(measure(Path(scratch))))
