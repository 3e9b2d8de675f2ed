"""Define the errors that commands report as one message, without a traceback."""

import importlib.util
import io
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import TracebackType

from data_tools.secrets import hide


class UserError(Exception):
    """A problem that the user can fix, which commands report as one message without a traceback.

    The message should name the file, the place in it and the cause. Passwords and signatures in any URL that
    it quotes are hidden.
    """

    def __init__(self, *arguments: object) -> None:
        super().__init__(
            *(hide(argument) if isinstance(argument, str) else argument for argument in arguments)
        )


class BadSample(UserError):
    """An error in one sample, such as an image that does not decode.

    The rest of the dataset may be fine, so packing and training can skip a limited number of these.
    """


def at_place(place: object, problem: object) -> str:
    """Return `place: problem`, without repeating a place that the problem already starts with."""
    return f"{place}: {str(problem).removeprefix(f'{place}: ')}"


@contextmanager
def placed(place: object) -> Iterator[None]:
    """Put `place` before the message of any UserError that the block raises."""
    try:
        yield
    except UserError as error:
        raise type(error)(at_place(place, error)) from None


def describe(error: UserError | OSError) -> str:
    """Return the `error: ...` message that a command prints for this error."""
    if isinstance(error, OSError) and error.filename:
        return hide(f"error: {error.filename}: {error.strerror}")
    return hide(f"error: {error}")


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message, because those of libraries can run to a page."""
    return hide(next(iter(str(error).strip().splitlines()), ""))


def _print_traceback(
    error_type: type[BaseException], error: BaseException, trace: TracebackType | None
) -> None:
    """Print a traceback with the secrets of its URLs hidden."""
    print(hide("".join(traceback.format_exception(error_type, error, trace))), end="", file=sys.stderr)


def run_command(command: Callable[[], object]) -> None:
    """Run a command line's main function, and exit with a message if it raises UserError or OSError."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Names need not fit the terminal's encoding.
    sys.excepthook = _print_traceback
    try:
        command()
    except (UserError, OSError) as error:
        sys.exit(describe(error))
    except ModuleNotFoundError as error:
        if importlib.util.find_spec("torch"):
            raise
        sys.exit(
            f"error: this command needs {error.name}, and this is the install for data, which has no torch; "
            "run `pip install torch`, and then install ds-train without --no-deps"
        )
