"""Hide the secrets of URLs in the usage errors of all three command lines."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from typer.core import TyperGroup

from data_tools.secrets import hide


class Commands(TyperGroup):
    """The `cls` for a Typer app. Usage errors quote the arguments, so this hides their secrets first."""

    def make_context(self, *arguments: Any, **options: Any) -> Any:
        """Parse the command line."""
        with _hiding_secrets():
            return super().make_context(*arguments, **options)

    def invoke(self, context: Any) -> Any:
        """Parse and run the subcommand."""
        with _hiding_secrets():
            return super().invoke(context)


@contextmanager
def _hiding_secrets() -> Iterator[None]:
    """Hide the secrets in the message of any usage error that the block raises."""
    try:
        yield
    except Exception as error:
        if hasattr(error, "format_message") and hasattr(error, "message"):  # Typer keeps the class private.
            error.message = hide(error.message)
        raise
