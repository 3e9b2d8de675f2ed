"""Errors that are reported as one message, without a traceback."""

import io
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class UserError(Exception):
    """A problem that the user can fix. The message names the file, the place and the cause."""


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
        return f"error: {error.filename}: {error.strerror}"
    return f"error: {error}"


def first_line(error: BaseException) -> str:
    """Libraries' messages often run to a page."""
    return next(iter(str(error).strip().splitlines()), "")


def run_command(command: Callable[[], object]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Names need not fit the terminal's encoding.
    try:
        command()
    except (UserError, OSError) as error:
        sys.exit(describe(error))
