"""Wait for a network file system to show what another machine has made."""

import os
import time
from contextlib import suppress
from pathlib import Path

from data_tools.errors import UserError

# NFS remembers for up to a minute that a name was missing.
_VISIBLE_SECONDS = 90.0


def wait_until_visible(path: Path) -> None:
    """Wait for a file or folder that another machine has made, or raise UserError if it does not show.

    NFS forgets that a name was missing once it sees that the folder above has changed, and opening that
    folder makes it look.
    """
    deadline = time.monotonic() + _VISIBLE_SECONDS
    while not path.exists():
        if time.monotonic() > deadline:
            raise UserError(
                f"{path}: rank 0 has made this, but {os.uname().nodename} does not see it. "
                "Put run.dir on a file system that every machine mounts at the same path"
            )
        nearest = next(folder for folder in path.parents if folder.exists())
        with suppress(OSError):
            os.scandir(nearest).close()
        time.sleep(0.1)
