"""Keep a live run from pruning a checkpoint that another process is reading.

A reader takes a shared `flock`, which needs no write access and ends with its process. Many cluster file
systems lack flock or keep it to one machine, so there the reader also keeps touching a lease file.
"""

import fcntl
import json
import os
import threading
import uuid
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from ds_train.checkpoint.header import LOCK_FOLDER, RECIPE
from ds_train.util.presence import is_alive

# Beside the checkpoints.
_LEASES = ".readers"
_RENEW_SECONDS = 10.0
_EXPIRY_SECONDS = 120.0


class Hold:
    """Protects a checkpoint from pruning until this object is garbage.

    Raises:
        FileNotFoundError: The checkpoint has been pruned, or is being pruned now.
    """

    def __init__(self, checkpoint: Path) -> None:
        self._checkpoint = checkpoint.resolve()
        resources = ExitStack()
        weakref.finalize(self, resources.close)
        # Unlike the header, the recipe is never replaced by another file.
        recipe = self._checkpoint / RECIPE
        descriptor = os.open(recipe, os.O_RDONLY)
        resources.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            needs_lease = is_used_elsewhere(run=self._checkpoint.parent.parent)
        except BlockingIOError:
            raise FileNotFoundError(f"{checkpoint}: its run has just pruned it") from None
        except OSError:
            needs_lease = True
        if needs_lease:
            with suppress(OSError):  # This reader may have no write access.
                resources.enter_context(_lease(self._checkpoint))
        recipe.stat()  # It may have been pruned just before it was locked.

    def __reduce__(self) -> tuple[Any, ...]:
        """Give a rank that is sent this object a hold of its own."""
        return Hold, (self._checkpoint,)


@contextmanager
def _lease(checkpoint: Path) -> Iterator[None]:
    """Keep touching a file that says that this checkpoint is being read, until the block ends."""
    path = checkpoint.with_name(_LEASES) / f"{checkpoint.name}.{uuid.uuid4().hex}"
    path.parent.mkdir(exist_ok=True)
    path.touch()
    ended = threading.Event()

    def renew() -> None:
        while not ended.wait(_RENEW_SECONDS):
            with suppress(OSError):
                path.touch()

    threading.Thread(target=renew, name="checkpoint-lease", daemon=True).start()
    try:
        yield
    finally:
        ended.set()
        with suppress(OSError):
            path.unlink()


@contextmanager
def excluding_readers(checkpoint: Path, now: float) -> Iterator[bool]:
    """Keep new readers away from a checkpoint during the block.

    Args:
        checkpoint: The checkpoint to prune.
        now: The time by the file system's clock, such as that of a file that was just written.

    Yields:
        Whether nobody is reading it.
    """
    with ExitStack() as resources:
        is_locked = False
        try:
            # Over NFS, an exclusive lock needs a file that is open for writing.
            file = resources.enter_context((checkpoint / RECIPE).open("r+b"))
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            is_locked = isinstance(error, BlockingIOError)
        yield not (is_locked or _is_leased(checkpoint, now))


def _is_leased(checkpoint: Path, now: float) -> bool:
    """Look for a live reader's lease, and remove those of killed ones."""
    for lease in checkpoint.with_name(_LEASES).glob(f"{checkpoint.name}.*"):
        with suppress(OSError):
            if now - lease.stat().st_mtime < _EXPIRY_SECONDS:
                return True
            lease.unlink()
    return False


def is_used_elsewhere(run: Path) -> bool:
    """Whether the run's lock names a job that has not ended, and that this machine cannot see."""
    for path in (run / LOCK_FOLDER).glob("*"):
        try:
            holder = json.loads(path.read_bytes())
            if holder["state"] != "released" and is_alive(holder["process"]) is None:
                return True
        except (OSError, ValueError, LookupError):  # A job is writing it now.
            return True
    return False
