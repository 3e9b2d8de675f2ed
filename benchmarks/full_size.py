"""Each full-size recipe on one GPU: its speed, its share of the data sheet's peak, and its memory and plan.

A recipe takes real steps on an eighth of its global batch, as one GPU of eight would. The weights are random
and the data is generated, so no network is needed. Batches are loaded beforehand.

Each recipe runs in a process of its own.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import torch

from benchmarks.offline_recipes import CASES, offline_recipe
from ds_train.commands.plan.layouts import Planner
from ds_train.commands.plan.workload import open_workload
from ds_train.data.loader import MicroBatch, training_batches
from ds_train.distributed.ranks import Ranks
from ds_train.modeling.precision import tf32_products
from ds_train.recipe.registry import engine_type
from ds_train.run.folder import Run
from ds_train.run.guard import guarded
from ds_train.tracking.data_sheets import data_sheet_flops
from ds_train.trainer import Trainer
from ds_train.training.resume import begin

HEADER = (
    "| Recipe | Micro-batch | Samples/s | TFLOP/s | Share of peak | Peak memory, GB | Planned |\n"
    "|---|---|---|---|---|---|---|"
)
_WARM_UP_STEPS = 3
_TIMED_STEPS = 5


class Trial:
    """A trainer with the batches of its first steps, and its plan."""

    def __init__(self, name: str, trainer: Trainer) -> None:
        self._name = name
        self._trainer = trainer
        recipe = trainer.recipe
        with open_workload(recipe) as workload:
            planner = Planner(workload, 1, 80e9)
            demand = workload.demand(recipe.train.micro_batch, recipe.train.checkpoint_activations)
            self._planned_bytes = planner.describe(planner.own, demand)["total"]
            # Recomputation is no useful work.
            self._flops = workload.demand(recipe.train.micro_batch, False).flops * recipe.train.micro_batches
        steps = range(1, _WARM_UP_STEPS + _TIMED_STEPS + 2)
        batches = training_batches(trainer.engine, trainer.mixture, steps, trainer.ranks)
        self._batches: list[Sequence[MicroBatch]] = list(batches)

    def warm_up(self) -> None:
        """Take the first steps, which compile and choose kernels."""
        for _ in range(_WARM_UP_STEPS):
            self._step()

    def row(self) -> str:
        """Time some steps, and return the recipe's row of the table."""
        recipe = self._trainer.recipe
        torch.cuda.reset_peak_memory_stats()
        seconds = statistics.median(self._step() for _ in range(_TIMED_STEPS))
        peak = data_sheet_flops(torch.cuda.get_device_name(), recipe.precision, allows_tf32=recipe.run.tf32)
        rate = self._flops / seconds
        cells = [
            self._name,
            str(recipe.train.micro_batch),
            f"{recipe.train.global_batch / seconds:,.1f}",
            f"{rate / 1e12:.0f}",
            f"{rate / peak:.1%}" if peak else "?",
            f"{torch.cuda.max_memory_allocated() / 1e9:.1f}",
            f"{self._planned_bytes / 1e9:.1f}",
        ]
        return f"| {' | '.join(cells)} |"

    def profile(self) -> str:
        """Take one more step, and list the kernels that took longest."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            self._step()
        return profiler.key_averages().table("self_device_time_total", row_limit=30, max_name_column_width=90)

    def _step(self) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        self._trainer.take_steps([self._batches.pop(0)])
        torch.cuda.synchronize()
        return time.perf_counter() - start


@contextmanager
def open_trial(case: str, overrides: Sequence[str]) -> Iterator[Trial]:
    """Build a case's trainer on this machine's first GPU."""
    with tempfile.TemporaryDirectory() as folder:
        recipe = offline_recipe(case, overrides, Path(folder))
        run = Run(recipe)
        engine = engine_type(recipe)
        with (
            Ranks.join(recipe.run.deterministic) as ranks,
            guarded(recipe, ranks),
            tf32_products(recipe.run.tf32 and not recipe.run.deterministic),
            closing(Trainer(run, begin(run, engine, ranks), engine, ranks)) as trainer,
        ):
            yield Trial(" ".join([case, *overrides]), trainer)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.full_size", description=__doc__)
    parser.add_argument("--profile", action="store_true", help="also list the slowest kernels")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), metavar="CASE")
    parser.add_argument("--set", nargs="*", default=[], metavar="key=value", help="keys to change")
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not torch.cuda.device_count():
        sys.exit("The full-size recipes need a GPU.")
    if options.as_rank:
        with open_trial(options.cases[0], options.set) as trial:
            trial.warm_up()
            print(trial.row())
            if options.profile:
                print(trial.profile())
        return
    print(HEADER, flush=True)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "-m", __spec__.name]
    commands = ([*launcher, *sys.argv[1:], "--as-rank", "--cases", case] for case in options.cases)
    sys.exit(max(subprocess.run(command).returncode != 0 for command in commands))


if __name__ == "__main__":
    main()
