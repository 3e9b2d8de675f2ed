"""Kill a command at many moments, cheaply: each try is a fork of the warm test process.

    for kill in plan_kills(command, reset, count=20, seed=0):
        reset()
        run_killed(command, kill)
        ...  # Check what is on disk, run `command()` again, and check its output.

A command is a function without arguments. Its *events* are the changes that it, or a worker that it
forks, makes to the file system. A test adds others, such as requests, with `sys.audit(EVENT)`.
"""

import mmap
import os
import random
import select
import signal
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass

EVENT = "kills.event"
_CHANGES = {EVENT, "os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.link", "os.symlink", "os.truncate"}
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_PATIENCE_SECONDS = 300


@dataclass(frozen=True)
class Kill:
    """SIGKILL just before event number `event` (from 1), or `delay` seconds after it. 0 never kills."""

    event: int = 0
    delay: float = 0.0


@dataclass(frozen=True)
class Ending:
    was_killed: bool
    events: int
    seconds: float


def run_killed(command: Callable[[], object], kill: Kill) -> Ending:
    """Run `command` in a child, and wait until it and its workers are gone. It must not fail by itself."""
    counter = memoryview(mmap.mmap(-1, 8)).cast("q")
    gone, held_by_children = os.pipe()
    sys.stdout.flush()
    sys.stderr.flush()
    started = time.monotonic()
    child = os.fork()
    if child == 0:
        _be_child(command, kill, counter)
    os.close(held_by_children)
    has_ended = select.select([gone], [], [], _PATIENCE_SECONDS)[0]
    os.close(gone)
    if not has_ended:
        os.killpg(child, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert has_ended, f"the command or a worker of it still ran after {kill}"
    assert status in (0, -signal.SIGKILL, -signal.SIGALRM), f"the command failed by itself, with {status}"
    return Ending(status != 0, counter[0], time.monotonic() - started)


def plan_kills(
    command: Callable[[], object], reset: Callable[[], object], count: int, seed: int
) -> list[Kill]:
    """Run `command` once after `reset`, and choose `count` moments in it.

    Three in four are events, and no event comes twice before all have come. The others are a random
    time after an event, which also lands inside writes. One of those may come too late to kill.
    """
    reset()
    whole = run_killed(command, Kill())
    assert whole.events, "the command wrote nothing"
    generator = random.Random(seed)
    events = generator.sample(range(1, whole.events + 1), whole.events)
    at_events = [Kill(events[at % len(events)]) for at in range(count - count // 4)]
    gap = whole.seconds / whole.events
    timed = [Kill(generator.choice(events), generator.uniform(1e-5, gap)) for _ in range(count // 4)]
    return at_events + timed


def _be_child(command: Callable[[], object], kill: Kill, counter: memoryview) -> None:
    """Never returns, so that none of pytest runs twice."""
    me = os.getpid()

    def on_event(name: str, arguments: tuple) -> None:
        is_write = name == "open" and arguments[2] & _WRITING
        if not (is_write or name in _CHANGES) or "__pycache__" in str(arguments[:1]):
            return
        counter[0] += 1
        if counter[0] != kill.event:
            return
        if kill.delay and os.getpid() == me:
            # SIGALRM's default action ends a process as abruptly as SIGKILL, and needs no thread.
            signal.setitimer(signal.ITIMER_REAL, kill.delay)
        else:
            os.kill(me, signal.SIGKILL)

    status = 1
    try:
        os.setpgid(0, 0)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        sys.addaudithook(on_event)
        command()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stderr.flush()
        os._exit(status)
