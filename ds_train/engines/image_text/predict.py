"""Embed images or texts, rank images by a text, or classify them."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from data_tools.errors import UserError
from data_tools.util.lists import MAX_CLASSES_BYTES, read_classes, read_list
from ds_train.engines.image_text.config import PredictOptions
from ds_train.engines.image_text.embeddings import Embedder
from ds_train.engines.image_text.model import DualEncoder
from ds_train.task import OpenData
from ds_train.toolkit.image_files import image_files
from ds_train.toolkit.outputs import check_free, output_file

Rows = Iterator[dict[str, Any]]


def predictions(embedder: Embedder, options: PredictOptions, open_data: OpenData) -> Rows:
    """Answer the question that the keys ask."""
    if options.out:
        check_free(options.out, options.overwrite)
    texts = _listed(options.text, lambda file: [line for _, line in read_list(file, MAX_CLASSES_BYTES)])
    classes = _listed(options.classes, partial(read_classes, in_use=()))
    if not options.image and not options.data:
        return _embeddings(embedder, "text", texts, embedder.texts(texts), options.out)

    names, images = _images(embedder, options, open_data)
    if classes:
        return _classify(embedder.model, names, images, classes, embedder.classes(classes), options.top)
    if texts:
        return _rank(names, images, texts, embedder.texts(texts), options.top)
    return _embeddings(embedder, "image", names, images, options.out)


def _listed(values: Sequence[str], read: Callable[[Path], list[str]]) -> list[str]:
    """Return the distinct values, or the entries of the .txt file that they name."""
    if len(values) == 1 and values[0].lower().endswith(".txt"):
        file = Path(values[0]).expanduser()
        values = read(file)
        if not values:
            raise UserError(f"{file}: is empty")
    return list(dict.fromkeys(value.strip() for value in values))


def _images(embedder: Embedder, options: PredictOptions, open_data: OpenData) -> tuple[list[str], Tensor]:
    """Embed each image once, and name it by its file or by its id in the dataset."""
    if options.image:
        files = image_files(options.image)
        return [str(file) for file in files], embedder.files(files)
    facts, images = embedder.dataset(open_data(options.data))
    rows = list({one.record: row for row, one in enumerate(facts)}.values())
    return [str(facts[row].id) for row in rows], images[rows]


def _classify(
    model: DualEncoder, names: list[str], images: Tensor, classes: list[str], targets: Tensor, top: int
) -> Rows:
    """Give each image its likeliest classes, with their probabilities among these classes."""
    scale = model.scale()
    for name, image in zip(names, images, strict=True):
        probabilities, indices = (scale * targets @ image).softmax(0).topk(min(top, len(classes)))
        best = [classes[index] for index in indices.tolist()]
        rounded = [round(probability, 4) for probability in probabilities.tolist()]
        yield {"image": name, "class": best[0], "probabilities": dict(zip(best, rounded, strict=True))}


def _rank(names: list[str], images: Tensor, texts: list[str], queries: Tensor, top: int) -> Rows:
    """Give each text its nearest images. The text with the best match comes first."""
    nearest = [(images @ query).topk(min(top, len(names))) for query in queries]
    for text, found in sorted(zip(texts, nearest, strict=True), key=lambda pair: -pair[1].values[0].item()):
        for similarity, index in zip(found.values.tolist(), found.indices.tolist(), strict=True):
            yield {"text": text, "image": names[index], "similarity": round(similarity, 4)}


def _embeddings(embedder: Embedder, key: str, names: list[str], embeddings: Tensor, out: Path | None) -> Rows:
    """Print each embedding under its name, or write them all to `out`."""
    if not out:
        yield from (
            {key: name, "embedding": row.tolist()} for name, row in zip(names, embeddings, strict=True)
        )
        return

    def write() -> None:
        with output_file(out) as file:
            np.savez(file, names=names, embeddings=embeddings.cpu().numpy())

    embedder.team.once(write)
    yield {"out": str(out), f"{key}s": len(names)}
