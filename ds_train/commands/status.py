"""`ds-train status`: say how runs are doing."""

import json
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from data_tools.errors import UserError

if TYPE_CHECKING:
    from ds_train.tracking.status import RunStatus

RunFolders = Annotated[list[str], typer.Argument(metavar="RUN...", help="Run folders.")]

_HEADINGS = ("run", "state", "step", "loss", "samples/s", "time left", "checkpoint")


def status(
    runs: RunFolders, as_json: Annotated[bool, typer.Option("--json", help="Print a list in JSON.")] = False
) -> None:
    """Say whether each run is running, stopped, failed or finished, and how far it has come."""
    from ds_train.tracking.status import run_status

    found = []
    problems = []
    for run in runs:
        try:
            found.append(run_status(run_folder(run)))
        except UserError as error:  # A stray file among `runs/*` does not hide the others.
            problems.append(str(error))
    if as_json:
        print(json.dumps(list(map(asdict, found)), indent=2))
    elif found:
        _print_table(found)
    if problems:
        raise UserError("\nerror: ".join(problems))


def run_folder(argument: str) -> Path:
    """Return the path that an argument names, or raise UserError for a URL."""
    if "://" in argument:
        raise UserError(f"{argument}: is a URL; name the run's folder")
    return Path(argument)


def _print_table(statuses: "list[RunStatus]") -> None:
    """Print a row for each run, with its cause on a line below it."""
    rows = [_HEADINGS, *map(_cells, statuses)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row, one in zip(rows, [None, *statuses], strict=True):
        print("  ".join(map(str.ljust, row, widths)).rstrip())
        if one and one.cause:
            print(f"  {'restarting after: ' if one.state == 'running' else ''}{_summary(one.cause)}")


def _cells(one: "RunStatus") -> tuple[str, ...]:
    return (
        _printable(one.run),
        one.state,
        f"{one.step}/{one.total_steps or '?'}",
        "-" if one.loss is None else f"{one.loss:.4g}",
        "-" if one.samples_per_second is None else f"{one.samples_per_second:.1f}",
        str(timedelta(seconds=round(one.seconds_left))) if one.seconds_left else "-",
        Path(one.checkpoint).name if one.checkpoint else "-",
    )


def _summary(cause: str) -> str:
    """Shorten a report to its first line and, if it has a traceback, the exception."""
    first, *rest = cause.strip().removeprefix("error: ").splitlines() or [""]
    exceptions = [line for line in rest if line and not line.startswith((" ", "Traceback"))]
    has_traceback = any(line.startswith("Traceback") for line in rest)
    return _printable(f"{first} {exceptions[-1]}" if has_traceback and exceptions else first)


def _printable(text: str) -> str:
    """Escape control characters, which could drive the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
