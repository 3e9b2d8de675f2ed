"""Log to TensorBoard and wandb, each on its own thread, so that neither can hold up or stop training."""

import importlib
import logging
import netrc
import os
import queue
import sys
import textwrap
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlparse

import numpy as np
from PIL import Image

from data_tools.secrets import hide
from ds_train.config import Recipe
from ds_train.distributed import signals
from ds_train.recipe.loading import dump_recipe, recipe_values

log = logging.getLogger(__name__)

_BACKLOG = 10_000
# How long a job that has lost a rank waits for each tracker.
_LEAVING_SECONDS = 5.0


class TensorBoard:
    """Writes scalars, previews and the recipe to the run's `tensorboard` folder."""

    def __init__(self, recipe: Recipe, first_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Purging hides what a killed job logged after its last checkpoint.
        self._writer = SummaryWriter(recipe.run.dir / "tensorboard", purge_step=first_step, flush_secs=30)
        # TensorBoard reads text as Markdown, in which an indented block stays as it is.
        self._writer.add_text("recipe", textwrap.indent(dump_recipe(recipe), "    "), first_step)

    def log(self, step: int, scalars: dict[str, float]) -> None:
        for name, value in scalars.items():
            self._writer.add_scalar(name, value, step)

    def log_image(self, step: int, name: str, png: Path) -> None:
        self._writer.add_image(name, np.array(Image.open(png)), step, dataformats="HWC")

    def close(self, status: int = 0) -> None:
        self._writer.close()


class Wandb:
    """Writes scalars, previews and the recipe to a wandb run, which later jobs of the same run continue."""

    def __init__(self, recipe: Recipe, run_id: str) -> None:
        import wandb

        online = recipe.log.wandb == "online" and os.environ.get("WANDB_MODE") not in ("offline", "dryrun")
        if online and not _has_wandb_key():
            log.warning("wandb has no API key, so it logs offline; run `wandb login`, then `wandb sync`")
            online = False
        # wandb's hardware probes query cloud metadata servers, which an offline run must not do.
        probes = dict.fromkeys(("x_disable_stats", "x_disable_meta", "x_disable_machine_info"), not online)
        sys.argv[:] = map(hide, sys.argv)  # wandb records the command line, and has no setting against that.
        self._run = wandb.init(
            project=recipe.log.wandb_project,
            name=recipe.run.dir.name,
            id=run_id,
            resume="allow" if online else None,
            mode="online" if online else "offline",
            dir=recipe.run.dir,
            config=recipe_values(recipe),
            allow_val_change=True,  # A job may resume with other free keys.
            settings=wandb.Settings(console="off", silent=True, save_code=False, **probes),
        )
        self._image = wandb.Image
        # wandb's own step cannot go back, as a resumed run's does.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, scalars: dict[str, float]) -> None:
        self._run.log({"step": step, **scalars})

    def log_image(self, step: int, name: str, png: Path) -> None:
        self._run.log({"step": step, name: self._image(str(png))})

    def close(self, status: int = 0) -> None:
        if status == signals.STOPPED:
            self._run.mark_preempting()  # Otherwise wandb takes any status but 0 for a failure.
        self._run.finish(exit_code=status)


Tracker = TensorBoard | Wandb


def _has_wandb_key() -> bool:
    """Return whether wandb will find an API key. Without one, it would ask at the terminal."""
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    host = urlparse(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
    try:
        return netrc.netrc(os.environ.get("NETRC")).authenticators(host) is not None
    except (OSError, netrc.NetrcParseError):
        return False


class Background:
    """Runs one tracker on a thread. If the tracker fails or falls far behind, training goes on without it."""

    def __init__(self, name: str, start: Callable[[], Tracker]) -> None:
        self._name = name
        self._calls: queue.SimpleQueue[Callable[[Tracker], None] | None] = queue.SimpleQueue()
        self._given_up = False
        self._status = 0
        signals.before_leaving.append(self._close_quickly)
        self._thread = threading.Thread(target=self._serve, args=(start,), name=name, daemon=True)
        self._thread.start()

    def _serve(self, start: Callable[[], Tracker]) -> None:
        """Start the tracker, and make the queued calls until `close` queues None."""
        try:
            tracker = start()
            while call := self._calls.get():
                call(tracker)
            tracker.close(self._status)
        except Exception as error:
            self._give_up(f"failed ({error})")

    def _give_up(self, cause: str) -> None:
        self._given_up = True
        log.warning("%s %s; training goes on without it, and metrics.jsonl has everything", self._name, cause)

    def log(self, step: int, scalars: dict[str, float]) -> None:
        """Queue a step's scalars, by name."""
        self._put(lambda tracker: tracker.log(step, scalars))

    def log_image(self, step: int, name: str, png: Path) -> None:
        """Queue a PNG file, to be shown under `name`."""
        self._put(lambda tracker: tracker.log_image(step, name, png))

    def _put(self, call: Callable[[Tracker], None]) -> None:
        """Queue a call, unless the tracker has been given up on or is too far behind."""
        if not self._given_up and self._calls.qsize() >= _BACKLOG:
            self._give_up("is not keeping up")
        if not self._given_up:
            self._calls.put(call)

    def _close_quickly(self, status: int) -> None:
        self.close(status, timeout=_LEAVING_SECONDS)

    def close(self, status: int = 0, timeout: float = 60.0) -> None:
        """Wait up to `timeout` seconds for the tracker to write what is queued, and the job's exit status."""
        with suppress(ValueError):
            signals.before_leaving.remove(self._close_quickly)
        self._status = status
        self._calls.put(None)
        self._thread.join(timeout)
        if self._thread.is_alive():
            log.warning("%s did not finish within %.0f s; metrics.jsonl has everything", self._name, timeout)


def start_trackers(recipe: Recipe, run_id: str, first_step: int) -> list[Background]:
    """Start the trackers that the recipe asks for. `first_step` is the first step that this job will log."""
    wanted: list[tuple[str, str, Callable[[], Tracker]]] = []
    if recipe.log.tensorboard:
        wanted.append(("tensorboard", "torch.utils.tensorboard", lambda: TensorBoard(recipe, first_step)))
    if recipe.log.wandb != "disabled" and os.environ.get("WANDB_MODE") != "disabled":
        wanted.append(("wandb", "wandb", lambda: Wandb(recipe, run_id)))
    trackers = []
    for name, module, start in wanted:
        try:
            importlib.import_module(module)  # On this thread, so that no loader worker is forked mid-import.
            trackers.append(Background(name, start))
        except Exception as error:
            log.warning("%s does not import (%s); training goes on without it", module, error)
    return trackers
