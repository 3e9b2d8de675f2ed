"""Set a run aside, so that its folder can start afresh."""

import logging
import shutil
from contextlib import closing, suppress
from pathlib import Path

import yaml

from data_tools.errors import UserError
from data_tools.util.files import read_settings, write_atomically
from ds_train.checkpoint.header import ASSETS, RECIPE, RUN_HEADER
from ds_train.checkpoint.saved import CHECKPOINTS
from ds_train.checkpoint.saved_secrets import copy_recipe
from ds_train.run.folder import EARLIER, JOB_OUTPUTS, PROGRESS, Run, move
from ds_train.run.lock import RunLock
from ds_train.util.ending import ENDING

log = logging.getLogger(__name__)

# The checkpoints go first. A kill after that leaves a folder that starts from the beginning anyway.
_MOVED = (CHECKPOINTS, ASSETS, *JOB_OUTPUTS, "wandb", PROGRESS, ENDING)


def set_aside(run: Run) -> None:
    """Move the run in the folder, and its copy in the store, to `earlier/run-ID/`. Other files stay.

    Raises:
        UserError: A job is using the folder, or the new run would start from what is moved.
    """
    for key in ("weights", "branch"):
        source = getattr(run.recipe.init, key)
        if _would_move(run, source):
            raise UserError(
                f"init.{key} is {source}, which --fresh would move; choose another run.dir instead"
            )
    with closing(RunLock(run.folder)):
        stored = run.copy and run.copy.latest()
        moved_copy = None
        if run.copy and stored:
            subfolder = f"{EARLIER}/run-{stored.header['run']}"
            moved_copy = str(run.copy.url / subfolder)
            log.info("moving the earlier run's copy to %s", moved_copy)
            run.copy.set_aside(subfolder)
        if (run.folder / RUN_HEADER).is_file() and any((run.folder / name).exists() for name in _MOVED):
            aside = _move_files(run)
            if moved_copy:
                _redirect_upload(aside / RECIPE, moved_copy)
            log.info("the earlier run is now in %s", aside)


def _would_move(run: Run, source: object) -> bool:
    """Whether a path or URL means this run, or one of its checkpoints."""
    homes = [run.folder.resolve(), run.recipe.checkpoint.upload]
    text = str(source.resolve() if isinstance(source, Path) else source)
    return any(text == str(home) or text.startswith(f"{home}/{CHECKPOINTS}") for home in homes if home)


def _redirect_upload(recipe: Path, url: str) -> None:
    """Have a run that was set aside upload to where its copy now is, should it be resumed."""
    with suppress(FileNotFoundError):
        settings = read_settings(recipe)
        if settings.get("checkpoint", {}).get("upload"):
            settings["checkpoint"]["upload"] = url
            write_atomically(recipe, yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))


def _move_files(run: Run) -> Path:
    """Move the run's own files into a new run folder, and return that."""
    aside = run.folder / EARLIER / f"run-{run.id}"
    aside.mkdir(parents=True, exist_ok=True)
    shutil.copy(run.folder / RUN_HEADER, aside)
    if (run.folder / RECIPE).is_file():  # It also stays, as the ranks may be about to read it.
        copy_recipe(run.folder / RECIPE, aside / RECIPE)
    earlier_jobs = [f"{EARLIER}/{path.name}" for path in (run.folder / EARLIER).glob("job-*")]
    for name in (*_MOVED, *earlier_jobs):
        if (run.folder / name).exists():
            move(run.folder / name, aside / name)
    run.forget_jobs()
    return aside
