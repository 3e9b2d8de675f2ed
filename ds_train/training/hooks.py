"""Call users' own code after a step, an evaluation and a save.

A hook is a module or an object with any of `after_step`, `after_evaluation` and `after_save`. Each takes
an `Event`.
"""

import importlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from data_tools.errors import UserError

if TYPE_CHECKING:
    from torch import nn

    from ds_train.zero.engine import ZeroEngine

MOMENTS = ("after_step", "after_evaluation", "after_save")


@dataclass(frozen=True)
class Event:
    """What a hook is given. Every rank calls the hook, with the same step and metrics.

    Attributes:
        step: The number of steps that have been taken.
        metrics: The step's losses, rates and gradient norm, or the evaluation's metrics, under their keys
            in `metrics.jsonl`. It is empty after a save.
        checkpoint: After a save, the checkpoint's folder, which is complete. Otherwise None.
        folder: The run folder.
        rank: This process's rank. Do on rank 0 what must happen once, such as writing a file.
    """

    step: int
    metrics: Mapping[str, float]
    checkpoint: Path | None
    folder: Path
    rank: int
    _zero: "ZeroEngine" = field(repr=False)
    _log: Callable[[Mapping[str, float]], None] = field(repr=False)

    @contextmanager
    def evaluating(self) -> Iterator["nn.Module"]:
        """Yield the model in evaluation mode, without gradients. Leave its weights as they are.

        Every rank must enter this block, because ZeRO-3 gathers the model for it, as `eval.gather` says.
        """
        import torch

        with torch.no_grad(), self._zero.evaluating(gather=self._zero.gathers) as model:
            yield model

    def log(self, **values: float) -> None:
        """Send rank 0's numbers to `metrics.jsonl` and the trackers, each as `hook/NAME`."""
        self._log({name: float(value) for name, value in values.items()})


def find_hooks(
    modules: Sequence[str], objects: Sequence[Any] = ()
) -> dict[str, list[Callable[[Event], Any]]]:
    """Import the modules of `run.hooks`, and list the functions to call at each of the `MOMENTS`.

    Args:
        objects: Further hooks, which are called after the modules'.

    Raises:
        UserError: A module is missing, or a hook would never be called.
    """
    hooks = [*map(_import, modules), *objects]
    for hook in hooks:
        _check(hook)
    return {moment: [getattr(hook, moment) for hook in hooks if hasattr(hook, moment)] for moment in MOMENTS}


def _import(name: str) -> Any:
    """Import a module of hooks from where a task's module would be found."""
    if name.endswith(".py") or not all(word.isidentifier() for word in name.split(".")):
        raise UserError(f"run.hooks: {name!r} is not a module's import path, such as my_project.hooks")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise UserError(f"run.hooks: cannot import {name!r} from {Path.cwd()}: {error}") from None


def _check(hook: Any) -> None:
    """Refuse a class in place of its instance, and a hook whose functions are missing or misspelt."""
    name = getattr(hook, "__name__", type(hook).__name__)
    if isinstance(hook, type):
        raise UserError(f"the hook {name} is a class; pass an instance, {name}()")
    found = [word for word in dir(hook) if word.startswith("after_") and callable(getattr(hook, word))]
    unknown = [word for word in found if word not in MOMENTS]
    if unknown or not found:
        problem = f"has {unknown[0]}, which would never be called" if unknown else "has nothing to call"
        raise UserError(f"the hook {name} {problem}; define any of {', '.join(MOMENTS)}")
