"""Write files and folders of predictions, so that they appear whole or not at all."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from data_tools.errors import UserError
from data_tools.util.files import naming, new_file, parse_json, text_lines
from data_tools.util.folder_swap import replacing_folder
from ds_train.task import Team

__all__ = ["check_free", "output_file", "output_folder"]


def check_free(out: Path, overwrite: bool) -> None:
    """Raise UserError if `out` exists and may not be overwritten. Call this before the work begins."""
    if out.exists() and not overwrite:
        raise UserError(f"{out}: already exists; choose another with out=..., or add overwrite=true")


@contextmanager
def output_file(out: Path) -> Iterator[BinaryIO]:
    """Yield an open scratch file, which replaces `out` if the block succeeds."""
    with new_file(out, overwrite=True) as scratch, naming(out), scratch.open("wb") as file:
        yield file


@contextmanager
def output_folder(out: Path, marker: str, overwrite: bool, team: Team) -> Iterator[Path]:
    """Yield a scratch folder whose files replace the earlier predictions in `out`, if the block succeeds.

    Args:
        out: A new or empty folder, or one of earlier predictions. A user's files in it stay.
        marker: The name of the file that lists the predictions.
        overwrite: Whether earlier predictions may be replaced.
        team: One of its ranks creates and publishes the folder.
    """
    with ExitStack() as stack:

        def create() -> str:
            return str(stack.enter_context(_listed_folder(out, marker, overwrite)))

        yield Path(team.once(create))


@contextmanager
def _listed_folder(out: Path, marker: str, overwrite: bool) -> Iterator[Path]:
    """Yield a scratch folder, then list its files in `marker` and publish it as `out`.

    The list tells a later call which files are predictions, and may be replaced.
    """

    def written_in(folder: Path) -> list[str] | None:
        path = folder / marker
        if not path.is_file():
            return None
        names = [str(parse_json(line, f"{path}, line {number}")) for number, line in text_lines(path)]
        if not names:
            raise UserError(f"{out}: does not list which files are predictions; delete it, or choose another")
        return names

    if (out / marker).is_file():
        check_free(out, overwrite)
    with replacing_folder(out, written_in, overwrite, flush_new=False) as scratch, naming(out):
        yield scratch
        files = sorted(path.relative_to(scratch).as_posix() for path in scratch.rglob("*") if path.is_file())
        (scratch / marker).write_text("".join(f"{json.dumps(name)}\n" for name in [marker, *files]))
