"""Rewrite a checkpoint for another world size or stage, so that DeepSpeed's own loader opens it there."""

import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from data_tools.errors import UserError
from data_tools.util.parallel import available_cores
from ds_train.checkpoint import header
from ds_train.checkpoint.outputs import check_place, new_checkpoint_folder
from ds_train.checkpoint.saved import LATEST, SavedModel
from ds_train.checkpoint.verify import require_sound
from ds_train.checkpoint.zero.reader import ZeroCheckpoint
from ds_train.checkpoint.zero.writer import Resharding
from ds_train.tensors.floats import PRECISIONS
from ds_train.tensors.formats.torch_writer import write_torch_file

log = logging.getLogger(__name__)


def reshard(
    saved: SavedModel, out: Path, stage: int | None, world: int | None, config: dict[str, Any] | None = None
) -> Resharding:
    """Write a checkpoint again for another layout, with its optimizer state.

    Args:
        saved: The checkpoint.
        out: Becomes a folder for DeepSpeed's `load_checkpoint`, with one checkpoint and a `latest` file.
        stage: The new ZeRO stage. By default it is that of `config`, or else the saved one.
        world: The new world size. By default it is unchanged.
        config: The DeepSpeed configuration that will load the result. By default it is the saved one.

    Returns:
        The layout that was written.
    """
    if not saved.is_checkpoint:
        raise UserError(f"{saved.path}: holds only weights; resharding needs a checkpoint")
    check_place(out, saved.path)
    require_sound(saved)
    source = ZeroCheckpoint(saved.path)
    if stage is None:
        stage = ((config or {}).get("zero_optimization") or {}).get("stage", source.stage)
    if stage not in (0, 1, 2, 3):
        raise UserError(f"--deepspeed: zero_optimization.stage must be 0, 1, 2 or 3, not {stage!r}")
    target = Resharding(source, stage, world or source.world, source.config if config is None else config)
    if source.dtype == PRECISIONS["fp16"] and bool(stage) != bool(source.stage):
        log.warning(
            "at stage 0, DeepSpeed 0.20 divides fp16 gradients by a loss scale that it never applied, so the "
            "optimizer's moments will not suit the new stage at first"
        )
    with new_checkpoint_folder(out) as scratch, ThreadPoolExecutor(min(8, available_cores())) as pool:
        folder = scratch / saved.path.resolve().name
        folder.mkdir()
        files = target.files()
        written = pool.map(lambda name: write_torch_file(folder / name, files[name]()), files)
        checksums = dict(zip(files, written, strict=True))
        if saved.header:
            header.copy_description(saved.path, folder)
            facts = saved.header | {"files": header.list_files(folder, checksums)}
            header.write_header(folder, header.CHECKPOINT_FORMAT, facts, durable=False)
        (scratch / LATEST).write_text(folder.name)
    return target
