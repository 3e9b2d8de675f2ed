"""Embed touches, and write the embeddings to a file or find each one's nearest captions."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from data_tools.errors import UserError
from data_tools.util.files import text_lines
from data_tools.util.lists import MAX_ENTRY_LENGTH
from data_tools.util.sensors import UNIVERSAL, sensor_name
from ds_train.engines.touch_align import touch_files
from ds_train.engines.touch_align.captions import Captions, Tokens
from ds_train.engines.touch_align.config import PredictOptions
from ds_train.engines.touch_align.data import TOUCH_ONLY
from ds_train.engines.touch_align.sensor_table import SensorTable
from ds_train.task import Batch, Context, Evaluation, Team
from ds_train.toolkit.outputs import check_free, output_file

log = logging.getLogger(__name__)

MAX_CAPTIONS = 100_000

FeaturesOf = Callable[[Batch], np.ndarray]


class Embedded(NamedTuple):
    """One touch's features, with its sample's fields and whether it is a "still" or a "clip"."""

    fields: dict[str, Any]
    kind: str
    # The sensor whose tokens were used.
    sensor: str
    features: np.ndarray

    @property
    def embedding(self) -> np.ndarray:
        """The features at unit length."""
        return self.features / np.linalg.norm(self.features)


def check_output(options: PredictOptions) -> None:
    """Refuse an `out` that cannot be written, before any work is done."""
    if options.out and options.out.suffix.lower() != ".npz":
        raise UserError(f"{options.out}: embeddings are written as an .npz file; give it that ending")
    if options.out:
        check_free(options.out, options.overwrite)


def embed_dataset(features_of: FeaturesOf, evaluation: Evaluation, sensor: str | None) -> list[Embedded]:
    """Embed every still and clip.

    Args:
        features_of: Gives a batch's features, as [samples, width].
        evaluation: A pass over the data.
        sensor: The sensor that `features_of` uses in place of each sample's own.
    """
    samples: list[Embedded] = []
    for kind, group in TOUCH_ONLY.items():
        rows = evaluation.dataset.groups.get(group, ())
        parts = evaluation.map(
            partial(_embed, features_of, sensor, kind), rows, Context(training=False, group=kind)
        )
        samples += [sample for _, part in parts for sample in part]
    if not samples:
        raise UserError(f"{evaluation.dataset.path}: has no frames that can be read")
    return samples


def embed_files(
    features_of: FeaturesOf, path: Path, size: int, sensor: str | None, team: Team
) -> list[Embedded]:
    """Embed a picture as a still and a video as clips, or all of those in a folder.

    Args:
        size: The side of the model's images. The other arguments are as in `embed_dataset`.
    """

    def embed(group: list[Path]) -> list[Embedded]:
        kind = "clip" if touch_files.is_video(group[0]) else "still"
        batches = touch_files.load_batches(group, size)
        return [sample for batch in batches for sample in _embed(features_of, sensor, kind, batch)]

    return list(chain.from_iterable(team.collect("Embedding", embed, touch_files.file_groups(path), list)))


def _embed(features_of: FeaturesOf, sensor: str | None, kind: str, batch: Batch) -> list[Embedded]:
    return [
        Embedded(fields, kind, sensor_name(sensor or fields.get("sensor")), features)
        for fields, features in zip(batch["fields"], features_of(batch), strict=True)
    ]


def with_known_sensors(samples: list[Embedded], table: SensorTable) -> list[Embedded]:
    """Warn of the sensors that the model has not seen, and name them for the universal tokens they got."""
    unseen = {sample.sensor for sample in samples} - {UNIVERSAL, *table.rows}
    if unseen:
        known = ", ".join(table.rows) or "none"
        log.warning(
            "%s: unseen, so embedded with the universal tokens (known: %s)", ", ".join(sorted(unseen)), known
        )
    return [sample._replace(sensor=UNIVERSAL) if sample.sensor in unseen else sample for sample in samples]


def write_embeddings(out: Path, samples: Sequence[Embedded]) -> dict[str, Any]:
    """Write the samples as an .npz file, and return the result to print."""
    arrays: dict[str, Any] = {
        "embeddings": [sample.embedding for sample in samples],
        "features": [sample.features for sample in samples],
        "ids": [str(sample.fields.get("id", "")) for sample in samples],
        "kinds": [sample.kind for sample in samples],
        "sensors": [sample.sensor for sample in samples],
    }
    with output_file(out) as file:
        np.savez(file, **arrays)
    return {"out": str(out), "samples": len(samples)}


def listed_captions(path: Path, captions: Captions) -> dict[Tokens, str]:
    """Read a file with one caption on each line. Return each distinct caption by its tokens."""
    found: dict[Tokens, str] = {}
    for number, text in text_lines(path, MAX_ENTRY_LENGTH):
        found.setdefault(captions.encode(text), text.strip())
        if len(found) > MAX_CAPTIONS:
            raise UserError(f"{path}, line {number}: over the limit of {MAX_CAPTIONS:,} captions")
    if not found:
        raise UserError(f"{path}: is empty; write one caption on each line")
    return found


def own_captions(samples: Sequence[Embedded], captions: Captions) -> dict[Tokens, str]:
    """Return the samples' distinct captions by their tokens. Those stored as tokens are decoded."""
    found = {captions.tokens_of(sample.fields): sample.fields.get("caption") for sample in samples}
    return {
        tokens: text or captions.tokenizer.decode(tokens).strip() for tokens, text in found.items() if tokens
    }


def nearest_captions(
    samples: Sequence[Embedded],
    candidates: dict[Tokens, str],
    captions: Captions,
    top: int,
    device: torch.device,
) -> Iterator[dict[str, Any]]:
    """Yield, for each sample, the `top` candidates by cosine similarity."""
    texts = list(candidates.values())
    embeddings = captions.embeddings(list(candidates), device).cpu().numpy()
    for sample in samples:
        scores = embeddings @ sample.embedding
        best = [
            {"caption": texts[index], "score": round(float(scores[index]), 4)}
            for index in np.argsort(-scores, kind="stable")[:top]
        ]
        yield {"id": sample.fields.get("id"), "kind": sample.kind, "sensor": sample.sensor, "captions": best}
