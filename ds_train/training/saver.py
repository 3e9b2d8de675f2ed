"""Save in the background. Each rank writes its own files, and rank 0 publishes them once all have."""

import shutil
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from data_tools.errors import UserError, describe
from ds_train.checkpoint.saved import checkpoint_name
from ds_train.checkpoint.store import Store
from ds_train.data.mixture import Mixture
from ds_train.distributed.ranks import Ranks
from ds_train.run.folder import Run
from ds_train.run.state import RunState
from ds_train.tensors.checksums import Checksum, ChecksumWriter
from ds_train.training.snapshot import Snapshots
from ds_train.zero.engine import ZeroEngine, conversion_script


class Saver:
    """`sync_metrics` puts the rows so far on disk, so that none of a checkpoint's steps can lack one."""

    def __init__(
        self, run: Run, mixture: Mixture, zero: ZeroEngine, ranks: Ranks, sync_metrics: Callable[[], None]
    ) -> None:
        self._run, self._mixture, self._zero, self._ranks = run, mixture, zero, ranks
        self._sync_metrics, self._policy = sync_metrics, run.recipe.checkpoint
        self._store, self._snapshots = Store(run.folder), Snapshots()
        self._scratch = ranks.on_rank_zero(self._store.new_scratch)
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[None] | None = None
        self._saved_at = time.monotonic()
        # The last step that is saved, or being saved.
        self.saved_step: int | None = None

    def is_pressing(self) -> bool:
        """Whether the clock asks for a save, or the last one failed, which the next will report."""
        minutes, writing = self._policy.every_minutes, self._writing
        if writing and writing.done() and writing.exception():
            return True
        is_idle = not writing or writing.done()
        return bool(
            minutes
            and is_idle
            and self._ranks.is_rank_zero
            and time.monotonic() - self._saved_at >= 60 * minutes
        )

    def save(self, state: RunState, prune: bool = True) -> None:
        """Start a save, after waiting for the one before. Returns once the tensors are copied.

        If this step is saved already, only its state is brought up to date, as after an evaluation.

        Args:
            prune: Whether older checkpoints then go, as `checkpoint.keep` says.
        """
        self._ranks.expect_all()
        self.finish()
        if state.step == self.saved_step:
            self._amend(state, prune)
            return
        self._saved_at = time.monotonic()
        state.loss_scaler = self._zero.loss_scaler
        facts = {
            "step": state.step,
            "total_steps": self._mixture.total_steps,
            "identity": self._run.identity,
            "stream_steps": self._mixture.stream_steps(state.step),
            "state": state.to_json(),
        }
        files = self._zero.checkpoint_files()
        if self._policy.background:
            files = self._snapshots.take(files)
        self._ranks.expect_all()  # A rank may have had no memory for its copy.
        self._writing = self._writer.submit(self._write, files, facts, prune)
        self.saved_step = state.step
        if not self._policy.background:
            self.finish()

    def _amend(self, state: RunState, prune: bool) -> None:
        def rewrite() -> None:
            values = state.to_json()
            self._sync_metrics()
            self._store.amend(values)
            self._store.point_to(values)
            if prune:
                self._store.prune(values, self._policy.keep)
                self._store.clear_scratch()

        self._ranks.on_rank_zero(rewrite)

    def finish(self) -> None:
        """Wait until the last save is published. If it failed, every rank raises the same error."""
        writing, self._writing = self._writing, None
        if writing and writing.exception():
            self.saved_step = None
            writing.result()

    def close(self) -> None:
        self._writer.shutdown()

    def _write(self, files: dict[str, Any], facts: dict[str, Any], prune: bool) -> None:
        partial, ranks = self._scratch / checkpoint_name(facts["step"]), self._ranks
        receipt = _attempt(lambda: self._write_files(partial, files))
        receipts = ranks.send_to_rank_zero(f"{partial}/written", receipt)
        outcome = (
            _attempt(lambda: self._publish(partial, receipts, facts, prune)) if ranks.is_rank_zero else None
        )
        if problem := ranks.receive_from_rank_zero(f"{partial}/published", outcome):
            raise UserError(
                f"step {facts['step']} could not be saved: {problem}. Earlier checkpoints are intact; "
                "once that is put right, the same command resumes from the latest"
            )

    def _write_files(self, partial: Path, files: dict[str, Any]) -> dict[str, Checksum]:
        partial.mkdir(parents=True, exist_ok=True)
        written = {}
        for name, content in files.items():
            with ChecksumWriter(partial / name, durable=True, on_progress=self._ranks.heartbeat.beat) as file:
                torch.save(content, file)  # type: ignore[arg-type]
            written[name] = file.checksum
        return written

    def _publish(self, partial: Path, receipts: list[Any], facts: dict[str, Any], prune: bool) -> None:
        try:
            if problems := [receipt for receipt in receipts if isinstance(receipt, str)]:
                raise UserError(problems[0])
            self._sync_metrics()
            rank_files = {name: checksum for receipt in receipts for name, checksum in receipt.items()}
            self._store.publish(partial, rank_files, {**facts, "run": self._run.id})
            self._store.point_to(facts["state"])
            if prune:
                self._store.prune(facts["state"], self._policy.keep)
        finally:
            self._store.clear_scratch()  # After a failure, this gives the space back.
        with suppress(OSError):
            shutil.copy(conversion_script(), self._store.folder)


def _attempt(action: Callable[[], Any]) -> Any:
    """The result, or what went wrong as text. The other ranks are waiting to hear either."""
    try:
        return action()
    except (UserError, OSError) as error:
        return describe(error).removeprefix("error: ")
    except Exception as error:
        return repr(error)
