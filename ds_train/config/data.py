"""The `data` keys."""

from typing import Annotated, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from data_tools.storage.remote import RemoteOptions
from ds_train.config.section import Section
from ds_train.util.dataset_names import name_datasets
from ds_train.util.field_types import (
    DatasetPath,
    LocalPath,
)


class DatasetEntry(Section):
    """One dataset of `data.train` or `data.val`."""

    path: DatasetPath
    """Its folder or URL."""
    weight: PositiveFloat | None = None
    """Its share of the steps in a weighted mixture, relative to the other datasets' weights."""
    repeat: int = Field(default=1, ge=1, le=1000)
    """How many times its samples count in an epoch."""


Datasets = Annotated[dict[str, DatasetEntry], BeforeValidator(name_datasets)]


class Remote(Section):
    """The `data.remote` keys: how datasets are read from a web server or an object store."""

    timeout_seconds: PositiveFloat = RemoteOptions.timeout_seconds
    """How long a request may stay silent."""
    patience_seconds: NonNegativeFloat = RemoteOptions.patience_seconds
    """How long a failing request is retried."""
    requests: PositiveInt = RemoteOptions.requests
    """Concurrent requests per rank."""
    read_ahead_mb: PositiveFloat = RemoteOptions.read_ahead_mb
    """Memory per rank for samples that are fetched before their step."""
    cache: LocalPath | None = None
    """A local folder in which to keep what has been fetched."""
    cache_gb: PositiveFloat = RemoteOptions.cache_gb
    """The size limit of that folder."""

    @property
    def options(self) -> RemoteOptions:
        """These keys, as the dataset reader takes them."""
        return RemoteOptions(**dict(self))


class Data(Section):
    """The `data` keys: which datasets a run reads, and how."""

    train: Datasets = Field(default_factory=dict)
    """The training data: a path or URL, a list of them, or a mapping from names to them."""
    val: Datasets = Field(default_factory=dict)
    """The validation datasets, in the same forms. Each is reported under its own name."""
    mix: Literal["weighted", "sequential", "pooled"] = "weighted"
    """How several training datasets share the steps."""
    workers: NonNegativeInt = 4
    """Loader processes per rank. With 0, the rank loads its own data."""
    lanes: PositiveInt | None = None
    """How many streams of samples make up a step. The default is one per micro-batch."""
    max_bad_samples: NonNegativeInt = 100
    """How many distinct samples may fail to decode before the job stops."""
    remote: Remote = Remote()
    """Read-ahead, retries and the cache for datasets at URLs."""

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        has_weight = [entry.weight is not None for entry in self.train.values()]
        if any(has_weight) and self.mix != "weighted":
            raise ValueError(f"data.mix={self.mix} takes no weights; give a dataset a repeat instead")
        if any(has_weight) and not all(has_weight):
            raise ValueError("give a weight to every dataset in data.train, or to none")
        return self
