"""The process that uploads a job's checkpoints. It answers each line of JSON from `uploader.py` with one."""

import json
import os
import signal
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from ds_train.distributed import signals

# Training and its loader workers come first, but the upload must get on even if they fill every core.
_NICENESS = 5


def upload(request: dict[str, Any]) -> dict[str, Any]:
    """Bring the store up to date with the run folder, and return its newest `step` or else a `problem`."""
    # Imported here, so that they take no time from the job's start.
    from data_tools import secrets
    from data_tools.errors import UserError, describe
    from data_tools.storage.remote import RemoteOptions
    from ds_train.checkpoint.remote.files import RemotePath
    from ds_train.checkpoint.remote.run_copy import RunCopy

    secrets.remember(request["url"])
    copy = RunCopy(RemotePath(request["url"], RemoteOptions(**request["options"])))
    try:
        return {"step": copy.update(Path(request["run"]), request["keep"])}
    except (UserError, OSError) as error:
        return {"problem": describe(error).removeprefix("error: ")}
    except Exception as error:
        return {"problem": secrets.hide(repr(error))}


def main() -> None:
    """Serve the rank whose process id is the argument, for as long as it lives."""
    signals.die_with(int(sys.argv[1]))
    for number in signals.STOP_SIGNALS:  # A job that is told to stop still uploads what it then saves.
        signal.signal(number, signal.SIG_IGN)
    os.nice(_NICENESS)
    for line in sys.stdin:
        with redirect_stdout(sys.stderr):
            reply = upload(json.loads(line))
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    main()
