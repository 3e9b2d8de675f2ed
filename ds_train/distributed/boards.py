"""Where the ranks' watchdogs leave word for each other, since collectives are what has stopped working."""

from contextlib import suppress
from pathlib import Path
from typing import Any


class FolderBoard:
    """Small files in a folder that every rank sees. They outlast rank 0, and the job."""

    is_gone = False

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.where = f"Every rank's stack is in {folder}."

    def write(self, name: str, text: str) -> None:
        """Replace what is posted under a name. A failure is ignored."""
        scratch = self._folder / f"{name}.partial"
        with suppress(OSError):
            scratch.write_text(text, errors="replace")
            scratch.replace(self._folder / name)

    def read(self, name: str) -> str | None:
        """Return what is posted under a name, or None if nothing can be read."""
        try:
            return (self._folder / name).read_text(errors="replace")
        except OSError:
            return None

    def claim(self, name: str) -> bool:
        """Post an empty text under a name, and return False if another rank has been quicker."""
        try:
            (self._folder / name).touch(exist_ok=False)
        except FileExistsError:
            return False
        except OSError:
            pass  # Several reports are better than none.
        return True


class StoreBoard:
    """The same in the ranks' key-value store, for commands that have no run folder to write in."""

    where = ""

    def __init__(self, store: Any) -> None:
        self._store = store
        # The store goes with rank 0. It is then left alone, because torch logs a stack at each try.
        self.is_gone = False

    def write(self, name: str, text: str) -> None:
        """Replace what is posted under a name. A failure is ignored."""
        self._ask("set", name, text.encode(errors="replace"))

    def read(self, name: str) -> str | None:
        """Return what is posted under a name, or None if nothing can be read."""
        posted = self._ask("get", name) if self._ask("check", [name]) else None
        return None if posted is None else posted.decode()

    def claim(self, name: str) -> bool:
        """Post an empty text under a name, and return False if another rank has been quicker."""
        if self._ask("add", f"{name}/claims", 1) not in (1, None):
            return False
        self.write(name, "")
        return True

    def _ask(self, method: str, *arguments: Any) -> Any:
        """Call one of the store's methods, or return None if the store is gone."""
        if not self.is_gone:
            try:
                return getattr(self._store, method)(*arguments)
            except RuntimeError:
                self.is_gone = True
        return None
