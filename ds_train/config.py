"""The keys that every recipe takes, and the types from which a task makes its own.

A task subclasses `Recipe`, and adds a `Section` for each group of its own keys.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from data_tools.reader import Dataset
from data_tools.storage.remote import RemoteOptions
from ds_train.util.dataset_names import name_datasets
from ds_train.util.field_types import (
    DatasetPath,
    Interval,
    Listed,
    LocalPath,
    OneOrMore,
    Probability,
    StepRange,
    StepsOrShare,
    split_list,
    step_range,
)

__all__ = [
    "Checkpoint",
    "Data",
    "DatasetEntry",
    "DatasetPath",
    "Eval",
    "IgnoredKeys",
    "Init",
    "Interval",
    "Listed",
    "LocalPath",
    "Log",
    "Lora",
    "OneOrMore",
    "Optim",
    "Probability",
    "Recipe",
    "Remote",
    "Run",
    "Section",
    "StepRange",
    "Train",
    "check_heads",
    "split_list",
    "step_range",
]


class Section(BaseModel):
    """A group of recipe keys: an immutable pydantic model that refuses unknown keys, NaN and infinity."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, validate_default=True)


class IgnoredKeys(NamedTuple):
    """Keys that have no effect in a recipe, because of another key's value."""

    keys: tuple[str, ...]
    """Their full names, such as `optim.gamma`."""
    because_of: str
    """The key whose value switches them off."""
    remedy: str
    """The setting that would give them an effect, such as `optim.schedule=step`."""


def check_heads(key: str, section: Any) -> None:
    """Raise ValueError unless the `width` of the section named `key` is a multiple of its `heads`."""
    if section.width % section.heads:
        raise ValueError(f"{key}.width ({section.width}) must be a multiple of {key}.heads ({section.heads})")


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


class Train(Section):
    """The `train` keys: the length of a run and the sizes of its batches."""

    steps: PositiveInt | None = None
    """The length in optimizer steps. Set either this or `epochs`."""
    epochs: PositiveFloat | None = None
    """The length in epochs, which may be fractional."""
    global_batch: PositiveInt
    """Samples per optimizer step, over all ranks."""
    micro_batch: PositiveInt
    """Samples per forward pass. Gradient accumulation is derived from the two sizes."""
    checkpoint_activations: bool = False
    """Whether each block is recomputed in the backward pass, to save memory."""
    compile: bool = False
    """Whether each block is compiled with `torch.compile`."""
    skip: Annotated[tuple[StepRange, ...], OneOrMore] = ()
    """Steps to leave out, such as `2001-2050`."""
    freeze: Annotated[tuple[str, ...], OneOrMore] = ()
    """Modules or name patterns that do not train, such as `*.vision_tower`."""

    @model_validator(mode="after")
    def _check_length_and_batches(self) -> Self:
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
        """The number of micro-batches in a step, over all ranks."""
        return self.global_batch // self.micro_batch

    def accumulation(self, world: int) -> int:
        """Return how many micro-batches each of `world` ranks runs in a step."""
        return math.ceil(self.micro_batches / world)

    def filler_share(self, world: int) -> float:
        """Return the share of passes that only keep ranks in step, when the work does not divide evenly."""
        return 1 - self.micro_batches / (self.accumulation(world) * world)

    def skips(self, step: int) -> bool:
        """Return whether `train.skip` leaves out this step."""
        return any(step in step_range(text) for text in self.skip)

    def total_steps(self, steps_per_epoch: int) -> int:
        """Return the length of the run in steps."""
        return self.steps or math.ceil(Fraction(str(self.epochs)) * steps_per_epoch)


class Optim(Section):
    """The `optim` keys: AdamW and its learning rate schedule."""

    lr: PositiveFloat
    """The peak learning rate."""
    betas: tuple[Probability, Probability] = (0.9, 0.999)
    """The decay rates of AdamW's two moments."""
    eps: PositiveFloat = 1e-8
    """The term that AdamW adds to its denominator."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled weight decay."""
    no_decay: Annotated[tuple[str, ...], OneOrMore] = ()
    """Name patterns, such as `*.bias`, for parameters that get no weight decay."""
    final_weight_decay: NonNegativeFloat | None = None
    """If set, the weight decay moves to this value along a cosine."""
    clip: NonNegativeFloat = 0.0
    """The largest gradient norm. With 0, gradients are not clipped."""
    schedule: Literal["linear", "cosine", "step", "constant"] = "linear"
    """How the learning rate decays after warm-up."""
    warmup: StepsOrShare = 0
    """The length of the linear warm-up: a share of the run if below 1, and otherwise steps."""
    warmup_ratio: Probability = 0.0
    """The share of the peak rate at which warm-up starts."""
    hold: Probability = 0.0
    """For `linear` and `cosine`: the share of the steps after warm-up that stay at the peak rate."""
    final_ratio: Annotated[float, Field(ge=0, le=1)] | None = None
    """For `linear` and `cosine`: the last step's share of the peak rate. By default they decay to 0."""
    cooldown: StepsOrShare = 0
    """The length of a final linear fall to 0, on top of the schedule: a share of the run, or steps."""
    min_lr: NonNegativeFloat = 0.0
    """A floor under the whole schedule."""
    milestones: Annotated[tuple[Annotated[StepsOrShare, Field(gt=0)], ...], OneOrMore] = ()
    """For `step`: where the rate is multiplied by `gamma`, as shares of the run or steps."""
    gamma: PositiveFloat = 0.1
    """For `step`: the factor at each milestone."""

    @model_validator(mode="after")
    def _check_milestones(self) -> Self:
        if self.schedule == "step" and not self.milestones:
            raise ValueError("optim.schedule=step needs optim.milestones")
        return self


class Init(Section):
    """The `init` keys: the weights that a new run starts from."""

    weights: LocalPath | None = None
    """A run, checkpoint or export to start from, with its assets."""
    replace: Annotated[tuple[str, ...], OneOrMore] = ()
    """Modules or name patterns that start afresh instead of being loaded, such as a new head."""
    branch: LocalPath | None = None
    """The parent of a branch, which `ds-train branch` sets."""


class Lora(Section):
    """The `lora` keys: low-rank adapters, which train in place of the model's own weights."""

    rank: NonNegativeInt = 0
    """The rank of each adapter. With 0, LoRA is off."""
    alpha: PositiveFloat | None = None
    """An adapter's output is scaled by `alpha / rank`. The default is twice the rank."""
    dropout: Probability = 0.0
    """The dropout on each adapter's input."""
    targets: Annotated[tuple[str, ...], OneOrMore] = ()
    """The linear layers to adapt, by pattern or by a name such as `q_proj`. By default, all that train."""
    train: Annotated[tuple[str, ...], OneOrMore] = ()
    """Modules or name patterns that still train in full."""

    @property
    def effective_alpha(self) -> float:
        """The value of `alpha`, with its default filled in."""
        return self.alpha or 2 * self.rank


class Run(Section):
    """The `run` keys: the run's folder, its seed, and when a job stops."""

    dir: LocalPath
    """The run folder. Running the same command again resumes from it."""
    seed: int = 0
    """The seed of the first weights, the order of samples, augmentation and dropout."""
    stop_after: PositiveInt | None = None
    """The step at which the job saves and exits."""
    max_minutes: PositiveFloat | None = None
    """The time after which the job saves and exits."""
    hang_seconds: PositiveFloat = 600
    """How long training may go without progress."""
    max_nonfinite_steps: PositiveInt = 10
    """How many non-finite steps in a row stop the job."""
    deterministic: bool = False
    """Whether only deterministic GPU kernels are used."""
    tf32: bool = True
    """Whether a GPU's fp32 matrix products use TF32. A deterministic run never does."""


class Checkpoint(Section):
    """The `checkpoint` keys: when to save, and what to keep."""

    every: Interval = 1000
    """How often to save. The last step is always saved, and 0 means only that one."""
    every_minutes: PositiveFloat | None = None
    """Also save when this long has passed since the last save."""
    keep: PositiveInt = 2
    """How many of the latest checkpoints to keep."""
    keep_every: Interval = 0
    """Also save and keep a checkpoint at each multiple of this interval, unless it is 0."""
    keep_lowest: Annotated[tuple[str, ...], OneOrMore] = ()
    """Metrics for which the checkpoint with the lowest value is kept."""
    keep_highest: Annotated[tuple[str, ...], OneOrMore] = ()
    """Metrics for which the checkpoint with the highest value is kept."""
    background: bool = True
    """Whether checkpoints are written while training goes on."""

    @model_validator(mode="after")
    def _check_metrics(self) -> Self:
        in_both = set(self.keep_lowest) & set(self.keep_highest)
        if in_both:
            raise ValueError(f"{min(in_both)} is in both checkpoint.keep_lowest and checkpoint.keep_highest")
        return self


class Eval(Section):
    """The `eval` keys: when and how the validation data is evaluated."""

    every: Interval = "epoch"
    """How often to evaluate. The last step is always evaluated, and 0 means only that one."""
    micro_batch: PositiveInt | None = None
    """Samples per forward pass. The default is `train.micro_batch`."""
    gather: bool | None = None
    """Whether a ZeRO-3 model is gathered, by default if it fits. A partitioned one reports only losses."""
    previews: int = Field(default=8, ge=0, le=256)
    """How many validation samples to draw, in tasks that have previews."""
    hang_seconds: PositiveFloat = 3600
    """How long evaluation, start-up or a save may go without progress."""


class Log(Section):
    """The `log` keys: where a run reports, besides `metrics.jsonl`."""

    every: Interval = 1
    """How often to log the training metrics."""
    tensorboard: bool = True
    """Whether to write TensorBoard's event files."""
    wandb: Literal["disabled", "offline", "online"] = "disabled"
    """The mode of Weights & Biases."""
    wandb_project: str = "ds-train"
    """The Weights & Biases project."""
    profile: StepRange | None = None
    """Steps to trace with torch's profiler, such as `100-102`."""
    peak_tflops: PositiveFloat | None = None
    """One device's peak rate, for `flop_utilization`. By default it is measured."""


class Recipe(Section):
    """All the settings of a run. A task's recipe subclasses this, and adds its own sections."""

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
    """Keys and sections that may change when a run resumes, because its losses do not depend on them."""

    published_key: ClassVar[str | None] = None
    """The key that names a published checkpoint of the whole model, for `ds-ckpt import`."""

    task: str
    """A built-in task, an installed one, or the import path of a module."""
    data: Data = Data()
    """The datasets and their loading."""
    train: Train
    """The run's length and batch sizes."""
    optim: Optim
    """The optimizer and its schedule."""
    init: Init = Init()
    """The weights to start from."""
    lora: Lora = Lora()
    """Low-rank adapters."""
    deepspeed: str = "zero1"
    """A DeepSpeed preset's name, or a JSON file."""
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    """The precision of the forward and backward passes. Master weights stay in fp32."""
    run: Run
    """The run's folder, seed and limits."""
    checkpoint: Checkpoint = Checkpoint()
    """Saving and pruning."""
    eval: Eval = Eval()
    """Evaluation during training."""
    log: Log = Log()
    """Logging and profiling."""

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
        """The seconds that evaluation, start-up or a save may go without a sign of progress."""
        return max(self.eval.hang_seconds, self.run.hang_seconds)

    @property
    def lanes(self) -> int:
        """The value of `data.lanes`, with its default filled in."""
        return self.data.lanes or self.train.micro_batches

    @property
    def active_lora(self) -> Lora | None:
        """The `lora` section if it turns adapters on. A task that defines its own `lora` key keeps it."""
        return self.lora if isinstance(self.lora, Lora) and self.lora.rank else None

    def kinds_in(self, dataset: Dataset) -> Mapping[str, Sequence[int]]:
        """Return the rows of each kind of sample that the task uses, such as "stills" or "clips".

        A step draws all its samples from one kind.
        """
        return dataset.groups

    def micro_batch_of(self, kind: str, usual: int) -> int:
        """Return the micro-batch size for one kind of sample. A task may depart from the `usual` one."""
        return usual

    def ignored_keys(self) -> Iterator[IgnoredKeys]:
        """Yield the keys that have no effect in this recipe, so that setting one can be refused.

        A task extends this for its own keys.
        """
        optim = self.optim
        if optim.schedule in ("constant", "step"):
            yield IgnoredKeys(
                ("optim.hold", "optim.final_ratio"), "optim.schedule", "optim.schedule=linear or cosine"
            )
        if optim.schedule != "step":
            yield IgnoredKeys(("optim.milestones", "optim.gamma"), "optim.schedule", "optim.schedule=step")
        if not optim.warmup:
            yield IgnoredKeys(("optim.warmup_ratio",), "optim.warmup", "optim.warmup above 0")
        if not (optim.weight_decay or optim.final_weight_decay):
            yield IgnoredKeys(("optim.no_decay",), "optim.weight_decay", "optim.weight_decay above 0")
        if isinstance(self.lora, Lora) and not self.lora.rank:
            keys = ("lora.alpha", "lora.dropout", "lora.targets", "lora.train")
            yield IgnoredKeys(keys, "lora.rank", "lora.rank above 0")
        if not self.data.remote.cache:
            yield IgnoredKeys(("data.remote.cache_gb",), "data.remote.cache", "data.remote.cache=FOLDER")
        if self.eval.gather is False and self.deepspeed.removesuffix("-offload") in (
            "zero0",
            "zero1",
            "zero2",
        ):
            yield IgnoredKeys(("eval.gather",), "deepspeed", "deepspeed=zero3")
