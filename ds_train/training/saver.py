"""Save checkpoints in the background.

Each rank writes its own files into a hidden folder. Once all have, rank 0 publishes the checkpoint with
`Store.publish`, in `checkpoint/store.py`. Frozen parameters are written at a run's first save, while
training waits, and later checkpoints link to them.
"""

import shutil
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from data_tools.errors import UserError, describe
from data_tools.util.files import sync
from ds_train.checkpoint.saved import checkpoint_name
from ds_train.checkpoint.store import Store
from ds_train.checkpoint.zero.frozen import FROZEN_FOLDER
from ds_train.data.mixture import Mixture
from ds_train.distributed.ranks import Ranks
from ds_train.run.folder import DOWNLOADS, Run
from ds_train.run.state import RunState
from ds_train.tensors.checksums import Checksum, ChecksumWriter
from ds_train.training.snapshot import Snapshots
from ds_train.zero.engine import ZeroEngine, conversion_script

# The checksums of some files, by their paths in a checkpoint, or else what went wrong.
Receipt = dict[str, Checksum] | str


class Saver:
    """One rank's part in saving a job's checkpoints.

    Args:
        flush_metrics: Puts the logged rows on disk, so that none of a checkpoint's steps lacks its row.

    Attributes:
        saved_step: The last step that is saved, or being saved.
    """

    def __init__(
        self, run: Run, mixture: Mixture, zero: ZeroEngine, ranks: Ranks, flush_metrics: Callable[[], None]
    ) -> None:
        self._run = run
        self._mixture = mixture
        self._zero = zero
        self._ranks = ranks
        self._flush_metrics = flush_metrics
        self._policy = run.recipe.checkpoint
        self._store = Store(run.folder)
        self._snapshots = Snapshots()
        self._scratch = ranks.on_rank_zero(self._store.new_scratch)
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[None] | None = None
        self._saved_at = time.monotonic()
        self.saved_step: int | None = None

    def wants_to_save(self) -> bool:
        """Whether `checkpoint.every_minutes` has passed, or the last save failed, which the next reports."""
        if self._writing and not self._writing.done():
            return False
        if self._writing and self._writing.exception():
            return True
        minutes = self._policy.every_minutes
        return (
            minutes is not None
            and self._ranks.is_rank_zero
            and time.monotonic() - self._saved_at >= 60 * minutes
        )

    def save(self, state: RunState, *, prune: bool = True) -> None:
        """Wait for the previous save, copy the tensors, and start writing them.

        If this step is saved already, only its state is brought up to date, as after an evaluation.

        Args:
            prune: Whether older checkpoints are then deleted, as `checkpoint.keep` says.
        """
        self._ranks.expect_all()
        self.finish()
        if state.step == self.saved_step:
            self._ranks.on_rank_zero(lambda: self._amend(state.to_json(), prune=prune))
            return

        self._saved_at = time.monotonic()
        state.loss_scaler = self._zero.loss_scaler
        header = {
            "step": state.step,
            "total_steps": self._mixture.total_steps,
            "identity": self._run.identity,
            "stream_steps": self._mixture.stream_steps(state.step),
            "state": state.to_json(),
        }
        folder = self._scratch / checkpoint_name(state.step)
        frozen = self._zero.frozen
        frozen.prepare_save()
        # These are written from the model itself, which the next step could change.
        frozen_receipt = {} if frozen.source else _result_or_problem(lambda: frozen.write(folder))
        self._ranks.expect_all()
        files = self._zero.checkpoint_files()
        if self._policy.background:
            files = self._snapshots.take(files)
        self._ranks.expect_all()  # A rank may have had no memory for its copy.

        self._writing = self._writer.submit(self._write, folder, files, frozen_receipt, header, prune=prune)
        self.saved_step = state.step
        if not self._policy.background:
            self.finish()

    def finish(self) -> None:
        """Wait until the last save is published. If it failed, every rank raises the same error."""
        writing = self._writing
        self._writing = None
        if writing and writing.exception():
            self.saved_step = None
            writing.result()

    def close(self) -> None:
        """Wait for the writing thread to end."""
        self._writer.shutdown()

    def _amend(self, state: dict[str, Any], *, prune: bool) -> None:
        self._flush_metrics()
        self._store.amend(state)
        self._store.point_to(state)
        if prune:
            self._store.prune(state, self._policy.keep)
            self._store.clear_scratch()

    def _write(
        self,
        folder: Path,
        files: dict[str, Any],
        frozen_receipt: Receipt,
        header: dict[str, Any],
        *,
        prune: bool,
    ) -> None:
        """Write this rank's files on the writing thread, and wait for rank 0 to publish them."""
        receipt = _result_or_problem(lambda: self._write_files(folder, files, frozen_receipt))
        receipts = self._ranks.send_to_rank_zero(f"{folder}/written", receipt)
        outcome: Receipt = {}
        if self._ranks.is_rank_zero:
            outcome = _result_or_problem(lambda: self._publish(folder, receipts, header, prune=prune))
        # The others hear the problem, or else how many files of frozen parameters there are.
        summary: str | int = outcome if isinstance(outcome, str) else len(outcome)
        summary = self._ranks.receive_from_rank_zero(f"{folder}/published", summary)
        if isinstance(summary, str):
            raise UserError(
                f"step {header['step']} could not be saved: {summary}. Earlier checkpoints are intact; "
                "once that is put right, the same command resumes from the latest"
            )
        if summary and isinstance(outcome, dict):
            self._zero.frozen.link_to(self._store.folder / folder.name, summary, outcome)

    def _write_files(self, folder: Path, files: dict[str, Any], frozen_receipt: Receipt) -> Receipt:
        """Put this rank's files on the disk, with the frozen parameters that it has written or links to."""
        if isinstance(frozen_receipt, str):
            return frozen_receipt
        folder.mkdir(parents=True, exist_ok=True)
        checksums = dict(frozen_receipt)
        for name in checksums:
            sync(folder / name)
        source = self._zero.frozen.source
        if source and self._ranks.is_rank_zero:
            source.link_into(folder)
            checksums |= source.files
        for name, content in files.items():
            with ChecksumWriter(folder / name, durable=True, on_progress=self._ranks.heartbeat.beat) as file:
                torch.save(content, file)  # type: ignore[arg-type]
            checksums[name] = file.checksum
        return checksums

    def _publish(self, folder: Path, receipts: list[Any], header: dict[str, Any], *, prune: bool) -> Receipt:
        """Make the checkpoint the run's latest, given each rank's receipt.

        Returns:
            The checksums of its files of frozen parameters.
        """
        try:
            for receipt in receipts:
                if isinstance(receipt, str):
                    raise UserError(receipt)
            self._flush_metrics()
            checksums = {name: checksum for receipt in receipts for name, checksum in receipt.items()}
            self._store.publish(folder, checksums, {**header, "run": self._run.id})
            self._store.point_to(header["state"])
            if prune:
                self._store.prune(header["state"], self._policy.keep)
        finally:
            self._store.clear_scratch()  # After a failure, this gives the space back.
        shutil.rmtree(self._run.folder / DOWNLOADS, ignore_errors=True)  # The first weights, if from a URL.
        with suppress(OSError):
            shutil.copy(conversion_script(), self._store.folder)
        return {name: value for name, value in checksums.items() if name.startswith(f"{FROZEN_FOLDER}/")}


def _result_or_problem(action: Callable[[], Any]) -> Any:
    """Return the action's result, or what went wrong as text. The other ranks are waiting to hear either."""
    try:
        return action()
    except (UserError, OSError) as error:
        return describe(error).removeprefix("error: ")
    except Exception as error:
        return repr(error)
