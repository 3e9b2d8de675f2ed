"""Run the benchmarks and print Markdown tables."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks import agreement, conversion, data, formulation, position
from benchmarks.corpus import build_corpus
from benchmarks.timing import HEADER, SECONDS_HEADER, Comparison
from data_tools.parallel import available_cores
from ds_train.runtime.launch import free_port

PARTS = ("reading", "loading", "trainer", "step", "checkpoints", "agreement")


def launch(module: str, folder: Path, ranks: int, *arguments: str) -> None:
    launcher = [str(Path(sys.executable).with_name("deepspeed")), f"--master_port={free_port()}"]
    command = [*launcher, f"--num_gpus={min(ranks, torch.cuda.device_count() or ranks)}", "--module", module]
    result = subprocess.run([*command, str(folder), *arguments], capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stdout + result.stderr)


def measure(parts: list[str], folder: Path, tsv: Path | None) -> Iterator[str]:
    corpus = build_corpus(folder, 1000, tsv)
    torch.set_num_threads(1)
    if "reading" in parts:
        yield from map(Comparison.row, data.reading(corpus))
    if "loading" in parts:
        yield from map(Comparison.row, data.loading(corpus, folder))
    if "trainer" in parts:
        launch("benchmarks.overhead", folder, 2)
        yield (folder / "overhead.txt").read_text()
    if "step" in parts:
        torch.set_num_threads(available_cores())
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        yield from map(Comparison.row, formulation.training_step(corpus, folder, device))
    if "checkpoints" in parts:
        yield f"\n{SECONDS_HEADER}"
        for stage in (2, 3):
            launch("benchmarks.saving", folder, 2, str(stage))
            yield (folder / "saving.txt").read_text()
            yield from conversion.exporting(folder / "large", stage, folder)
            yield from conversion.resharding(folder / "large", stage, folder)
            shutil.rmtree(folder / "large")
        yield position.compare().row()
    if "agreement" in parts and torch.cuda.device_count() != 1:  # It needs two ranks.
        agreement.generate_data(folder)
        for ranks in (1, 2):
            launch("benchmarks.agreement", folder, ranks)
        yield from agreement.table(folder)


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
