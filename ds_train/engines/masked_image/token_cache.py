"""Token caches: datasets of each sample's tokenized crops, as little-endian uint16 [crops, positions]."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from data_tools.errors import BadSample, UserError
from data_tools.reader import Dataset, Sample
from data_tools.shards.record import Record
from ds_train.engines.masked_image.config import Inputs
from ds_train.engines.masked_image.data import choose_crop, fixed_crop, to_images
from ds_train.engines.masked_image.networks.vqvae import FrozenTokenizer
from ds_train.task import UNUSABLE, Batch, Cacher, Context

VERSION = 1
_ATTRIBUTE = "tokens"
_MEMBER = "tokens.u16"
_DTYPE = "<u2"


def is_cache(dataset: Dataset) -> bool:
    """Return whether a dataset holds tokens instead of images."""
    return _ATTRIBUTE in dataset.manifest.attributes


def _input_settings(inputs: Inputs) -> dict[str, Any]:
    """Return the `inputs` keys that the tokens depend on."""
    return {"size": inputs.size, "margin": inputs.margin, "scales": list(inputs.sides)}


def check(dataset: Dataset, inputs: Inputs, fingerprint: str | None) -> None:
    """Raise UserError unless the cache was made with this tokenizer and these `inputs`.

    A plan reads no tokenizer, and so has no `fingerprint`.
    """
    settings = dataset.manifest.attributes[_ATTRIBUTE]
    if settings["version"] > VERSION:
        raise UserError(
            f"{dataset.path}: its tokens have the newer version {settings['version']}; upgrade ds-train"
        )
    problems = [
        f"it was made with inputs.{key}={settings[key]}, not {value}"
        for key, value in _input_settings(inputs).items()
        if settings[key] != value
    ]
    if fingerprint and settings["tokenizer"] != fingerprint:
        problems.insert(0, f"it was made by another tokenizer ({settings['tokenizer']}, not {fingerprint})")
    if settings["crops"] < (inputs.crops or 1):
        problems.append(f"it has {settings['crops']} crops, and inputs.crops is {inputs.crops}")
    if problems:
        raise UserError(f"{dataset.path}: {problems[0]}. Encode the pictures again with `ds-train cache`")


def check_flips(dataset: Dataset, inputs: Inputs) -> None:
    """Raise UserError unless a training set's cache has mirrored crops exactly if `inputs.flip` asks."""
    has_flips = dataset.manifest.attributes[_ATTRIBUTE].get("flip", False)
    if has_flips != inputs.flip:
        raise UserError(
            f"{dataset.path}: has {'' if has_flips else 'no '}mirrored crops. Set inputs.flip="
            f"{str(has_flips).lower()}, or encode the pictures again with `ds-train cache`, --crops 2 or more"
        )


def read(sample: Sample, inputs: Inputs, draw: np.ndarray, *, training: bool) -> Tensor:
    """Return the tokens [positions] of the crop that `data.load_crop` would choose for the same `draw`."""
    if _MEMBER not in sample.members:
        raise BadSample(sample.fields.get(UNUSABLE, "it has no tokens"))
    count = sample.dataset.manifest.attributes[_ATTRIBUTE]["crops"]
    stored = np.frombuffer(sample.read([_MEMBER])[0], _DTYPE).reshape(count, -1)
    return torch.from_numpy(
        stored[choose_crop(draw, inputs.crops or count, training=training)].astype(np.int64)
    )


class TokenCacher(Cacher):
    """Tokenizes `count` fixed crops of each image, for `ds-train cache`."""

    def __init__(
        self, dataset: Dataset, tokenizer: FrozenTokenizer, fingerprint: str, inputs: Inputs, count: int
    ) -> None:
        self._tokenizer = tokenizer
        self._inputs = inputs
        self._count = count
        settings = {"version": VERSION, "tokenizer": fingerprint, "crops": count, **_input_settings(inputs)}
        if inputs.flip and count > 1:
            settings["flip"] = True
        self.attributes = {**dataset.manifest.attributes, _ATTRIBUTE: settings}

    def prepare(
        self, sample: Sample, rng: np.random.Generator, context: Context
    ) -> tuple[Tensor, dict[str, Any]]:
        """Return a sample's crops as uint8 [crops, size, size, 3], and its fields."""
        (pixels,) = sample.pictures([0])
        crops = [fixed_crop(pixels, self._inputs, sample.row, number) for number in range(self._count)]
        return torch.stack(crops), sample.fields

    def collate(self, examples: list[Any], rng: np.random.Generator, context: Context) -> Batch:
        """Stack the samples as [crops, batch, size, size, 3]."""
        crops, fields = zip(*examples, strict=True)
        return {"pixels": torch.stack(crops, dim=1), "fields": fields}

    def records(self, batch: Batch) -> list[Record]:
        """Encode a micro-batch, and return a record for each sample."""
        # One crop of each sample at a time, so that this needs only the memory of a micro-batch.
        encoded = [self._tokenizer.encode(to_images(pixels)) for pixels in batch["pixels"]]
        tokens = torch.stack(encoded, dim=1).cpu().numpy().astype(_DTYPE)
        return [
            Record(fields, [], extras={_MEMBER: sample_tokens.tobytes()})
            for fields, sample_tokens in zip(batch["fields"], tokens, strict=True)
        ]
