"""Unpickle files that users bring, without importing or calling anything that they name."""

import pickle
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import IO, Any, ClassVar, Self

from data_tools.errors import UserError

_HARMLESS: dict[str, Any] = {
    "collections.OrderedDict": OrderedDict,
    "builtins.set": set,
    "__builtin__.set": set,
}


class Inert(dict[Any, Any]):
    """A stand-in for an object of an unknown class. It keeps what the pickle gives it, and runs nothing."""

    # The module and name of the class or function that the pickle asked for.
    origin: ClassVar[tuple[str, str]] = ("", "")
    args: tuple[Any, ...] = ()
    # Whether the pickle called the class, or only allocated an instance.
    called = False
    state: Any = None
    appended: tuple[Any, ...] = ()

    # Enum members and other objects serve as keys.
    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        instance = super().__new__(cls)
        instance.args = args
        return instance

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.called = True

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def extend(self, items: Any) -> None:
        self.appended += tuple(items)


def inert_class(module: str, name: str) -> type[Inert]:
    """Make a stand-in for the class or function `module.name`."""
    return type("Inert", (Inert,), {"origin": (module, name)})


def load(
    file: IO[bytes],
    origin: object,
    known: Mapping[str, Any] | None = None,
    persistent: Callable[[Any], Any] | None = None,
) -> Any:
    """Load one pickle, with an `Inert` for every object of a class that is not known.

    Args:
        file: Is left at the end of the pickle.
        origin: What to call the file in an error.
        known: Our own replacements for classes and functions, by their dotted names.
        persistent: Resolves a reference to data outside the pickle, such as a tensor's storage.

    Raises:
        UserError: The file is damaged, or is not a pickle.
    """
    allowed = {**_HARMLESS, **(known or {})}

    class Restricted(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            return allowed.get(f"{module}.{name}") or inert_class(module, name)

        def persistent_load(self, reference: Any) -> Any:
            return persistent(reference) if persistent else Inert(reference)

    try:
        return Restricted(file).load()
    except (OSError, UserError):
        raise
    except Exception as error:  # A damaged pickle can raise almost anything.
        raise UserError(f"{origin}: damaged, or not a pickle: {error}") from None
