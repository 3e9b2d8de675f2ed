"""Write the results of `eval --out`, and keep that file off the evaluation's inputs."""

from collections.abc import Iterable
from pathlib import Path

from data_tools.errors import UserError
from data_tools.storage.overlap import check_no_overlap
from data_tools.util.files import new_file, read_settings
from ds_train.checkpoint.header import RUN_HEADER


def check_place(out: Path, model: Path, datasets: Iterable[Path]) -> None:
    """Refuse a place in the model or a dataset, or on a file that the model's run needs."""
    place = out.resolve()
    if place.is_dir():
        raise UserError(f"{out}: is a folder; name a file for the results")
    check_no_overlap(out, [model, *datasets])
    is_in_a_run = any((folder / RUN_HEADER).is_file() for folder in place.parents)
    if place.is_file() and (is_in_a_run or place.suffix == ".tar") and not _holds_results(place):
        raise UserError(f"{out}: exists, and does not hold earlier results; name another file")


def write(out: Path, text: str) -> None:
    """Replace the file all at once. A pipe or a device, such as /dev/stdout, is written in place."""
    if out.exists() and not out.is_file():
        out.write_text(text)
        return
    with new_file(out.resolve(), overwrite=True) as scratch:
        scratch.write_text(text)


def _holds_results(path: Path) -> bool:
    """Whether a file looks like earlier results: numbers by metric, for each dataset."""
    try:
        datasets = read_settings(path).values()
    except UserError:
        return False
    return all(
        isinstance(metrics, dict) and all(isinstance(value, int | float | None) for value in metrics.values())
        for metrics in datasets
    )
