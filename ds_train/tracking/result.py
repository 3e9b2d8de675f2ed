"""What `ds_train.train` returns: how far a run has come, and its latest metrics."""

import math
from dataclasses import dataclass
from pathlib import Path

from ds_train.checkpoint.saved import CHECKPOINTS, SavedModel, checkpoint_name, saved_checkpoints
from ds_train.run.folder import METRICS
from ds_train.run.state import RunState
from ds_train.tracking.metrics_file import read_rows


@dataclass(frozen=True)
class TrainResult:
    """A run after a job, as `ds_train.train` returns it.

    Attributes:
        folder: The run folder, which `ds_train.load` opens.
        step: The step of its latest checkpoint, or 0 if it has none.
        is_finished: Whether it has reached its last step or stopped early. If not, the same call goes on.
        stopped_early: Why early stopping ended it, or None.
        metrics: The latest value of each number in `metrics.jsonl`, such as `loss` and `eval/val/loss`.
        best: The best checkpoint by each metric that the recipe watches, such as `val/loss`.
    """

    folder: Path
    step: int
    is_finished: bool
    stopped_early: str | None
    metrics: dict[str, float]
    best: dict[str, Path]


def read_result(folder: Path) -> TrainResult:
    """Describe a run from its latest checkpoint and its metrics."""
    checkpoints = saved_checkpoints(folder / CHECKPOINTS)
    header = SavedModel.open(checkpoints[-1]).header if checkpoints else {}
    state = RunState(**header.get("state", {}))
    is_at_end = state.step == header.get("total_steps") and not state.owes_evaluation
    metrics = {}
    for row in read_rows(folder / METRICS):
        numbers = {key: math.nan if value is None else value for key, value in row.items()}
        metrics.update({key: value for key, value in numbers.items() if isinstance(value, int | float)})
    return TrainResult(
        folder=folder,
        step=state.step,
        is_finished=is_at_end or bool(state.stopped_early),
        stopped_early=None if is_at_end else state.stopped_early,
        metrics=metrics,
        best={
            name: folder / CHECKPOINTS / checkpoint_name(best["step"]) for name, best in state.best.items()
        },
    )
