"""Checks that all ranks can talk, and see the same software, data and run folder."""

import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path

import torch

from data_tools.errors import UserError
from ds_train.commands.doctor import machine
from ds_train.commands.doctor.findings import Finding, lines
from ds_train.commands.doctor.inputs import nearest_folder
from ds_train.config import Recipe
from ds_train.distributed import launch, signals
from ds_train.distributed.ranks import Ranks
from ds_train.recipe.loading import run_identity
from ds_train.run.folder import open_datasets
from ds_train.util.units import bytes_text

_PROBE_VALUES = 1 << 22
# A network file system may take this long to show a new file.
_VISIBLE_SECONDS = 10.0


def deadline(seconds: float) -> AbstractContextManager[None]:
    """Return a context that reports a network failure and exits if its block takes too long."""

    def give_up() -> None:
        text = (
            f"rank {launch.rank()} on {socket.gethostname()} heard nothing from the others in {seconds:g} s"
        )
        print(*lines([("", [Finding("FAILED", "network", text, launch.NETWORK_REMEDY)])]), file=sys.stdout)
        signals.leave(signals.FAILED)

    return signals.time_limit(seconds, give_up)


def check_network(ranks: Ranks) -> Iterator[Finding]:
    """Check the result of an all-reduce, and measure its speed."""
    hosts = set(ranks.gather(socket.gethostname()))
    values = torch.ones(_PROBE_VALUES, device=ranks.device)
    start = time.perf_counter()
    if not (ranks.sum(values) == ranks.world).all():
        yield Finding(
            "FAILED", "network", "an all-reduce gave wrong sums", "tell the cluster's administrator"
        )
    rate = bytes_text(values.nbytes / (time.perf_counter() - start))
    yield Finding("ok", "network", f"{ranks.world} ranks on {len(hosts)} hosts all-reduce {rate} a second")


def check_agreement(recipe: Recipe | None, ranks: Ranks) -> Iterator[Finding]:
    """Check that all ranks have the same package versions, recipe, data and run folder."""
    yield _check_same("same versions", machine.versions(), ranks, "use one environment on every machine")
    if not recipe:
        return
    yield _check_same(
        "same recipe", run_identity(recipe), ranks, "give every machine the same recipe and keys"
    )
    yield _check_same(
        "same data", _fingerprints(recipe), ranks, "mount or copy the same datasets on every machine"
    )
    yield from _check_shared_folder(nearest_folder(recipe.run.dir), str(recipe.run.dir), ranks)


def _check_same(topic: str, value: object, ranks: Ranks, remedy: str) -> Finding:
    """Check that every rank has the same `value` as rank 0."""
    values = ranks.gather(value)
    hosts = ranks.gather(socket.gethostname())
    differing = [f"rank {rank} on {host}" for rank, host in enumerate(hosts) if values[rank] != values[0]]
    if differing:
        return Finding("FAILED", topic, f"{len(differing)} differ from rank 0, first {differing[0]}", remedy)
    return Finding("ok", topic, "on every rank")


def _fingerprints(recipe: Recipe) -> list[str] | None:
    """Return the fingerprint of each dataset, or None if one does not open."""
    try:
        opened = [open_datasets(entries, recipe) for entries in (recipe.data.train, recipe.data.val)]
    except (UserError, OSError):
        return None
    return [dataset.manifest.fingerprint for datasets in opened for dataset in datasets.values()]


def _check_shared_folder(folder: Path, run_dir: str, ranks: Ranks) -> Iterator[Finding]:
    """Check that every rank sees a file that rank 0 creates in `folder`."""
    with ExitStack() as stack:
        name = ""
        with suppress(OSError):  # The disk's own check reports that.
            if ranks.is_rank_zero:
                name = stack.enter_context(tempfile.NamedTemporaryFile(dir=folder, prefix=".doctor-")).name
        name = Path(ranks.gather(name)[0]).name
        give_up = time.monotonic() + _VISIBLE_SECONDS
        while not (folder / name).exists() and time.monotonic() < give_up:
            time.sleep(0.5)
        remedy = "put run.dir on a file system that every machine mounts at the same path"
        yield _check_same("same run.dir", (run_dir, (folder / name).exists()), ranks, remedy)
