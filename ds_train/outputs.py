"""Files and folders of predictions, which appear whole or not at all."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from data_tools.errors import UserError
from data_tools.files import check_new_folder, naming, new_file, new_folder
from ds_train.task import Team


def check_free(out: Path, overwrite: bool) -> None:
    """Before the work, which may take hours."""
    if out.exists() and not overwrite:
        raise UserError(f"{out}: already exists; choose another with out=..., or add overwrite=true")


@contextmanager
def output_file(out: Path) -> Iterator[BinaryIO]:
    with new_file(out, overwrite=True) as scratch, naming(out), scratch.open("wb") as file:
        yield file


@contextmanager
def output_folder(out: Path, marker: str, overwrite: bool, team: Team) -> Iterator[Path]:
    """Yields a scratch folder for the rank that writes. It becomes `out` if the block succeeds."""
    with ExitStack() as stack:

        def create() -> str:
            check_new_folder(out, marker, overwrite, "overwrite=true")
            scratch = stack.enter_context(new_folder(out, marker, overwrite))
            stack.enter_context(naming(out))
            (scratch / marker).touch()
            return str(scratch)

        yield Path(team.once(create))
