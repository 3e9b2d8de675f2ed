"""Fork loader workers, and fork again if one is born stuck.

A child inherits every lock that another thread held at that moment. The thread of a collective that has just
ended takes one of the interpreter's own, and in Python 3.11 the child then waits for that one for ever.
"""

from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.context import ForkContext, ForkProcess
from typing import Any

# Seconds that each try may take. A machine may also just be slow.
PATIENCE = (5.0, 20.0, 120.0)


class _Worker(ForkProcess):
    line: Connection

    @staticmethod
    def _Popen(process: Any) -> Any:
        for seconds in PATIENCE:
            ours, process.line = Pipe()
            with ours, process.line:
                child = ForkProcess._Popen(process)
                if ours.poll(seconds):
                    ours.send(ours.recv())
                    return child
            child.kill()
            child.wait()
            child.close()
        raise OSError(f"a loader worker did not start in {len(PATIENCE)} tries; data.workers=0 needs none")

    def run(self) -> None:
        """It waits for an answer, so that one that was given up on holds none of the loader's locks."""
        with self.line:
            self.line.send("started")
            self.line.recv()
        super().run()


class _Context(ForkContext):
    Process = _Worker


CONTEXT = _Context()
