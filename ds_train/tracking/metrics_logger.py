"""Turn what happens in a run into rows of metrics. Every rank keeps the epoch's totals; rank 0 writes."""

import logging
import math
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from data_tools.errors import BadSample
from data_tools.secrets import hide_all
from data_tools.util.files import new_file
from ds_train.data.loader import MicroBatch
from ds_train.data.mixture import Mixture, Pick
from ds_train.distributed.ranks import Ranks
from ds_train.recipe.schedule import weight_decay
from ds_train.run.folder import METRICS, PREVIEWS, PROFILES, Run
from ds_train.run.state import RunState
from ds_train.tracking.efficiency import Efficiency
from ds_train.tracking.meter import Reading
from ds_train.tracking.metrics_file import MetricsFile
from ds_train.tracking.progress import ProgressDisplay, Speed
from ds_train.tracking.step_results import StepResult, add_totals, weighted_means
from ds_train.tracking.trackers import start_trackers

log = logging.getLogger(__name__)

_FIGURES_SHOWN = 8


class MetricsLogger:
    """Sends a run's metrics to metrics.jsonl, the terminal and the trackers.

    Every rank calls every method. An error in writing is held back until `raise_failure`.

    Attributes:
        evaluated: The latest value of each validation metric, under its key in metrics.jsonl.
    """

    def __init__(
        self, run: Run, mixture: Mixture, state: RunState, ranks: Ranks, efficiency: Efficiency
    ) -> None:
        self._recipe = run.recipe
        self._mixture = mixture
        self._state = state
        self._writes = ranks.is_rank_zero
        self._failure: Exception | None = None
        self.evaluated: dict[str, float] = {}
        if self._writes:
            self._announce(ranks.world)
            aside = run.earlier_job
            self._file = MetricsFile(run.folder / METRICS, state.step, aside, state.owes_evaluation)
            _set_files_aside(run.folder, aside, state)
            self._trackers = start_trackers(run.recipe, run.id, state.step + 1)
            self._display = ProgressDisplay(mixture.total_steps, run=run.folder)
        self._speed = Speed()
        self._efficiency = efficiency

    def _announce(self, world: int) -> None:
        """Log the length of the run, and warn if this many ranks waste work on fillers."""
        train = self._recipe.train
        log.info(
            "%d steps (%d per epoch), each of %d micro-batches of %d",
            self._mixture.total_steps,
            self._mixture.steps_per_epoch,
            train.micro_batches,
            train.micro_batch,
        )
        wasted = train.filler_share(world)
        if wasted:
            log.warning(
                "%d ranks do not divide %d micro-batches, so %.0f%% of the work goes to fillers",
                world,
                train.micro_batches,
                100 * wasted,
            )

    def step(self, result: StepResult, micro_batch: MicroBatch) -> None:
        """Record the step that has just been counted. `micro_batch` is any of its own, for counting FLOPs."""
        state = self._state
        self._speed.step(result.merged.samples)
        if not result.skipped:
            add_totals(state.epoch_totals, result.merged.totals)
            state.epoch_weights.update(result.weights)
        if self._writes:
            with self._deferring_errors():
                means = result.means
                readings = [Reading(*values) for values in result.merged.readings]
                figures = self._efficiency.step(micro_batch, readings, self._speed)
                if result.skipped or self._mixture.is_due(self._recipe.log.every, state.step):
                    self._write(self._training_row(result, means) | figures)
                self._display.show(state.step, means.get("loss"), self._speed)
        self._close_epoch()

    def skipped_step(self) -> None:
        """Record a step that `train.skip` left out."""
        self._write({"skipped": "train.skip"})
        self._close_epoch()

    def _close_epoch(self) -> None:
        """If an epoch ends at this step, write its mean losses and start new totals."""
        state = self._state
        if self._mixture.epoch(state.step).is_integer():
            if state.epoch_totals:
                self._write(_prefixed("epoch_mean", weighted_means(state.epoch_totals, state.epoch_weights)))
            state.epoch_totals = {}
            state.epoch_weights = {}

    def _training_row(self, result: StepResult, means: dict[str, float]) -> dict[str, Any]:
        """Return a step's row. That of a non-finite step also lists its samples."""
        state = self._state
        stream, stream_step = self._mixture.draw(state.step)
        row: dict[str, Any] = {
            **means,
            **_prefixed("lr", result.rates),
            "grad_norm": result.update.grad_norm,
            "samples_per_second": self._speed.samples_per_second,
            **(
                {"tokens_per_second": self._speed.samples_per_second * means["tokens"]}
                if "tokens" in means
                else {}
            ),
            "epoch": self._mixture.epoch(state.step),
            "stream": stream.name,
            "nonfinite_steps": state.nonfinite_steps,
        }
        if len(self._mixture.streams) > 1:
            row.update(_prefixed(f"stream/{stream.name}", means))
        if self._recipe.optim.final_weight_decay is not None:
            row["weight_decay"] = weight_decay(self._recipe.optim, state.step - 1, self._mixture.total_steps)
        if result.fingerprint:
            row["fingerprint"] = result.fingerprint
        if result.update.loss_scale:
            row.update(loss_scale=result.update.loss_scale, overflow_steps=state.overflow_steps)
        if result.skipped:
            row["skipped"] = result.skipped
        if result.skipped and result.skipped != "loss scale overflow":
            indices = range(self._recipe.train.micro_batches)
            row["samples"] = [
                self._identify(pick) for index in indices for pick in stream.picks(stream_step, index)
            ]
            log.warning("step %d skipped: %s; %s lists its samples", state.step, result.skipped, METRICS)
        return row

    def _identify(self, pick: Pick) -> dict[str, Any]:
        """Return where a sample is stored, and its id if that can be read."""
        sample = self._mixture.datasets[pick.dataset][pick.row]
        try:
            return {**sample.locate(), "id": sample.fields.get("id")}
        except BadSample:
            return sample.locate()

    def evaluation(self, results: dict[str, dict[str, float]]) -> None:
        """Record an evaluation, given each validation dataset's metrics by its name."""
        for name, metrics in results.items():
            row = _prefixed(f"eval/{name}", metrics)
            self.evaluated.update(row)
            self._write(row)
            shown = [item for item in metrics.items() if item[0] not in ("samples", "bad_samples")]
            figures = "  ".join(f"{metric} {value:.4g}" for metric, value in shown[:_FIGURES_SHOWN])
            covered = f" ({metrics['samples']:,.0f} samples)" if "samples" in metrics else ""
            log.info("step %d, %s: %s%s", self._state.step, name, figures, covered)

    def preview(self, dataset: str, image: np.ndarray) -> None:
        """Save a uint8 preview image, [height, width, 3], and send it to the trackers."""
        if not self._writes:
            return
        step = self._state.step
        stem = re.sub(r"[^\w.-]", "_", dataset)
        path = self._recipe.run.dir / PREVIEWS / f"step-{step:08d}-{stem}.png"
        with new_file(path, overwrite=True) as scratch:
            Image.fromarray(image).save(scratch, "PNG")
        for tracker in self._trackers:
            tracker.log_image(step, f"preview/{dataset}", path)

    def bad_sample(self, sample: dict[str, Any]) -> None:
        """Record a sample that could not be used, with any secret in its address hidden."""
        self._write({"bad_sample": hide_all(sample)})

    def from_hook(self, values: Mapping[str, float]) -> None:
        """Record the numbers that a user's hook has logged."""
        self._write(_prefixed("hook", values))

    def pause(self) -> AbstractContextManager[None]:
        """Return a context manager whose time is left out of the training speed."""
        return self._speed.paused()

    def _write(self, row: dict[str, Any]) -> None:
        """Append a row to metrics.jsonl, and send its finite numbers to the trackers."""
        if not self._writes:
            return
        with self._deferring_errors():
            self._file.write({"step": self._state.step, **row})
        scalars = {
            key: value
            for key, value in row.items()
            if isinstance(value, int | float) and math.isfinite(value)
        }
        if scalars:
            for tracker in self._trackers:
                tracker.log(self._state.step, scalars)

    def flush(self) -> None:
        """Flush metrics.jsonl to disk, so that it is never behind a checkpoint."""
        if self._writes:
            with self._deferring_errors():
                self._file.sync()

    def raise_failure(self) -> None:
        """Raise the first error in logging, if any. Errors wait for this, so no step is half counted."""
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    @contextmanager
    def _deferring_errors(self) -> Iterator[None]:
        """Keep an error in this block for `raise_failure`, instead of raising it."""
        try:
            yield
        except Exception as error:
            self._failure = self._failure or error

    def close(self, status: int = 0) -> None:
        """Close the file and the display, and wait for the trackers, which get the job's exit status."""
        if self._writes:
            self._display.close()
            for tracker in self._trackers:
                tracker.close(status)
            self._file.close()  # Last, because on a full disk it raises.


def _set_files_aside(run: Path, aside: Path, state: RunState) -> None:
    """Move the previews and profiles of steps that will be done again, which would replace them."""
    first_steps = {
        PREVIEWS: state.step if state.owes_evaluation else state.step + 1,
        PROFILES: state.step + 1,
    }
    for folder, first_step in first_steps.items():
        for path in list((run / folder).glob("step*")):
            found = re.fullmatch(r"step-(\d+)-.*\.png|steps-\d+-(\d+)\.json", path.name)
            if found and int(found[1] or found[2]) >= first_step:
                (aside / folder).mkdir(parents=True, exist_ok=True)
                shutil.move(path, aside / folder / path.name)


def _prefixed(prefix: str, values: Mapping[str, float]) -> dict[str, float]:
    return {f"{prefix}/{name}": value for name, value in values.items()}
