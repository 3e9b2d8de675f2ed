"""Run the benchmarks and print one Markdown table."""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks import data, formulation
from benchmarks.corpus import build_corpus
from benchmarks.timing import HEADER, Comparison
from data_tools.parallel import available_cores
from ds_train.runtime.launch import free_port

PARTS = ("reading", "loading", "trainer", "step")


def trainer_overhead(folder: Path) -> str:
    ranks = min(2, torch.cuda.device_count() or 2)
    launcher = [
        str(Path(sys.executable).with_name("deepspeed")),
        f"--num_gpus={ranks}",
        f"--master_port={free_port()}",
    ]
    result = subprocess.run(
        [*launcher, "--module", "benchmarks.overhead", folder], capture_output=True, text=True
    )
    if result.returncode:
        sys.exit(result.stdout + result.stderr)
    return (folder / "overhead.txt").read_text()


def measure(parts: list[str], folder: Path, tsv: Path | None) -> Iterator[str]:
    corpus = build_corpus(folder, 1000, tsv)
    torch.set_num_threads(1)
    if "reading" in parts:
        yield from map(Comparison.row, data.reading(corpus))
    if "loading" in parts:
        yield from map(Comparison.row, data.loading(corpus, folder))
    if "trainer" in parts:
        yield trainer_overhead(folder)
    if "step" in parts:
        torch.set_num_threads(available_cores())
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        yield from map(Comparison.row, formulation.training_step(corpus, folder, device))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--tsv", type=Path, help="take frames from this TSV of clips, and not generated ones")
    parser.add_argument(
        "--scratch", type=Path, help="a folder on the disk whose cold reads are to be measured"
    )
    options = parser.parse_args()
    print(HEADER)
    with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
        for row in measure(options.only, Path(folder), options.tsv):
            print(row, flush=True)


if __name__ == "__main__":
    main()
