"""Save a run so that it appears whole or not at all, and restore it on any layout."""

import logging
import shutil
from dataclasses import asdict
from pathlib import Path

from data_tools.errors import UserError
from data_tools.files import sync, write_atomically
from ds_train.checkpoint import folder
from ds_train.checkpoint.zero_reader import ZeroCheckpoint
from ds_train.run import Run
from ds_train.runtime.ranks import Ranks
from ds_train.runtime.zero import ZeroEngine
from ds_train.state import RunState
from ds_train.weights import check_fit

log = logging.getLogger(__name__)

_SCRATCH = ".partial"


def save(zero: ZeroEngine, run: Run, state: RunState, ranks: Ranks) -> None:
    checkpoints = run.folder / folder.CHECKPOINTS
    partial = checkpoints / _SCRATCH / folder.checkpoint_name(state.step)
    ranks.on_first(lambda: shutil.rmtree(partial.parent, ignore_errors=True))
    try:
        zero.save(partial)
    except RuntimeError as error:  # torch.save reports a failed write this way.
        raise UserError(
            f"{partial}: could not be written (is the disk full?); earlier checkpoints are intact: {error}"
        ) from None
    for file in partial.glob(f"*_rank_{ranks.rank}_mp_rank_*"):
        sync(file)
    ranks.gather(None)  # Every rank's files are now on disk.
    state.loss_scaler = zero.loss_scaler
    ranks.on_first(lambda: _publish(partial, checkpoints, run, state))


def _publish(partial: Path, checkpoints: Path, run: Run, state: RunState) -> None:
    facts = {"step": state.step, "identity": run.identity, "state": asdict(state)}
    folder.describe_model(partial, run.folder, folder.CHECKPOINT_FORMAT, **facts)
    for path in (*partial.rglob("*"), partial):
        sync(path)
    partial.rename(checkpoints / partial.name)
    write_atomically(checkpoints / folder.LATEST, partial.name)
    if (script := partial.with_name("zero_to_fp32.py")).is_file():
        script.replace(checkpoints / script.name)
    for old in folder.saved_checkpoints(checkpoints)[: -run.recipe.checkpoint.keep]:
        old.rename(partial.with_name(old.name))  # Out of sight first, so none is ever seen half deleted.
    shutil.rmtree(partial.parent, ignore_errors=True)


def restore(zero: ZeroEngine, saved: folder.SavedModel) -> RunState:
    state, tensors = RunState(**saved.header["state"]), ZeroCheckpoint(saved.path)
    check_fit(saved.path, tensors.weights, zero.shapes)
    zero.load_weights(tensors.weights)
    zero.load_optimizer(tensors.adam, state.loss_scaler, state.step)
    log.info("resuming from %s", saved.path)
    return state
