"""TensorBoard and wandb, each on its own thread, so that neither can hold up or stop training."""

import importlib
import logging
import netrc
import os
import queue
import sys
import textwrap
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import urlparse

from PIL import Image

from data_tools.secrets import hide
from ds_train.config import Recipe
from ds_train.recipe.loading import dump_recipe, recipe_values

log = logging.getLogger(__name__)

_BACKLOG = 10_000


class Tracker(Protocol):
    def log(self, step: int, scalars: dict[str, float]) -> None: ...

    def show(self, step: int, name: str, png: Path) -> None: ...

    def close(self) -> None: ...


class TensorBoard:
    """Writes a row as one event. torch's SummaryWriter would reopen the file for every number."""

    def __init__(self, recipe: Recipe, first_step: int) -> None:
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._event = event_pb2.Event
        self._writer = EventFileWriter(str(recipe.run.dir / "tensorboard"), flush_secs=30)
        # A restart mark hides what a killed job logged after its last checkpoint.
        self._write(first_step, session_log={"status": event_pb2.SessionLog.START})
        # TensorBoard reads text as Markdown, in which an indented block stays as it is.
        text = {"dtype": "DT_STRING", "string_val": [textwrap.indent(dump_recipe(recipe), "    ").encode()]}
        value = {"tag": "recipe", "tensor": text, "metadata": {"plugin_data": {"plugin_name": "text"}}}
        self._write(first_step, summary={"value": [value]})

    def log(self, step: int, scalars: dict[str, float]) -> None:
        self._write(
            step, summary={"value": [{"tag": name, "simple_value": value} for name, value in scalars.items()]}
        )

    def show(self, step: int, name: str, png: Path) -> None:
        with Image.open(png) as opened:
            image = {"width": opened.width, "height": opened.height, "encoded_image_string": png.read_bytes()}
        self._write(step, summary={"value": [{"tag": name, "image": image}]})

    def _write(self, step: int, **content: Any) -> None:
        self._writer.add_event(self._event(wall_time=time.time(), step=step, **content))

    def close(self) -> None:
        self._writer.close()


class Wandb:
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

    def show(self, step: int, name: str, png: Path) -> None:
        self._run.log({"step": step, name: self._image(str(png))})

    def close(self) -> None:
        self._run.finish()


def _has_wandb_key() -> bool:
    """Without one, wandb would ask for it at the terminal."""
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    host = urlparse(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
    try:
        return netrc.netrc(os.environ.get("NETRC")).authenticators(host) is not None
    except (OSError, netrc.NetrcParseError):
        return False


class Background:
    """Feeds one tracker. If it fails or falls far behind, training goes on without it."""

    def __init__(self, name: str, start: Callable[[], Tracker]) -> None:
        self._name = name
        self._calls: queue.SimpleQueue[Callable[[Tracker], None] | None] = queue.SimpleQueue()
        self._given_up = False
        self._thread = threading.Thread(target=self._serve, args=(start,), name=name, daemon=True)
        self._thread.start()

    def _serve(self, start: Callable[[], Tracker]) -> None:
        try:
            tracker = start()
            while call := self._calls.get():
                call(tracker)
            tracker.close()
        except Exception as error:
            self._give_up(f"failed ({error})")

    def _give_up(self, cause: str) -> None:
        self._given_up = True
        log.warning("%s %s; training goes on without it, and metrics.jsonl has everything", self._name, cause)

    def log(self, step: int, scalars: dict[str, float]) -> None:
        self._put(lambda tracker: tracker.log(step, scalars))

    def show(self, step: int, name: str, png: Path) -> None:
        self._put(lambda tracker: tracker.show(step, name, png))

    def _put(self, call: Callable[[Tracker], None]) -> None:
        if not self._given_up and self._calls.qsize() >= _BACKLOG:
            self._give_up("is not keeping up")
        if not self._given_up:
            self._calls.put(call)

    def close(self, timeout: float = 60.0) -> None:
        self._calls.put(None)
        self._thread.join(timeout)
        if self._thread.is_alive():
            log.warning("%s did not finish within %.0f s; metrics.jsonl has everything", self._name, timeout)


def start_trackers(recipe: Recipe, run_id: str, first_step: int) -> list[Background]:
    wanted: dict[str, Callable[[], Tracker]] = {}
    if recipe.log.tensorboard:
        wanted["tensorboard.summary.writer.event_file_writer"] = lambda: TensorBoard(recipe, first_step)
    if recipe.log.wandb != "disabled" and os.environ.get("WANDB_MODE") != "disabled":
        wanted["wandb"] = lambda: Wandb(recipe, run_id)
    trackers = []
    for module, start in wanted.items():
        try:
            importlib.import_module(module)  # Here, so that no loader worker is forked in mid-import.
            trackers.append(Background(module.partition(".")[0], start))
        except Exception as error:
            log.warning("%s does not import (%s); training goes on without it", module, error)
    return trackers
