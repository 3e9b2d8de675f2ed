"""Write samples as a grid, as PNGs, or as the .npz that FID evaluators read."""

import io
import itertools
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from data_tools.errors import UserError
from ds_train.engines.masked_image.classes import Classes
from ds_train.engines.masked_image.config import PredictOptions
from ds_train.engines.masked_image.sampling import SampleIds
from ds_train.task import Team
from ds_train.toolkit.outputs import check_free, output_file, output_folder
from ds_train.toolkit.previews import sheet

MAX_GRID = 1024
_GRID_CLASSES = 10
_GRID_COLUMNS = 16
_GRID_SIDE = 512
_GRID_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG"}
_MARKER = ".samples"


def write_samples(
    generate: Callable[[SampleIds], np.ndarray],
    classes: Classes,
    options: PredictOptions,
    batch_size: int,
    team: Team,
    edited: np.ndarray | None = None,
) -> dict[str, Any]:
    """Generate the samples that `ds-train predict` asks for, in the format that `options.out` implies.

    Args:
        generate: Returns uint8 images [batch, height, width, 3] for a batch of sample ids.
        edited: If the samples are edits, a picture of their input, for the grid's first row. By default
            edits are drawn with no class.

    Returns:
        The summary to print.
    """
    out = options.out
    suffix = out.suffix.lower()
    is_grid = suffix in _GRID_FORMATS
    if suffix[1:].isalpha() and not (is_grid or suffix == ".npz" or out.is_dir()):
        raise UserError(f"{out}: name a .png or .jpg for a grid, an .npz, or a folder for single pictures")
    default_labels = range(min(classes.count, _GRID_CLASSES) if is_grid else classes.count)
    if edited is not None:
        default_labels = range(classes.count, classes.count + 1)
    labels = list(dict.fromkeys(map(classes.find, options.classes))) or default_labels
    if is_grid and len(labels) * options.per_class > MAX_GRID:
        raise UserError(f"{out}: a grid holds at most {MAX_GRID:,} samples; name a folder or an .npz file")
    if not out.is_dir() or (out / _MARKER).is_file():
        check_free(out, options.overwrite)

    # Classes take turns, because the standard evaluator scores consecutive groups of samples.
    sample_ids = [(label, number) for number in range(options.per_class) for label in labels]
    work = [sample_ids[start : start + batch_size] for start in range(0, len(sample_ids), batch_size)]
    if is_grid:
        names = list(map(classes.name, labels))
        team.collect("Sampling", generate, work, partial(_write_grid, out, names, edited))
    elif suffix == ".npz":
        team.collect("Sampling", generate, work, partial(_write_npz, out, sample_ids))
    else:
        files = (f"{_folder_name(classes, label)}/{number:06d}.png" for label, number in sample_ids)
        with output_folder(out, _MARKER, options.overwrite, team) as scratch:
            team.collect(
                "Sampling",
                lambda batch_ids: list(map(_encode_png, generate(batch_ids))),
                work,
                lambda batches: _write_files(scratch, files, itertools.chain.from_iterable(batches)),
            )
    return {"out": str(out), "samples": len(sample_ids), "classes": len(labels)}


def _write_grid(
    out: Path, names: Sequence[str], edited: np.ndarray | None, batches: Iterator[np.ndarray]
) -> None:
    """Write one sheet, with each class's samples in rows of their own beside its name."""
    with output_file(out) as file:
        images = np.stack([_thumbnail(pixels) for batch in batches for pixels in batch])
        rows = [] if edited is None else [("input", _thumbnail(edited)[None])]
        for index, name in enumerate(names):
            of_class = images[index :: len(names)]
            rows += [
                (name, of_class[start : start + _GRID_COLUMNS])
                for start in range(0, len(of_class), _GRID_COLUMNS)
            ]
        Image.fromarray(sheet(rows)).save(file, _GRID_FORMATS[out.suffix.lower()])


def _thumbnail(pixels: np.ndarray) -> np.ndarray:
    image = Image.fromarray(pixels)
    image.thumbnail((_GRID_SIDE, _GRID_SIDE))
    return np.asarray(image)


def _write_npz(out: Path, sample_ids: SampleIds, batches: Iterator[np.ndarray]) -> None:
    """Write the images as `arr_0` and their labels as `arr_1`.

    `np.savez` would need all the images in memory, and 50,000 of them are 10 GB.
    """
    with output_file(out) as file, zipfile.ZipFile(file, "w") as archive:
        with archive.open("arr_0.npy", "w", force_zip64=True) as member:
            for index, images in enumerate(batches):
                if index == 0:
                    shape = (len(sample_ids), *images.shape[1:])
                    header = {"descr": "|u1", "fortran_order": False, "shape": shape}
                    np.lib.format.write_array_header_1_0(member, header)
                member.write(images.tobytes())
        with archive.open("arr_1.npy", "w") as member:
            np.save(member, np.array([label for label, _ in sample_ids]))


def _write_files(folder: Path, names: Iterable[str], contents: Iterable[bytes]) -> None:
    for name, content in zip(names, contents, strict=True):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def _folder_name(classes: Classes, label: int) -> str:
    """Name a class's folder. Its number comes first, so that cleaned names stay distinct and sorted."""
    number = f"{label:0{len(str(classes.count - 1))}d}"
    return f"{number}-" + re.sub(r"[^\w-]+", "_", classes.name(label))[:48] if classes.names else number


def _encode_png(pixels: np.ndarray) -> bytes:
    encoded = io.BytesIO()
    Image.fromarray(pixels).save(encoded, "PNG")
    return encoded.getvalue()
