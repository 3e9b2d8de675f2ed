"""What the three command lines share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from typer.core import TyperGroup

from data_tools.secrets import hide


class Commands(TyperGroup):
    """A Typer app's `cls`. Usage errors quote the arguments, and this hides their secrets first."""

    def make_context(self, *arguments: Any, **options: Any) -> Any:
        with _hiding_secrets():
            return super().make_context(*arguments, **options)

    def invoke(self, context: Any) -> Any:
        with _hiding_secrets():
            return super().invoke(context)


@contextmanager
def _hiding_secrets() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if hasattr(error, "format_message") and hasattr(error, "message"):  # Typer keeps the class private.
            error.message = hide(error.message)
        raise
