"""The one unpickler for files that users bring: it imports nothing and calls nothing they name."""

import pickle
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import IO, Any

from data_tools.errors import UserError

_HARMLESS: dict[str, Any] = {
    "collections.OrderedDict": OrderedDict,
    "builtins.set": set,
    "__builtin__.set": set,
}


class Inert(dict[Any, Any]):
    """Stands in for an object of any other class. It keeps what the pickle gives it and does nothing."""

    args: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def extend(self, items: Any) -> None:
        self.args += tuple(items)


def load(
    file: IO[bytes],
    origin: object,
    known: Mapping[str, Any] | None = None,
    persistent: Callable[[Any], Any] | None = None,
) -> Any:
    """`known` maps dotted names to our own replacements; `persistent` resolves references to outside data."""
    allowed = {**_HARMLESS, **(known or {})}

    class Restricted(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            return allowed.get(f"{module}.{name}") or type("Inert", (Inert,), {})

        def persistent_load(self, reference: Any) -> Any:
            return persistent(reference) if persistent else Inert(reference)

    try:
        return Restricted(file).load()
    except (OSError, UserError):
        raise
    except Exception as error:  # A damaged pickle can raise almost anything.
        raise UserError(f"{origin}: not a readable pickle: {error}") from None
