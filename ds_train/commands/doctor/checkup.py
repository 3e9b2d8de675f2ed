"""Run every check, on one process or on all of a launcher's ranks."""

import os
import socket
from contextlib import ExitStack

from ds_train.commands.doctor import cluster, machine
from ds_train.commands.doctor.findings import Finding, lines
from ds_train.commands.doctor.inputs import Inputs
from ds_train.config import Recipe
from ds_train.distributed import launch, supervisor
from ds_train.distributed.ranks import Ranks


def examine(recipe: Recipe | None, timeout: float) -> bool:
    """Run the checks and print what they find.

    Args:
        recipe: The recipe whose data, weights and disk to check, if any.
        timeout: How many seconds ranks wait for each other.

    Returns:
        Whether every check passed, perhaps with warnings.
    """
    if not launch.is_rank():
        return _report([("", _check_machine(recipe, supervisor.count_ranks(None)))])
    with ExitStack() as stack:
        with cluster.deadline(timeout):
            ranks = stack.enter_context(Ranks.join())
            together = list(cluster.check_network(ranks))
        together += cluster.check_agreement(recipe, ranks)
        checks_machine = os.environ["LOCAL_RANK"] == "0"  # The ranks of one machine would all find the same.
        own = _check_machine(recipe, ranks.world) if checks_machine else []
        parts = ranks.gather((socket.gethostname(), own))
        return ranks.on_rank_zero(lambda: _report([*parts, (socket.gethostname(), together)]))


def _check_machine(recipe: Recipe | None, world: int) -> list[Finding]:
    """Check this machine, for a job of `world` ranks."""
    findings = [*machine.check_packages(), *machine.check_devices(recipe), *machine.check_compiler(recipe)]
    if not recipe:
        return [*findings, *machine.check_shared_memory(), *machine.check_open_files([])]
    inputs = Inputs(recipe, world)
    checked = list(inputs.check())
    return [
        *findings,
        *machine.check_shared_memory(),
        *machine.check_open_files(inputs.shard_counts),
        *checked,
    ]


def _report(by_host: list[tuple[str, list[Finding]]]) -> bool:
    """Print the findings, and return whether none is a failure."""
    print(*lines(by_host), sep="\n", flush=True)
    return all(finding.level != "FAILED" for _, findings in by_host for finding in findings)
