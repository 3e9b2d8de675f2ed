"""Datasets of tokens: each sample's fixed crops, as little-endian uint16 [crops, positions]."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from data_tools.errors import BadSample, UserError
from data_tools.reader import Dataset, Sample
from data_tools.shards.record import Record
from ds_train.engines.masked_image import crops
from ds_train.engines.masked_image.config import Inputs
from ds_train.engines.masked_image.tokenizer import FrozenTokenizer, to_images
from ds_train.task import UNUSABLE, Batch, Cacher, Context

VERSION = 1
_ATTRIBUTE, _MEMBER, _DTYPE = "tokens", "tokens.u16", "<u2"


def is_cache(dataset: Dataset) -> bool:
    return _ATTRIBUTE in dataset.manifest.attributes


def _making(inputs: Inputs) -> dict[str, Any]:
    return {"size": inputs.size, "margin": inputs.margin, "scales": list(inputs.sides)}


def check(dataset: Dataset, inputs: Inputs, fingerprint: str) -> None:
    made = dataset.manifest.attributes[_ATTRIBUTE]
    if made["version"] > VERSION:
        raise UserError(
            f"{dataset.path}: its tokens have the newer version {made['version']}; upgrade ds-train"
        )
    problems = [
        f"it was made with inputs.{key}={made[key]}, not {value}"
        for key, value in _making(inputs).items()
        if made[key] != value
    ]
    if made["tokenizer"] != fingerprint:
        problems.insert(0, f"it was made by another tokenizer ({made['tokenizer']}, not {fingerprint})")
    if made["crops"] < (inputs.crops or 1):
        problems.append(f"it has {made['crops']} crops, and inputs.crops is {inputs.crops}")
    if problems:
        raise UserError(f"{dataset.path}: {problems[0]}. Encode the pictures again with `ds-train cache`")


def read(sample: Sample, inputs: Inputs, draw: np.ndarray, training: bool) -> Tensor:
    if _MEMBER not in sample.members:
        raise BadSample(sample.fields.get(UNUSABLE, "it has no tokens"))
    count = sample.dataset.manifest.attributes[_ATTRIBUTE]["crops"]
    stored = np.frombuffer(sample.read([_MEMBER])[0], _DTYPE).reshape(count, -1)
    return torch.from_numpy(stored[crops.choose_crop(draw, inputs.crops or count, training)].astype(np.int64))


class TokenCacher(Cacher):
    def __init__(
        self, dataset: Dataset, tokenizer: FrozenTokenizer, fingerprint: str, inputs: Inputs, count: int
    ) -> None:
        self._tokenizer, self._inputs, self._count = tokenizer, inputs, count
        made = {"version": VERSION, "tokenizer": fingerprint, "crops": count, **_making(inputs)}
        self.attributes = {**dataset.manifest.attributes, _ATTRIBUTE: made}

    def prepare(
        self, sample: Sample, rng: np.random.Generator, context: Context
    ) -> tuple[Tensor, dict[str, Any]]:
        (pixels,) = sample.pictures([0])
        squares = [
            crops.fixed_crop(pixels, self._inputs, sample.row, number) for number in range(self._count)
        ]
        return torch.stack(squares), sample.fields

    def collate(self, examples: list[Any], rng: np.random.Generator, context: Context) -> Batch:
        squares, fields = zip(*examples, strict=True)
        return {"pixels": torch.stack(squares, dim=1), "fields": fields}

    def records(self, batch: Batch) -> list[Record]:
        # One crop of each at a time, so that memory is that of a micro-batch.
        encoded = [self._tokenizer.encode(to_images(pixels)) for pixels in batch["pixels"]]
        tokens = torch.stack(encoded, dim=1).cpu().numpy().astype(_DTYPE)
        return [
            Record(fields, [], extras={_MEMBER: own.tobytes()})
            for fields, own in zip(batch["fields"], tokens, strict=True)
        ]
