"""Name every missing or damaged file of a checkpoint or export."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from data_tools.errors import UserError
from data_tools.util.parallel import available_cores
from ds_train.checkpoint.saved import SavedModel
from ds_train.checkpoint.zero.files import ZeroFiles
from ds_train.checkpoint.zero.reader import ZeroCheckpoint
from ds_train.tensors import checksums
from ds_train.tensors.formats.checks import never
from ds_train.util.byte_progress import byte_progress


def problems(saved: SavedModel) -> list[str]:
    """Read every file of a model, and return a message for each that is missing or damaged.

    Our own folders list their checksums. Other programs' files have those that `torch.save` stores.
    """
    listed = saved.header.get("files")
    found = []
    if listed:
        with byte_progress(f"checking {saved.path}", sum(file["bytes"] for file in listed.values())):
            found = _check_each(lambda name: checksums.problem(saved.path / name, listed[name]), list(listed))
    elif saved.is_checkpoint:
        files = ZeroFiles(saved.path)
        names = [*files.model_files, *files.optimizer_files]
        found = _check_each(lambda name: files.open(name).verify(), names)
    return found or _check_each(_assemble, [saved])


def _assemble(saved: SavedModel) -> None:
    """Put a model's tensors together, since sound files may still not belong to one another."""
    if saved.is_checkpoint:
        ZeroCheckpoint(saved.path, never)
        return
    for tensor in saved.weights().values():
        tensor.read(0, 1)  # Checks its storage.


def require_sound(saved: SavedModel) -> None:
    """Raise UserError if a file that the model's header lists is missing or damaged.

    A PyTorch file's tensors are checked as they are read, so only its size is checked here.
    """
    listed = saved.header.get("files", {})
    to_read = {name for name in listed if not name.endswith(".pt")}
    with byte_progress(f"checking {saved.path}", sum(listed[name]["bytes"] for name in to_read)):
        for name, expected in listed.items():
            check = checksums.problem if name in to_read else checksums.size_problem
            problem = check(saved.path / name, expected)
            if problem:
                raise UserError(problem)


def _check_each(check: Callable[[Any], str | None], items: list[Any]) -> list[str]:
    """Check items on several threads, and collect the messages that `check` returns or raises."""

    def problem_of(item: Any) -> str | None:
        try:
            return check(item)
        except UserError as error:
            return str(error)

    with ThreadPoolExecutor(min(8, available_cores())) as pool:
        return [problem for problem in pool.map(problem_of, items) if problem]
