"""Turn what happens in a run into rows of metrics. Every rank keeps the epoch's totals; rank 0 writes."""

import logging
import math
import re
import shutil
from collections.abc import Iterator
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
    def __init__(
        self, run: Run, mixture: Mixture, state: RunState, ranks: Ranks, efficiency: Efficiency
    ) -> None:
        self._recipe, self._mixture, self._state, self._writes = (
            run.recipe,
            mixture,
            state,
            ranks.is_rank_zero,
        )
        self._failure: Exception | None = None
        if self._writes:
            self._announce(ranks.world)
            aside = run.earlier_job
            self._file = MetricsFile(run.folder / METRICS, state.step, aside, state.owes_evaluation)
            _set_files_aside(run.folder, aside, state)
            self._trackers = start_trackers(run.recipe, run.id, state.step + 1)
            self._display = ProgressDisplay(mixture.total_steps)
        self._speed, self._efficiency = Speed(), efficiency

    def _announce(self, world: int) -> None:
        train, mixture = self._recipe.train, self._mixture
        log.info(
            "%d steps (%d per epoch), each of %d micro-batches of %d",
            *(mixture.total_steps, mixture.steps_per_epoch, train.micro_batches, train.micro_batch),
        )
        if wasted := train.filler_share(world):
            log.warning(
                "%d ranks do not divide %d micro-batches, so %.0f%% of the work goes to fillers",
                *(world, train.micro_batches, 100 * wasted),
            )

    def step(self, result: StepResult, micro_batch: MicroBatch) -> None:
        state, mixture = self._state, self._mixture
        self._speed.step(result.merged.samples)
        if not result.skipped:
            add_totals(state.epoch_totals, result.merged.totals)
            state.epoch_weights.update(result.weights)
        if self._writes:
            with self._keeping_failure():
                means, readings = result.means, [Reading(*values) for values in result.merged.readings]
                figures = self._efficiency.step(micro_batch, readings, self._speed)
                if result.skipped or mixture.is_due(self._recipe.log.every, state.step):
                    self._write(self._training_row(result, means) | figures)
                self._display.show(state.step, means.get("loss"), self._speed)
        self._close_epoch()

    def skipped_step(self) -> None:
        self._write({"skipped": "train.skip"})
        self._close_epoch()

    def _close_epoch(self) -> None:
        state = self._state
        if state.step % self._mixture.steps_per_epoch == 0:
            if state.epoch_totals:
                self._write(_prefixed("epoch_mean", weighted_means(state.epoch_totals, state.epoch_weights)))
            state.epoch_totals, state.epoch_weights = {}, {}

    def _training_row(self, result: StepResult, means: dict[str, float]) -> dict[str, Any]:
        state, (stream, stream_step) = self._state, self._mixture.draw(self._state.step)
        row: dict[str, Any] = {
            **means,
            **_prefixed("lr", result.rates),
            "grad_norm": result.update.grad_norm,
            "samples_per_second": self._speed.samples_per_second,
            "epoch": state.step / self._mixture.steps_per_epoch,
            "stream": stream.name,
            "nonfinite_steps": state.nonfinite_steps,
        }
        if len(self._mixture.streams) > 1:
            row.update(_prefixed(f"stream/{stream.name}", means))
        if self._recipe.optim.final_weight_decay is not None:
            row["weight_decay"] = weight_decay(self._recipe.optim, state.step - 1, self._mixture.total_steps)
        if result.update.loss_scale:
            row.update(loss_scale=result.update.loss_scale, overflow_steps=state.overflow_steps)
        if result.skipped:
            row["skipped"] = result.skipped
        if result.skipped and result.skipped != "loss scale overflow":
            parts = range(self._recipe.train.micro_batches)
            row["samples"] = [self._identify(pick) for at in parts for pick in stream.picks(stream_step, at)]
            log.warning("step %d skipped: %s; %s lists its samples", state.step, result.skipped, METRICS)
        return row

    def _identify(self, pick: Pick) -> dict[str, Any]:
        sample = self._mixture.datasets[pick.dataset][pick.row]
        try:
            return {**sample.locate(), "id": sample.fields.get("id")}
        except BadSample:
            return sample.locate()

    def evaluation(self, results: dict[str, dict[str, float]]) -> None:
        for name, metrics in results.items():
            self._write(_prefixed(f"eval/{name}", metrics))
            shown = [item for item in metrics.items() if item[0] not in ("samples", "bad_samples")]
            shown = shown[:_FIGURES_SHOWN]
            figures = "  ".join(f"{metric} {value:.4g}" for metric, value in shown)
            covered = f" ({metrics['samples']:,.0f} samples)" if "samples" in metrics else ""
            log.info("step %d, %s: %s%s", self._state.step, name, figures, covered)

    def preview(self, dataset: str, picture: np.ndarray) -> None:
        if not self._writes:
            return
        step, stem = self._state.step, re.sub(r"[^\w.-]", "_", dataset)
        path = self._recipe.run.dir / PREVIEWS / f"step-{step:08d}-{stem}.png"
        with new_file(path, overwrite=True) as scratch:
            Image.fromarray(picture).save(scratch, "PNG")
        for tracker in self._trackers:
            tracker.log_image(step, f"preview/{dataset}", path)

    def bad_sample(self, sample: dict[str, Any]) -> None:
        self._write({"bad_sample": hide_all(sample)})

    def pause(self) -> AbstractContextManager[None]:
        """For time that is not training."""
        return self._speed.paused()

    def _write(self, row: dict[str, Any]) -> None:
        if not self._writes:
            return
        with self._keeping_failure():
            self._file.write({"step": self._state.step, **row})
        scalars = {
            key: value
            for key, value in row.items()
            if isinstance(value, int | float) and math.isfinite(value)
        }
        for tracker in self._trackers if scalars else ():
            tracker.log(self._state.step, scalars)

    def flush(self) -> None:
        if self._writes:
            with self._keeping_failure():
                self._file.sync()

    def raise_failure(self) -> None:
        """Raise what went wrong in logging. It waits until here, so that a step is never half counted."""
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    @contextmanager
    def _keeping_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._failure = self._failure or error

    def close(self) -> None:
        if self._writes:
            self._display.close()
            self._file.close()
            for tracker in self._trackers:
                tracker.close()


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


def _prefixed(prefix: str, values: dict[str, float]) -> dict[str, float]:
    return {f"{prefix}/{name}": value for name, value in values.items()}
