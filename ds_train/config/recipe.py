"""The recipe: all sections together."""

from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar, Literal, Self

from pydantic import (
    model_validator,
)

from data_tools.reader import Dataset
from ds_train.config.checkpoint import Checkpoint
from ds_train.config.data import Data
from ds_train.config.evaluation import Eval
from ds_train.config.log import Log
from ds_train.config.optim import Optim
from ds_train.config.run import Run
from ds_train.config.section import IgnoredKeys, Section
from ds_train.config.train import Train
from ds_train.config.weights import Init, Lora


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
        "run.hooks",
        "run.max_minutes",
        "run.max_nonfinite_steps",
        "run.restarts",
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

    def compiles(self, *, on_gpu: bool) -> bool:
        """Whether blocks are compiled. Not in an exact run: kernels would depend on the shapes seen first."""
        is_wanted = on_gpu if self.train.compile == "gpu" else self.train.compile
        return bool(is_wanted) and not self.run.deterministic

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
        yield from self.optim.ignored_keys()
        if isinstance(self.lora, Lora) and not self.lora.rank:
            keys = ("lora.alpha", "lora.dropout", "lora.targets", "lora.train")
            yield IgnoredKeys(keys, "lora.rank", "lora.rank above 0")
        if not self.eval.early_stopping.metric:
            rule = "eval.early_stopping"
            remedy = f"{rule}.lowest=METRIC or {rule}.highest=METRIC"
            yield IgnoredKeys((f"{rule}.patience", f"{rule}.min_delta"), f"{rule}.lowest", remedy)
        if not self.data.remote.cache:
            yield IgnoredKeys(("data.remote.cache_gb",), "data.remote.cache", "data.remote.cache=FOLDER")
        if self.eval.gather is False and self.deepspeed.removesuffix("-offload") in (
            "zero0",
            "zero1",
            "zero2",
        ):
            yield IgnoredKeys(("eval.gather",), "deepspeed", "deepspeed=zero3")
