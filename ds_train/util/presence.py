"""Identify a process in a way that processes on this and other machines can check."""

import os
import socket
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypedDict

import psutil

# Start times are derived from the clock, which may be adjusted.
_START_TOLERANCE = 2.0


class Presence(TypedDict):
    """What identifies a process, in values that JSON can hold."""

    host: str
    # The boot and the pid namespace in which `pid` has its meaning.
    machine: str
    pid: int
    started: float


def this_process() -> Presence:
    """Identify the current process."""
    return Presence(
        host=socket.gethostname(), machine=_machine(), pid=os.getpid(), started=psutil.Process().create_time()
    )


@cache
def _machine() -> str:
    """Identify this boot and pid namespace. Containers can share a host name, and a reboot keeps it."""
    parts: list[Any] = [socket.gethostname()]
    with suppress(OSError):
        parts += [
            Path("/proc/sys/kernel/random/boot_id").read_text().strip(),
            Path("/proc/self/ns/pid").readlink(),
        ]
    return " ".join(map(str, parts))


def is_alive(presence: Presence) -> bool | None:
    """Return whether a process is still running, or None if that cannot be told from here."""
    if presence["machine"] != _machine():
        return None
    try:
        process = psutil.Process(presence["pid"])
        if process.status() == psutil.STATUS_ZOMBIE:
            return False
        return abs(process.create_time() - presence["started"]) < _START_TOLERANCE or None
    except psutil.NoSuchProcess:
        # /proc may hide other users' processes.
        return None if psutil.pid_exists(presence["pid"]) else False
    except psutil.Error:
        return None
