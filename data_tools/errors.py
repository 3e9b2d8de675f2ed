"""Errors that are reported as one message, without a traceback."""

import io
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import TracebackType

from data_tools.secrets import hide


class UserError(Exception):
    """A problem that the user can fix. The message names the file, the place and the cause."""

    def __init__(self, *arguments: object) -> None:
        super().__init__(*(hide(one) if isinstance(one, str) else one for one in arguments))


class BadSample(UserError):
    """One unusable sample. The rest of its dataset may be fine, so a budget can let it be skipped."""


def at_place(place: object, problem: object) -> str:
    """A file that is its own place is named once."""
    return f"{place}: {str(problem).removeprefix(f'{place}: ')}"


@contextmanager
def placed(place: object) -> Iterator[None]:
    """Say where an error from inside the block happened."""
    try:
        yield
    except UserError as error:
        raise type(error)(at_place(place, error)) from None


def describe(error: UserError | OSError) -> str:
    if isinstance(error, OSError) and error.filename:
        return hide(f"error: {error.filename}: {error.strerror}")
    return hide(f"error: {error}")


def first_line(error: BaseException) -> str:
    """Libraries' messages often run to a page."""
    return hide(next(iter(str(error).strip().splitlines()), ""))


def _print_traceback(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    print(hide("".join(traceback.format_exception(kind, error, trace))), end="", file=sys.stderr)


def run_command(command: Callable[[], object]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Names need not fit the terminal's encoding.
    sys.excepthook = _print_traceback
    try:
        command()
    except (UserError, OSError) as error:
        sys.exit(describe(error))
