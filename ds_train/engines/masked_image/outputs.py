"""Write samples as a grid, as PNGs, or as the .npz that FID evaluators read."""

import io
import itertools
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from data_tools.errors import UserError
from ds_train.engines.masked_image.classes import Classes
from ds_train.engines.masked_image.config import PredictOptions
from ds_train.task import Team
from ds_train.toolkit.outputs import check_free, output_file, output_folder
from ds_train.toolkit.previews import sheet

# A class's row, and a sample's number within the class.
Wanted = Sequence[tuple[int, int]]
MAX_GRID, _GRID_CLASSES, _GRID_COLUMNS = 1024, 10, 16
_GRID_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG"}
_MARKER = ".samples"


def write_samples(
    draw: Callable[[Wanted], np.ndarray], classes: Classes, options: PredictOptions, batch: int, team: Team
) -> dict[str, Any]:
    """The kind of output follows the name of `options.out`."""
    out, suffix = options.out, options.out.suffix.lower()
    is_grid = suffix in _GRID_FORMATS
    if suffix[1:].isalpha() and not (is_grid or suffix == ".npz" or out.is_dir()):
        raise UserError(f"{out}: name a .png or .jpg for a grid, an .npz, or a folder for single pictures")
    usual = range(min(classes.count, _GRID_CLASSES) if is_grid else classes.count)
    labels = list(dict.fromkeys(map(classes.find, options.classes))) or usual
    if is_grid and len(labels) * options.per_class > MAX_GRID:
        raise UserError(f"{out}: a grid holds at most {MAX_GRID:,} samples; name a folder or an .npz file")
    if not out.is_dir() or (out / _MARKER).is_file():
        check_free(out, options.overwrite)

    # Classes take turns, because the standard evaluator scores consecutive groups of samples.
    wanted = [(label, number) for number in range(options.per_class) for label in labels]
    batches = [wanted[at : at + batch] for at in range(0, len(wanted), batch)]
    if is_grid:
        names = list(map(classes.name, labels))
        team.collect("Sampling", draw, batches, lambda parts: _write_grid(out, names, parts))
    elif suffix == ".npz":
        team.collect("Sampling", draw, batches, lambda parts: _write_npz(out, wanted, parts))
    else:
        files = (f"{_folder_name(classes, label)}/{number:06d}.png" for label, number in wanted)
        with output_folder(out, _MARKER, options.overwrite, team) as scratch:
            team.collect(
                "Sampling",
                lambda some: list(map(_png, draw(some))),
                batches,
                lambda parts: _write_files(scratch, files, itertools.chain.from_iterable(parts)),
            )
    return {"out": str(out), "samples": len(wanted), "classes": len(labels)}


def _write_grid(out: Path, names: Sequence[str], parts: Iterator[np.ndarray]) -> None:
    with output_file(out) as file:
        pictures, rows = np.concatenate(list(parts)), []
        for at, name in enumerate(names):
            own = pictures[at :: len(names)]
            rows += [
                (name, own[start : start + _GRID_COLUMNS]) for start in range(0, len(own), _GRID_COLUMNS)
            ]
        Image.fromarray(sheet(rows)).save(file, _GRID_FORMATS[out.suffix.lower()])


def _write_npz(out: Path, wanted: Wanted, parts: Iterator[np.ndarray]) -> None:
    """In a stream, since 50,000 samples are 10 GB."""
    with output_file(out) as file, zipfile.ZipFile(file, "w") as archive:
        with archive.open("arr_0.npy", "w", force_zip64=True) as member:
            for at, pictures in enumerate(parts):
                if not at:
                    shape = (len(wanted), *pictures.shape[1:])
                    header = {"descr": "|u1", "fortran_order": False, "shape": shape}
                    np.lib.format.write_array_header_1_0(member, header)
                member.write(pictures.tobytes())
        with archive.open("arr_1.npy", "w") as member:
            np.save(member, np.array([label for label, _ in wanted]))


def _write_files(folder: Path, names: Iterable[str], contents: Iterable[bytes]) -> None:
    for name, content in zip(names, contents, strict=True):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def _folder_name(classes: Classes, label: int) -> str:
    """The number keeps names apart, and in order, whatever is removed from them."""
    number = f"{label:0{len(str(classes.count - 1))}d}"
    return f"{number}-" + re.sub(r"[^\w-]+", "_", classes.name(label))[:48] if classes.names else number


def _png(pixels: np.ndarray) -> bytes:
    encoded = io.BytesIO()
    Image.fromarray(pixels).save(encoded, "PNG")
    return encoded.getvalue()
