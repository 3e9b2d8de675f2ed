"""`ds_train.train`: train from a script or a notebook.

Unless a launcher has made the caller a rank, the job runs in processes of its own, so that neither a crash
nor torch's global settings reach the caller. This module is their program, and they share a few files with
the caller in a temporary folder.
"""

import atexit
import json
import logging
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import cloudpickle
import yaml

from data_tools.errors import UserError, describe, first_line
from ds_train.config import Recipe
from ds_train.distributed import launch, signals, supervisor
from ds_train.distributed.nodes import Nodes, adopt_slurm_task
from ds_train.recipe.loading import load_recipe
from ds_train.recipe.registry import engine_type
from ds_train.run.folder import Run
from ds_train.run.stored_recipe import stored_recipe
from ds_train.tracking.result import TrainResult, read_result
from ds_train.training.hooks import find_hooks
from ds_train.util.ending import read_ending
from ds_train.util.messages import show_messages

if TYPE_CHECKING:
    from ds_train.distributed.ranks import Ranks

log = logging.getLogger("ds_train")

_JOB = "job.pickle"
# The supervisor reads only these, as unpickling the job may import torch.
_RUN_KEYS = "run.pickle"
_HOOKS_AFTERWARDS = "hooks.pickle"
_ERROR = "error.txt"
_MAIN = "__main__"


def train(
    source: str | os.PathLike[str] | Recipe,
    overrides: Sequence[str | Mapping[str, Any]],
    ranks: int | None,
    hooks: Sequence[Any],
) -> TrainResult:
    """Check the recipe and the hooks, and train in this rank or on new ones. See `ds_train.train`."""
    adopt_slurm_task()
    if not log.handlers:
        show_messages(logging.INFO if launch.rank() == 0 else logging.ERROR)
    recipe = _load(source, [text for override in overrides for text in _as_texts(override)])
    find_hooks(recipe.run.hooks, hooks)
    if ranks is not None and ranks < 1:
        raise UserError(f"ranks is {ranks}, but a job needs at least one")
    with _signals_deferred():
        if launch.is_rank():
            launch.check_world(ranks)
            return _train_in_this_rank(recipe, hooks)
        _train_on_new_ranks(recipe, supervisor.count_ranks(ranks), hooks)
        return read_result(recipe.run.dir)


def _as_texts(override: str | Mapping[str, Any]) -> Iterator[str]:
    """Write an override as the command line has it."""
    if isinstance(override, str):
        yield override
        return
    for key, value in override.items():
        is_plain = not (value is None or isinstance(value, Mapping | list | tuple))
        yield f"{key}={value if is_plain else json.dumps(value, default=str)}"


def _load(source: str | os.PathLike[str] | Recipe, overrides: Sequence[str]) -> Recipe:
    if not isinstance(source, Recipe):
        name, *keys = stored_recipe(os.fspath(source), overrides)
        return load_recipe(name, keys, to_train=True)
    if not overrides:
        return source
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "given-recipe.yaml"
        file.write_text(yaml.safe_dump(source.model_dump(mode="json")))
        return load_recipe(file, overrides, to_train=True)


@contextmanager
def _signals_deferred() -> Iterator[None]:
    """Let a stop signal save the run first, and only then have the effect that it has in the caller."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers = {number: signal.getsignal(number) for number in signals.STOP_SIGNALS}
    signals.catch()
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        received = signals.received[:1]
        signals.received.clear()
        for caught in received:
            signal.raise_signal(caught)


def _train_in_this_rank(recipe: Recipe, hooks: Sequence[Any]) -> TrainResult:
    from ds_train import trainer

    ranks = _join_once(deterministic=recipe.run.deterministic)
    trainer.train(recipe, engine_type(recipe), ranks, hooks)
    return ranks.on_rank_zero(lambda: read_result(recipe.run.dir))


@cache
def _join_once(*, deterministic: bool) -> "Ranks":
    """Join the launcher's ranks for the rest of this process, as they cannot meet at one address twice."""
    from ds_train.distributed.ranks import Ranks

    if _join_once.cache_info().currsize:
        raise UserError("under a launcher, all runs of one script need the same run.deterministic")
    launch.exit_with_launcher()
    stack = ExitStack()
    ranks = stack.enter_context(Ranks.join(deterministic))
    atexit.register(_leave, stack, os.getpid())
    return ranks


def _leave(joined: ExitStack, rank_pid: int) -> None:
    """Leave the process group at exit. After an uncaught error, the other ranks would never come."""
    if os.getpid() == rank_pid and not hasattr(sys, "last_value"):
        joined.close()


def _train_on_new_ranks(recipe: Recipe, count: int, hooks: Sequence[Any]) -> None:
    """Run this module as the supervisor of a job, pass stop signals on to it, and raise if it fails."""
    Run(recipe).check(count * Nodes.from_slurm().count)
    # A task that a script or notebook defines cannot be imported by the ranks.
    own_task = (type(recipe), engine_type(recipe)) if recipe.task == _MAIN else None
    try:
        job = cloudpickle.dumps((recipe, own_task, hooks))
    except Exception as error:
        raise UserError(
            f"the hooks or the task cannot be sent to the ranks: {first_line(error)}. "
            "Open files and connections when a hook is first called, and not before"
        ) from None

    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (folder / _JOB).write_bytes(job)
        (folder / _RUN_KEYS).write_bytes(cloudpickle.dumps(recipe.run))
        started = time.time()
        status = _run_passing_signals(
            [sys.executable, "-m", __name__, str(count), temporary, str(os.getpid())]
        )
        if (folder / _HOOKS_AFTERWARDS).is_file():
            _update_hooks(hooks, pickle.loads((folder / _HOOKS_AFTERWARDS).read_bytes()))
        if status in (0, signals.STOPPED):
            return
        ending = read_ending(recipe.run.dir)
        if (folder / _ERROR).is_file():
            raise UserError((folder / _ERROR).read_text().removeprefix("error: "))
        if ending and ending["written"] >= started:
            raise UserError(ending["cause"].removeprefix("error: "))
        raise UserError(f"{recipe.run.dir}: the job failed with status {status}; it has printed the cause")


def _run_passing_signals(command: Sequence[str]) -> int:
    """Run a command with this process's import path, and return its exit status.

    It has a session of its own, because Ctrl-C would otherwise reach it twice, which means not to save.
    """
    path = os.pathsep.join(entry or str(Path.cwd()) for entry in sys.path)
    with subprocess.Popen(command, env={**os.environ, "PYTHONPATH": path}, start_new_session=True) as process:
        passed_on = 0
        while process.poll() is None:
            for number in signals.received[passed_on:]:
                passed_on += 1
                process.send_signal(number)
            time.sleep(0.05)
    return process.returncode


def _update_hooks(hooks: Sequence[Any], attributes: Sequence[Mapping[str, Any]]) -> None:
    for hook, values in zip(hooks, attributes, strict=True):
        if values:
            vars(hook).update(values)


def _work_as_rank(folder: Path) -> None:
    """Train as one of the ranks of the job in `folder`. Rank 0 leaves its hooks' attributes or its error."""
    from ds_train import trainer
    from ds_train.distributed.ranks import Ranks

    try:
        recipe, own_task, hooks = pickle.loads((folder / _JOB).read_bytes())
        if own_task:
            vars(sys.modules[_MAIN]).update(RECIPE=own_task[0], ENGINE=own_task[1])
        with Ranks.join(recipe.run.deterministic, recipe.run.hang_seconds) as ranks:
            is_done = trainer.train(recipe, engine_type(recipe), ranks, hooks)
    except (UserError, OSError) as error:
        if launch.rank() == 0:
            (folder / _ERROR).write_text(describe(error))
        raise
    if ranks.is_rank_zero:
        _leave_attributes(hooks, folder / _HOOKS_AFTERWARDS)
    sys.exit(0 if is_done else signals.STOPPED)


def _leave_attributes(hooks: Sequence[Any], path: Path) -> None:
    """Write each hook object's attributes for the caller, without those that cannot be pickled."""
    attributes: list[dict[str, Any]] = [{} for _ in hooks]
    for hook, kept in zip(hooks, attributes, strict=True):
        own = {} if isinstance(hook, ModuleType) else getattr(hook, "__dict__", {})
        for name, value in own.items():
            with suppress(TypeError, pickle.PicklingError):
                cloudpickle.dumps(value)
                kept[name] = value
    path.write_bytes(cloudpickle.dumps(attributes))


if __name__ == _MAIN:
    _, rank_count, job_folder, caller = sys.argv
    if not launch.is_rank():
        signals.die_with(int(caller))
        run_keys = pickle.loads(Path(job_folder, _RUN_KEYS).read_bytes())
        sys.exit(supervisor.supervise(int(rank_count), sys.argv[1:], Nodes.from_slurm(), run_keys))
    signals.catch()
    show_messages(logging.INFO if launch.rank() == 0 else logging.ERROR)
    launch.run_reporting_once(lambda: _work_as_rank(Path(job_folder)))
