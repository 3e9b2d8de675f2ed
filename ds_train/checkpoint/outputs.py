"""Decide where ds-ckpt may write. An output appears whole or not at all, and replaces only an earlier one."""

from contextlib import AbstractContextManager
from pathlib import Path

from data_tools.errors import UserError
from data_tools.storage.overlap import check_no_overlap, lies_in
from data_tools.util.folder_swap import replacing_folder
from ds_train.checkpoint import header
from ds_train.checkpoint.saved import CHECKPOINTS, require_local
from ds_train.checkpoint.zero.files import holds_zero_files


def check_place(out: Path, source: Path) -> None:
    """Refuse an output on, inside or around its source, or among the files of another model or a run."""
    require_local(out, "write to a disk, and copy the result to the store")
    if out.is_dir() and holds_zero_files(out):
        raise UserError(f"{out}: is a checkpoint; name a new folder")
    # An index stands for the shards beside it.
    check_no_overlap(out, [source.parent if source.name.endswith(".index.json") else source])
    real = out.resolve()
    for folder in real.parents:
        if (folder / header.RUN_HEADER).is_file():
            for name in (CHECKPOINTS, header.ASSETS):
                if lies_in(real, folder / name):
                    raise UserError(f"{out}: is inside a run's {name}; name a place outside them")
    is_in_export = real.is_file() and (real.parent / header.HEADER).is_file()
    if is_in_export and real in header.own_files(real.parent):
        raise UserError(f"{out}: is part of the model in {real.parent}; name a new file")


def new_export(out: Path, overwrite: bool) -> AbstractContextManager[Path]:
    """Yield a folder whose files replace those of an earlier export in `out`, if the block succeeds."""
    return replacing_folder(out, _exported_in, overwrite, flush_new=False)


def _exported_in(folder: Path) -> list[str] | None:
    """List the files of the export in a folder, or return None if it holds no export."""
    if not (folder / header.HEADER).is_file():
        return None
    try:
        return [path.relative_to(folder).as_posix() for path in header.own_files(folder)]
    except header.DamagedHeader as error:
        raise UserError(f"{error}. So its files cannot be told from yours; name a new folder") from None


def new_checkpoint_folder(out: Path) -> AbstractContextManager[Path]:
    """Yield a folder that becomes `out` if the block succeeds. `out` must be new or empty."""
    return replacing_folder(out, lambda _: None, overwrite=False, flush_new=False)
