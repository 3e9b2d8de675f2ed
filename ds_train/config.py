"""The keys that every recipe takes. A task's recipe adds its own sections."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PlainSerializer,
    PlainValidator,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from data_tools.errors import UserError
from data_tools.reader import Dataset
from data_tools.storage.location import Location, locate
from data_tools.storage.remote import RemoteOptions, Url
from ds_train.util.dataset_names import name_datasets


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, validate_default=True)


def _absolute(path: Any) -> Path:
    if isinstance(path, bool) or not isinstance(path, str | int | Path) or not str(path).strip():
        raise ValueError("must be a path")
    if "://" in str(path):
        raise ValueError("must be a local path, not a URL")
    return Path(os.path.abspath(Path(str(path)).expanduser()))  # noqa: PTH100 (links stay unresolved)


def _path_or_url(place: Any) -> Location:
    try:
        found = locate(place) if isinstance(place, str) and place.strip() else place
    except UserError:
        raise ValueError("must be a path or a plain URL; commands and chained URLs are never run") from None
    return found if isinstance(found, Url) else _absolute(found)


def _interval(value: Any) -> int | str:
    text = str(value).strip().lower()
    if text.isdecimal():
        return int(text)
    if text == "dataset":
        return text
    if epochs := re.fullmatch(r"([1-9]\d*)? *epochs?", text):
        return f"{epochs[1] or 1} epochs"
    raise ValueError("must be a number of steps, 'epoch', 'N epochs' or 'dataset' (0 means only at the end)")


def step_range(text: str) -> range:
    first, _, last = text.partition("-")
    return range(int(first), int(last or first) + 1)


def _step_range(value: Any) -> str:
    text = re.sub(r" *(-|–|\.\.) *", "-", str(value).strip())
    if not re.fullmatch(r"[1-9]\d*(-\d+)?", text) or not step_range(text):
        raise ValueError("must be a step, or a first and last step such as 1001-1020")
    return text


def _steps_or_share(value: float) -> float:
    if value >= 1 and not value.is_integer():
        raise ValueError("must be a share of the run below 1, or a whole number of steps")
    return value


def split_list(value: Any) -> Any:
    """`1,2,3` and `[1, 2, 3]` are both lists. Items stay text, so a class may be called `no` or `007`."""
    if not isinstance(value, str):
        return value
    if not value.lstrip().startswith("["):
        return [part.strip() for part in value.split(",") if part.strip()]
    try:
        return yaml.load(value, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        raise ValueError('must be a list, such as [cat, "dog, brown"]') from None


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [] if value is None else [value]


LocalPath = Annotated[Path, BeforeValidator(_absolute)]
# A Url keeps its secrets to itself, and is saved without them.
DatasetPath = Annotated[Location, PlainValidator(_path_or_url), PlainSerializer(str)]
StepRange = Annotated[str, PlainValidator(_step_range)]
Interval = Annotated[int | str, PlainValidator(_interval)]
Probability = Annotated[float, Field(ge=0, lt=1)]
# Lets a single value stand for a list of one.
OneOrMore = BeforeValidator(_listed)
Listed = BeforeValidator(split_list)


def check_heads(key: str, section: Any) -> None:
    if section.width % section.heads:
        raise ValueError(f"{key}.width ({section.width}) must be a multiple of {key}.heads ({section.heads})")


class DatasetEntry(Section):
    path: DatasetPath
    weight: PositiveFloat | None = None
    repeat: int = Field(default=1, ge=1, le=1000)


Datasets = Annotated[dict[str, DatasetEntry], BeforeValidator(name_datasets)]


class Remote(Section):
    timeout_seconds: PositiveFloat = RemoteOptions.timeout_seconds
    patience_seconds: NonNegativeFloat = RemoteOptions.patience_seconds
    requests: PositiveInt = RemoteOptions.requests
    read_ahead_mb: PositiveFloat = RemoteOptions.read_ahead_mb
    cache: LocalPath | None = None
    cache_gb: PositiveFloat = RemoteOptions.cache_gb

    @property
    def options(self) -> RemoteOptions:
        return RemoteOptions(**dict(self))


class Data(Section):
    train: Datasets = Field(default_factory=dict)
    val: Datasets = Field(default_factory=dict)
    mix: Literal["weighted", "sequential", "pooled"] = "weighted"
    workers: NonNegativeInt = 4
    lanes: PositiveInt | None = None
    max_bad_samples: NonNegativeInt = 100
    remote: Remote = Remote()

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        weighted = [entry.weight is not None for entry in self.train.values()]
        if any(weighted) and self.mix != "weighted":
            raise ValueError(f"data.mix={self.mix} takes no weights; give a dataset a repeat instead")
        if any(weighted) and not all(weighted):
            raise ValueError("give a weight to every dataset in data.train, or to none")
        return self


class Train(Section):
    steps: PositiveInt | None = None
    epochs: PositiveFloat | None = None
    global_batch: PositiveInt
    micro_batch: PositiveInt
    checkpoint_activations: bool = False
    compile: bool = False
    skip: Annotated[tuple[StepRange, ...], OneOrMore] = ()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("set exactly one of train.steps and train.epochs")
        if self.global_batch % self.micro_batch:
            raise ValueError(
                f"train.global_batch ({self.global_batch}) must be a multiple of "
                f"train.micro_batch ({self.micro_batch})"
            )
        return self

    @property
    def micro_batches(self) -> int:
        return self.global_batch // self.micro_batch

    def accumulation(self, world: int) -> int:
        return math.ceil(self.micro_batches / world)

    def filler_share(self, world: int) -> float:
        return 1 - self.micro_batches / (self.accumulation(world) * world)

    def skips(self, step: int) -> bool:
        return any(step in step_range(text) for text in self.skip)

    def total_steps(self, steps_per_epoch: int) -> int:
        return self.steps or math.ceil(Fraction(str(self.epochs)) * steps_per_epoch)


class Optim(Section):
    lr: PositiveFloat
    betas: tuple[Probability, Probability] = (0.9, 0.999)
    eps: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.0
    no_decay: Annotated[tuple[str, ...], OneOrMore] = ()
    final_weight_decay: NonNegativeFloat | None = None
    clip: NonNegativeFloat = 0.0
    schedule: Literal["linear", "cosine", "step", "constant"] = "linear"
    warmup: Annotated[NonNegativeFloat, AfterValidator(_steps_or_share)] = 0
    warmup_ratio: Probability = 0.0
    hold: Probability = 0.0
    final_ratio: Annotated[float, Field(ge=0, le=1)] | None = None
    cooldown: Annotated[NonNegativeFloat, AfterValidator(_steps_or_share)] = 0
    min_lr: NonNegativeFloat = 0.0
    milestones: Annotated[
        tuple[Annotated[PositiveFloat, AfterValidator(_steps_or_share)], ...], OneOrMore
    ] = ()
    gamma: PositiveFloat = 0.1

    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.milestones) != (self.schedule == "step"):
            raise ValueError("optim.schedule=step and optim.milestones go together")
        return self


class Init(Section):
    weights: LocalPath | None = None
    replace: Annotated[tuple[str, ...], OneOrMore] = ()
    branch: LocalPath | None = None


class Run(Section):
    dir: LocalPath
    seed: int = 0
    stop_after: PositiveInt | None = None
    max_minutes: PositiveFloat | None = None
    hang_seconds: PositiveFloat = 600
    max_nonfinite_steps: PositiveInt = 10
    deterministic: bool = False
    tf32: bool = True


class Checkpoint(Section):
    every: Interval = 1000
    every_minutes: PositiveFloat | None = None
    keep: PositiveInt = 2
    keep_every: Interval = 0
    keep_lowest: Annotated[tuple[str, ...], OneOrMore] = ()
    keep_highest: Annotated[tuple[str, ...], OneOrMore] = ()
    background: bool = True

    @model_validator(mode="after")
    def _check(self) -> Self:
        if both := set(self.keep_lowest) & set(self.keep_highest):
            raise ValueError(f"{both.pop()} is in both checkpoint.keep_lowest and checkpoint.keep_highest")
        return self


class Eval(Section):
    every: Interval = "epoch"
    micro_batch: PositiveInt | None = None
    # None gathers a ZeRO-3 model if it fits.
    gather: bool | None = None
    previews: int = Field(default=8, ge=0, le=256)
    hang_seconds: PositiveFloat = 3600


class Log(Section):
    every: Interval = 1
    tensorboard: bool = True
    wandb: Literal["disabled", "offline", "online"] = "disabled"
    wandb_project: str = "ds-train"
    profile: StepRange | None = None
    peak_tflops: PositiveFloat | None = None


class Recipe(Section):
    # Keys that may change when a run resumes, because the loss curve does not depend on them.
    free_keys: ClassVar[tuple[str, ...]] = (
        "checkpoint",
        "data.max_bad_samples",
        "data.remote",
        "data.train",  # Compared by content instead, so that datasets can move.
        "data.val",
        "data.workers",
        "deepspeed",
        "eval",
        "log",
        "run.deterministic",
        "run.dir",
        "run.hang_seconds",
        "run.max_minutes",
        "run.max_nonfinite_steps",
        "run.stop_after",
        "run.tf32",
        "train.checkpoint_activations",
        "train.compile",
    )

    # The key that names a published checkpoint of the whole model, for `ds-ckpt import`.
    published_key: ClassVar[str | None] = None

    task: str
    data: Data = Data()
    train: Train
    optim: Optim
    init: Init = Init()
    deepspeed: str = "zero1"
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    run: Run
    checkpoint: Checkpoint = Checkpoint()
    eval: Eval = Eval()
    log: Log = Log()

    @model_validator(mode="after")
    def _check_lanes(self) -> Self:
        if self.train.global_batch % self.lanes:
            raise ValueError(
                f"train.global_batch ({self.train.global_batch}) must be a multiple of "
                f"data.lanes ({self.lanes})"
            )
        return self

    @property
    def patience(self) -> float:
        """Seconds that evaluation, start-up or a save may go without a sign of progress."""
        return max(self.eval.hang_seconds, self.run.hang_seconds)

    @property
    def lanes(self) -> int:
        return self.data.lanes or self.train.micro_batches

    def kinds_in(self, dataset: Dataset) -> Mapping[str, Sequence[int]]:
        """The rows of each kind of sample that the task uses. A step draws from one kind."""
        return dataset.groups

    def micro_batch_of(self, kind: str, usual: int) -> int:
        return usual
