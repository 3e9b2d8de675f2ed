"""Print the package's log as plain lines."""

import logging
import sys

from data_tools.secrets import hide


class _Messages(logging.StreamHandler):
    """Prints each record to stderr with its secrets hidden."""

    def emit(self, record: logging.LogRecord) -> None:
        # sys.stderr is looked up each time, because the progress bar redirects it.
        prefix = "warning: " if record.levelno == logging.WARNING else ""
        print(prefix + hide(record.getMessage()), file=sys.stderr, flush=True)


def show_messages(level: int = logging.INFO) -> None:
    """Print the package's log messages of `level` and above, in place of any other handler."""
    log = logging.getLogger("ds_train")
    log.handlers = [_Messages()]
    log.setLevel(level)
    log.propagate = False
