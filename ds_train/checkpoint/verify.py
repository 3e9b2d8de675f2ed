"""Name every missing or damaged file of a checkpoint or export."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from data_tools.errors import UserError
from data_tools.util.parallel import available_cores
from ds_train.checkpoint.saved import SavedModel
from ds_train.checkpoint.zero.files import ZeroFiles
from ds_train.checkpoint.zero.reader import ZeroCheckpoint
from ds_train.tensors import checksums
from ds_train.tensors.formats.checks import never


def problems(saved: SavedModel) -> list[str]:
    """Our own folders list their checksums. Other programs' files have those that torch.save stores."""
    if listed := saved.header.get("files"):
        found = _each(lambda name: checksums.problem(saved.path / name, listed[name]), list(listed))
    elif saved.is_checkpoint:
        files = ZeroFiles(saved.path)
        names = [*files.model_files, *files.optimizer_files]
        found = _each(lambda name: _problem_of(lambda: files.open(name).verify()), names)
    else:
        found = []
    if found:
        return found
    problem = _problem_of(lambda: _assemble(saved))
    return [problem] if problem else []


def _assemble(saved: SavedModel) -> None:
    """Sound files may still not belong together."""
    if saved.is_checkpoint:
        ZeroCheckpoint(saved.path, never)
        return
    for tensor in saved.weights().values():
        tensor.read(0, 1)  # Checks its storage.


def require_sound(saved: SavedModel) -> None:
    """Before converting. A torch file's tensors are checked as they are read, so here only its size is."""
    for name, expected in saved.header.get("files", {}).items():
        check = checksums.size_problem if name.endswith(".pt") else checksums.problem
        if problem := check(saved.path / name, expected):
            raise UserError(problem)


def _each(check: Callable[[str], str | None], names: list[str]) -> list[str]:
    with ThreadPoolExecutor(min(8, available_cores())) as pool:
        return [problem for problem in pool.map(check, names) if problem]


def _problem_of(action: Callable[[], object]) -> str | None:
    try:
        action()
    except UserError as error:
        return str(error)
    return None
