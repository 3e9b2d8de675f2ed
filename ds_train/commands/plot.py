"""`ds-train plot`: draw the curves of runs to a file."""

from pathlib import Path
from typing import Annotated

import typer

from data_tools.errors import UserError
from ds_train.commands.status import RunFolders, run_folder

_SUFFIXES = (".png", ".svg", ".pdf")


def plot(
    runs: RunFolders,
    out: Annotated[Path, typer.Option(help="The .png, .svg or .pdf file to write.")] = Path("curves.png"),
    metric: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="Draw this key of metrics.jsonl, or those that match a pattern such as 'eval/*'.",
            show_default="the loss, evaluations, rates, gradient norm and speed",
        ),
    ] = None,
) -> None:
    """Draw a panel for each metric, with a line for each run."""
    from data_tools.util.files import new_file
    from ds_train.checkpoint.saved import require_local
    from ds_train.tracking.curves import choose_metrics, draw, read_curves

    require_local(out, "name a file on a disk")
    if out.suffix.lower() not in _SUFFIXES:
        raise UserError(f"{out}: name a file that ends in {', '.join(_SUFFIXES)}")
    curves = {str(folder): read_curves(folder) for folder in map(run_folder, runs)}
    names = choose_metrics(curves.values(), metric or [])
    with new_file(out, overwrite=True) as scratch:
        draw(curves, names, scratch)
    print(f"drew {', '.join(names)} to {out}")
