"""What clusters do to jobs, done by the toy task to itself at a chosen step."""

import os
import resource
import signal
import time

import torch

from tests.support.helpers import DEVICE


def strike(recipe, step):
    for mishap in recipe.mishaps:
        kind, at, rank = mishap.split()
        if (int(at), rank) == (step, os.environ.get("RANK")):
            globals()[kind](recipe)


def stop_file(recipe):
    (recipe.run.dir / "STOP").touch()


def first_stop_file(recipe, mark="first-stop"):
    """Strikes once in a run, so that all of its jobs can have the same recipe."""
    if not (recipe.run.dir / mark).exists():
        (recipe.run.dir / mark).touch()
        stop_file(recipe)


def second_stop_file(recipe):
    first_stop_file(recipe, "second-stop")


def full_disk(recipe):
    """Writes beyond this size fail as they would on a full disk. It leaves room for metrics.jsonl."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, resource.RLIM_INFINITY))


def free_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))


def dawdle(recipe):
    time.sleep(recipe.run.hang_seconds * 0.6)


def lag(recipe):
    time.sleep(0.5)


def hang(recipe):
    time.sleep(3600)


def freeze(recipe):
    os.kill(os.getpid(), signal.SIGSTOP)


def die(recipe):
    time.sleep(1.5)  # So that this is where the rank was last seen.
    os.kill(os.getpid(), signal.SIGKILL)


def exhaust(recipe):
    torch.empty(1 << 60, dtype=torch.uint8, device=DEVICE)


def crash(recipe):
    raise ZeroDivisionError("a bug on one rank")
