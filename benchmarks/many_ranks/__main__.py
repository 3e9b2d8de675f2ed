"""Run the simulation and print its table: python -m benchmarks.many_ranks [--worlds 512 4096]."""

import argparse
import json
import logging
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.many_ranks import counts as kinds
from benchmarks.many_ranks.counts import Counts
from benchmarks.many_ranks.network import simulate_network
from data_tools.packing.writer import PackOptions, write_dataset
from data_tools.shards.record import Entry, Record, Source
from ds_train.commands.main import main as ds_train
from ds_train.distributed.launch import free_port

_STEPS = 3
_PHASES = {"start": "start", f"step {_STEPS - 1}": "step", "save": "save", "resume": "resume"}
_KINDS = (
    kinds.FILE_REQUESTS,
    kinds.SMALL_BYTES,
    kinds.STORE_REQUESTS,
    kinds.STORE_BYTES,
    kinds.COLLECTIVE_BYTES,
)


def simulate(folder: Path, world: int, stage: int) -> dict[str, Any]:
    """Train a few steps, save and resume on `world` ranks.

    Returns:
        "rank 0" and "other", each with that rank's counts by phase and kind, and "reads": how often all ranks
        together read each byte of the checkpoint at the resume, apart from the frozen weights that each
        rank holds whole below ZeRO-3.
    """
    run = folder / f"run-{world}-{stage}"
    recipe = {
        "task": "benchmarks.many_ranks.task",
        "deepspeed": f"zero{stage}",
        "data": {"train": str(folder / "data"), "workers": 0},
        "train": {"steps": _STEPS + 1, "global_batch": world, "micro_batch": 1},
        "optim": {"lr": 1e-4},
        "run": {"dir": str(run)},
        "log": {"tensorboard": False},
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    first = _job(folder, world, "start", f"run.stop_after={_STEPS}")
    stored = sum(path.stat().st_size for path in run.glob("checkpoints/step-*/**/*") if path.is_file())
    second = _job(folder, world, "resume")

    result: dict[str, Any] = {}
    for who in first:
        by_phase = first[who] | {"resume": second[who]["resume"]}
        result[who] = {name: by_phase[phase] for phase, name in _PHASES.items()}
    partitioned = [kinds.TENSOR_BYTES, kinds.FROZEN_BYTES] if stage == 3 else [kinds.TENSOR_BYTES]
    own, other = (sum(result[who]["resume"].get(kind, 0) for kind in partitioned) for who in first)
    return result | {"reads": (own + (world - 1) * other) / stored}


def _job(folder: Path, world: int, phase: str, *overrides: str) -> dict[str, Any]:
    """Run one job, and return the counts of rank 0 and of the other."""
    ranks = {"rank 0": 0, "other": world // 2 + 1}
    shared = {"WORLD_SIZE": world, "LOCAL_RANK": 0, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    context = multiprocessing.get_context("fork")  # torch and DeepSpeed are then imported once.
    processes = [
        context.Process(
            target=_rank,
            args=(folder, shared | {"RANK": rank}, ranks["other"], phase, overrides),
            daemon=True,
        )
        for rank in ranks.values()
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
        if process.exitcode:
            sys.exit("a simulated rank failed")
    return {who: json.loads((folder / f"counts-{rank}.json").read_text()) for who, rank in ranks.items()}


def _rank(folder: Path, variables: dict[str, Any], stand_in: int, phase: str, overrides: list[str]) -> None:
    os.environ.update({name: str(value) for name, value in variables.items()}, OMP_NUM_THREADS="1")
    logging.disable(logging.WARNING)
    counts = Counts(phase)
    counts.follow_phases()
    counts.watch_files(folder)
    counts.watch_tensors()
    simulate_network(counts, stand_in)
    sys.argv = ["ds-train", "train", str(folder / "recipe.yaml"), *overrides]
    try:
        ds_train()
    finally:
        with counts.paused():
            (folder / f"counts-{variables['RANK']}.json").write_text(json.dumps(counts.by_phase))


def _table(stage: int, results: dict[int, dict[str, Any]]) -> Iterator[str]:
    """Yield a Markdown table with "rank 0 / any other rank" in each cell."""
    yield f"\n| ZeRO-{stage} | Ranks | {' | '.join(kind.capitalize() for kind in _KINDS)} |"
    yield "|---" * (2 + len(_KINDS)) + "|"
    for phase in _PHASES.values():
        for world, result in results.items():
            own, other = (result[who][phase] for who in ("rank 0", "other"))
            cells = (f"{own.get(kind, 0):,} / {other.get(kind, 0):,}" for kind in _KINDS)
            yield f"| {phase} | {world:,} | {' | '.join(cells)} |"
    yield ""
    for world, result in results.items():
        yield f"A resume on {world:,} ranks reads each byte of the checkpoint {result['reads']:.2f} times."


def main() -> None:
    """Simulate each stage on each number of ranks."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.many_ranks", description=__doc__)
    parser.add_argument("--worlds", type=int, nargs="+", default=[512, 4096])
    parser.add_argument("--stages", type=int, nargs="+", default=[1, 3])
    parser.add_argument("--json", action="store_true", help="print the counts as JSON, by stage and world")
    options = parser.parse_args()
    entries = [Entry(str(row), f"row {row}", row, 1) for row in range(max(options.worlds))]
    source = Source(lambda _: entries, lambda row: Record({"id": str(row)}, []), {})
    results = {}
    with tempfile.TemporaryDirectory() as name:
        write_dataset(source, Path(name) / "data", PackOptions())
        for stage in options.stages:
            results[stage] = {world: simulate(Path(name), world, stage) for world in options.worlds}
            if not options.json:
                print(*_table(stage, results[stage]), sep="\n", flush=True)
    if options.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
