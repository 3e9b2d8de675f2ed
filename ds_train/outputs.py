"""A folder of predictions, which appears whole or not at all."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from data_tools.files import check_new_folder, naming, new_folder
from ds_train.task import Team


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
