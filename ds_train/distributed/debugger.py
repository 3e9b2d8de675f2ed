"""Make `breakpoint()` stop one rank. Otherwise all would, and would take turns at reading the terminal."""

import os
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from traceback import StackSummary
from typing import Any

from rich.console import Console

from data_tools.errors import UserError

_RANK_ZERO_HEAD_START = 2.0


@contextmanager
def on_one_rank(store: Any, rank: int) -> Iterator[None]:
    """In this block, let the first rank that reaches a breakpoint have them all. The others pass them by.

    If all ranks reach the same one, that is rank 0. PYTHONBREAKPOINT takes the place of this, if it is set.
    """
    process = os.getpid()

    @cache
    def has_debugger() -> bool:
        time.sleep(_RANK_ZERO_HEAD_START if rank else 0)
        return int(store.compare_set("debugger", "", str(rank))) == rank

    def stop(*_: Any, **__: Any) -> None:
        if os.getpid() != process:
            raise UserError(
                "breakpoint() was reached in a loader worker, which has no terminal; set data.workers=0"
            )
        if not has_debugger():
            return
        import pdb

        # A progress bar has taken over the streams, which would hold back the prompt, and hides the cursor.
        sys.stdout = sys.__stdout__
        Console(file=sys.__stderr__).show_cursor()
        who = f"rank {rank} on {socket.gethostname()}"
        print(f"\n{who} is at a breakpoint; any others wait", file=sys.__stderr__)
        pdb.Pdb(nosigint=True).set_trace(sys._getframe(1))

    with _hook(sys.breakpointhook if os.environ.get("PYTHONBREAKPOINT") else stop):
        yield


def ignoring_breakpoints() -> AbstractContextManager[None]:
    """Return a context in which `breakpoint()` does nothing, as in a dry run."""
    return _hook(lambda *_, **__: None)


@contextmanager
def _hook(function: Any) -> Iterator[None]:
    usual = sys.breakpointhook
    sys.breakpointhook = function
    try:
        yield
    finally:
        sys.breakpointhook = usual


def is_in_debugger(stack: StackSummary) -> bool:
    """Return whether the thread with this stack stands at the prompt of pdb, or of a debugger built on it."""
    return any(frame.filename.endswith("/pdb.py") and frame.name == "interaction" for frame in stack)
