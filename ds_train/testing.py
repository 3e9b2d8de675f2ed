"""Check that a task trains as in plain PyTorch, and gives the same run on any hardware."""

import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ds_train.checkpoint.saved import SavedModel
from ds_train.checkpoint.zero.reader import ZeroCheckpoint
from ds_train.config import Recipe
from ds_train.data.mixture import Mixture
from ds_train.distributed import launch, signals, supervisor
from ds_train.recipe.loading import load_recipe
from ds_train.recipe.registry import engine_type
from ds_train.run.folder import METRICS, Run
from ds_train.util.messages import show_messages

if TYPE_CHECKING:
    from ds_train.distributed.ranks import Ranks

Losses = Mapping[str, float | None]

_TOLERANCE = 1e-4
_FIXED = ("precision=fp32", "run.deterministic=true", "log.every=1", "log.wandb=disabled", "eval.every=0")
_PLAIN = ("deepspeed=zero0", "data.workers=0", "train.checkpoint_activations=false")
# The first step's gradients are read from AdamW's first moment.
_ADAMW = ("optim.name=adamw", "optim.momentum=null", "optim.no_muon=[]")


def check_task(
    recipe: str | os.PathLike[str], *overrides: str, steps: int = 20, stage: int = 3
) -> dict[str, float]:
    """Check that a task trains as in plain PyTorch, and gives the same run on any hardware.

    It trains in fp32 on one rank. That run is compared with a plain PyTorch loop, with one that is stopped
    and resumed, with one at ZeRO-3 on two ranks, and with one that changes its layout halfway.

    Args:
        recipe: A YAML file, or a built-in recipe's name.
        overrides: `key=value` settings, as on the command line.
        steps: The length of each run.
        stage: The highest ZeRO stage to use. A model whose ranks run different modules needs 1.

    Returns:
        The largest relative gap in the losses of each comparison: "plain", "resumed", "sharded" and "moved".

    Raises:
        AssertionError: With the first difference of each comparison, or the error that ended a run.
    """
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)

        def run(name: str, *changes: str) -> list[str]:
            own = [f"train.steps={steps}", f"run.dir={folder / name}", "run.stop_after=null"]
            return [str(recipe), *overrides, *_FIXED, *own, *changes]

        source, *keys = run("reference")
        Run(load_recipe(source, keys)).check(1)
        pair = min(2, supervisor.count_gpus() or 2)
        first_runs = [
            run("reference", *_PLAIN),
            run("first-step", *_PLAIN, *_ADAMW, "run.stop_after=1"),
            run("resumed", *_PLAIN, f"run.stop_after={steps // 2}"),
        ]
        _train(folder, 1, first_runs, plainly=run("reference", *_PLAIN))
        plain = json.loads((folder / "plain.json").read_text())
        shutil.copytree(folder / "resumed", folder / "moved")
        recomputation = f"train.checkpoint_activations={plain['has_blocks']}"
        sharded = run("sharded", f"deepspeed=zero{stage}", "data.workers=2", recomputation)
        _train(folder, pair, [sharded, run("moved", f"deepspeed=zero{min(stage, 2)}")])
        _train(folder, 1, [run("resumed", *_PLAIN)])

        gaps = {"plain": plain["gap"]}
        problems = [f"against a plain PyTorch loop, {first}" for first in plain["differences"][:1]]
        for name, tolerance, what in (
            ("resumed", 0.0, "after resuming on the same layout"),
            (
                "sharded",
                _TOLERANCE,
                f"on {pair} ranks at ZeRO-{stage}, with loader workers and recomputation",
            ),
            ("moved", _TOLERANCE, f"after moving to {pair} ranks at ZeRO-{min(stage, 2)}"),
        ):
            gaps[name], differences = _compare_losses(
                _losses(folder / name), _losses(folder / "reference"), tolerance
            )
            differences += _other_buffers(folder / name, _buffers(folder / "reference"), 10 * tolerance)
            problems += [f"{what}, {first}" for first in differences[:1]]
    if problems:
        raise AssertionError(
            f"{recipe} gives another run:" + "".join(f"\n  {problem}" for problem in problems)
        )
    return gaps


def _train(folder: Path, ranks: int, runs: Sequence[list[str]], plainly: list[str] | None = None) -> None:
    """Start ranks that train each of `runs`, and then compare the run `plainly` with a plain loop."""
    (folder / "jobs.json").write_text(json.dumps({"runs": runs, "plainly": plainly}))
    result = subprocess.run(
        [sys.executable, "-m", __name__, str(ranks), str(folder / "jobs.json")],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if result.returncode:
        raise AssertionError(f"training failed at world size {ranks}:\n{result.stdout[-6000:]}")


def _losses(run: Path) -> dict[str, float | None]:
    return {
        f"{key} at step {row['step']}": value
        for row in map(json.loads, (run / METRICS).read_text().splitlines())
        for key, value in row.items()
        if key == "loss" or (key.startswith("eval/") and key.endswith("/loss"))
    }


def _gap(found: float | None, expected: float | None) -> float:
    """A loss that is not finite is logged as None, and proves nothing."""
    if found is None or expected is None:
        return math.inf
    return abs(found - expected) / (abs(expected) or 1)


def _compare_losses(found: Losses, expected: Losses, tolerance: float) -> tuple[float, list[str]]:
    """The largest relative gap, and a line for each loss that is beyond the tolerance."""
    gaps = {key: _gap(found.get(key), value) for key, value in expected.items()}
    differences = [f"{key} is {found.get(key)}, not {expected[key]}" for key in gaps if gaps[key] > tolerance]
    return max(gaps.values()), differences


def _buffers(run: Path) -> dict[str, np.ndarray]:
    """The tensors of a run's last checkpoint that no optimizer trains."""
    saved = ZeroCheckpoint(SavedModel.find(run).path)
    trained = {saved.weights[name] for name in saved.optimizer}
    return {name: tensor.whole() for name, tensor in saved.weights.items() if tensor not in trained}


def _other_buffers(run: Path, expected: Mapping[str, np.ndarray], tolerance: float) -> Iterator[str]:
    """Name the buffers that differ. A wrong running average need not show in the training loss."""
    for name, found in _buffers(run).items():
        if name in expected and not np.allclose(found, expected[name], tolerance, tolerance):
            yield f"{name} ends with other values"


def _other_gradients(run: Path, expected: Mapping[str, np.ndarray], beta: float) -> Iterator[str]:
    """Name the gradients that differ. After one step, Adam's first moment is the gradient times 1 − β₁."""
    noise = 0.1 * _TOLERANCE * max(np.abs(gradient).max(initial=0) for gradient in expected.values())
    for name, state in ZeroCheckpoint(SavedModel.find(run).path).optimizer.items():
        found = state.moments["exp_avg"].whole() / (1 - beta)
        wanted = expected.get(name, np.zeros_like(found))
        if not np.allclose(found, wanted, 0, noise + _TOLERANCE * np.abs(wanted).max(initial=0)):
            yield f"{name} has another gradient at step 1"


def _compare_with_plain_loop(recipe: Recipe, ranks: "Ranks") -> dict[str, Any]:
    """Train a finished run's recipe in a plain loop, and list how the two differ."""
    from ds_train.modeling.blocks import find_blocks
    from ds_train.modeling.building import make_engine
    from ds_train.modeling.first_weights import first_model
    from ds_train.training.plain_loop import means_for_sums, other_first_weights, train_plainly

    run = Run(recipe)
    engine = make_engine(engine_type(recipe), recipe, run.assets)
    engine.start_training(list(run.train.values()))
    model = first_model(engine).whole()
    differences = list(other_first_weights(engine, model))
    mixture = Mixture(recipe, run.train, rows_of=engine.training_rows)
    plain = train_plainly(engine, model, mixture, ranks.device)
    if plain.first_gradients:
        differences += _other_gradients(
            run.folder.with_name("first-step"), plain.first_gradients, recipe.optim.betas[0]
        )
    expected = {f"loss at step {step}": loss for step, loss in plain.losses.items()}
    gap, other_losses = _compare_losses(_losses(run.folder), expected, _TOLERANCE)
    differences += [*other_losses, *_other_buffers(run.folder, plain.last_buffers, 10 * _TOLERANCE)]
    differences += means_for_sums(engine, model, mixture, ranks.device)
    has_blocks = bool(list(engine.blocks(model)) or find_blocks(model))
    return {"gap": gap, "differences": differences, "has_blocks": has_blocks}


def _work_as_rank(jobs_file: Path) -> None:
    """Do the jobs that `_train` wrote down, as one of its ranks."""
    from ds_train.distributed.ranks import Ranks
    from ds_train.trainer import train

    jobs = json.loads(jobs_file.read_text())
    with Ranks.join(deterministic=True) as ranks:
        for source, *keys in jobs["runs"]:
            recipe = load_recipe(source, keys)
            train(recipe, engine_type(recipe), ranks)
        if jobs["plainly"]:
            source, *keys = jobs["plainly"]
            comparison = _compare_with_plain_loop(load_recipe(source, keys), ranks)
            jobs_file.with_name("plain.json").write_text(json.dumps(comparison))


if __name__ == "__main__":
    if not launch.is_rank():
        sys.exit(supervisor.supervise(int(sys.argv[1]), sys.argv[1:]))
    signals.unblock()
    show_messages()
    launch.run_reporting_once(lambda: _work_as_rank(Path(sys.argv[2])))
