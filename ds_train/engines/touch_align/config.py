"""The recipe keys of the touch-align task."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from data_tools.reader import Dataset
from ds_train.config import DatasetPath, Listed, LocalPath, OneOrMore, Recipe, Section, check_heads
from ds_train.engines.touch_align import triplets

Share = Annotated[float, Field(ge=0, le=1)]
# YAML reads a bare `off` as false.
Augmentation = Annotated[
    Literal["full", "light", "off"], BeforeValidator(lambda value: "off" if value is False else value)
]
_PROBE_DEFAULTS = {
    "positive": (),
    "lr": 1e-3,
    "weight_decay": 0.05,
    "batch": 64,
    "augment": "off",
    "pooling": "class",
}
_TAG = {"lr": 2e-4, "augment": "full", "sensor": "gelsight"}
_OBJECTFOLDER = {"weight_decay": 0.01, "sensor": "universal"}
# How each benchmark's probe differs from the defaults.
_PROBES: dict[str, dict[str, Any]] = {
    "own": {},
    "tag-material": _TAG,
    "tag-hardness": {**_TAG, "positive": ("7", "8", "9", "11", "13")},
    "tag-roughness": _TAG,
    "feel": {"batch": 128, "augment": "full", "sensor": "gelsight"},
    "objectfolder-1": {**_OBJECTFOLDER, "augment": "light", "pooling": "patches"},
    "objectfolder-2": {**_OBJECTFOLDER, "batch": 128},
}


class Tower(Section):
    """The sizes of a transformer."""

    width: PositiveInt
    layers: PositiveInt
    heads: PositiveInt


class Vision(Tower):
    """The keys under `model.vision`, which size both the touch and the vision tower."""

    width: PositiveInt = 1024
    layers: PositiveInt = 24
    heads: PositiveInt = 16
    size: PositiveInt = 224
    patch: PositiveInt = 14


class Text(Tower):
    """The keys under `model.text`, which size the frozen text tower."""

    width: PositiveInt = 768
    layers: PositiveInt = 12
    heads: PositiveInt = 12
    vocabulary: int = Field(default=49408, ge=8)


class Decoder(Tower):
    """The keys under `model.decoder`, which size the masked autoencoder's decoder."""

    width: int = Field(default=512, gt=0, multiple_of=4)
    layers: PositiveInt = 8
    heads: PositiveInt = 16


class Model(Section):
    """The keys under `model`."""

    clip: str | None = "laion/CLIP-ViT-L-14-DataComp.XL-s13B-b90K"
    weights: LocalPath | None = None
    # These three size a CLIP that starts from scratch. A pretrained one brings its own.
    vision: Vision = Vision()
    text: Text = Text()
    embedding: PositiveInt = 768
    decoder: Decoder = Decoder()
    lora_rank: PositiveInt = 16
    lora_alpha: PositiveFloat = 16

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        for name in ("vision", "text", "decoder"):
            check_heads(f"model.{name}", getattr(self, name))
        return self


class Inputs(Section):
    """The keys under `inputs`."""

    augment: Augmentation = "full"


class Objective(Section):
    """The keys under `objective`. Stage 1 only reconstructs, and stage 2 also aligns and matches."""

    stage: int = Field(default=2, ge=1, le=2)
    mae: bool = True
    mask_ratio: float = Field(default=0.75, gt=0, lt=1)
    touch_vision: NonNegativeFloat = 1.0
    text_vision: NonNegativeFloat = 0.2
    touch_text: NonNegativeFloat = 2.0
    matching: NonNegativeFloat = 0.1
    negatives: Literal["micro-batch", "global"] = "micro-batch"
    universal: bool = True
    universal_start: Share = 0.0
    universal_end: Share = 0.75

    def universal_chance(self, progress: float) -> float:
        """Return how often a sample takes the universal sensor tokens, at this share of the run."""
        chance = self.universal_start + (self.universal_end - self.universal_start) * progress
        return chance if self.universal else 0.0


class Retrieval(Section):
    """The keys under `retrieval`: how many samples are queries, and among how many candidates."""

    among: int = Field(default=100, ge=2)
    samples: int = Field(default=10_000, ge=0)


class Probe(Section):
    """The keys under `probe`: a linear classifier that evaluation trains on frozen features."""

    train: DatasetPath | None = None
    val: DatasetPath | None = None
    task: Literal[tuple(_PROBES)] = "own"  # type: ignore[valid-type]
    field: str = "label"
    epochs: PositiveInt = 50
    # Each of these is the task's, unless it is set.
    positive: Annotated[tuple[str | int, ...] | None, OneOrMore, Listed] = None
    lr: PositiveFloat | None = None
    weight_decay: NonNegativeFloat | None = None
    batch: PositiveInt | None = None
    augment: Augmentation | None = None
    pooling: Literal["class", "patches"] | None = None
    sensor: str | None = None

    def resolved(self) -> Any:
        """Return a copy in which each key that is not set has the value of the probe's `task`."""
        usual = _PROBE_DEFAULTS | _PROBES[self.task]
        return self.model_copy(
            update={key: value for key, value in usual.items() if getattr(self, key) in (None, ())}
        )


class TouchAlignRecipe(Recipe):
    """A recipe of the touch-align task."""

    free_keys: ClassVar[tuple[str, ...]] = (*Recipe.free_keys, "probe", "retrieval")
    published_key: ClassVar[str] = "model.weights"

    model: Model = Model()
    inputs: Inputs = Inputs()
    objective: Objective = Objective()
    retrieval: Retrieval = Retrieval()
    probe: Probe = Probe()

    @property
    def aligns(self) -> bool:
        """Whether touch is aligned with vision and text, as it is in stage 2."""
        return self.objective.stage == 2

    def kinds_in(self, dataset: Dataset) -> Mapping[str, Sequence[int]]:
        """Return the rows of each kind of batch: stills, clips, and the triplets that they anchor."""
        paired = {kind: rows for kind, rows in dataset.groups.items() if kind in triplets.TRIPLETS.values()}
        return paired | (triplets.anchors(dataset) if self.aligns and self.objective.matching else {})

    def micro_batch_of(self, kind: str, usual: int) -> int:
        """Halve a micro-batch of triplets, since each of its samples is three touches."""
        return max(1, usual // 2) if kind in triplets.TRIPLETS else usual


class PredictOptions(Section):
    """The keys of `ds-train predict`."""

    touch: LocalPath | None = None
    """A sensor's picture or video, or a folder of them."""
    data: DatasetPath | None = None
    """A dataset, in place of files. By default it is the run's first validation set."""
    sensor: str | None = None
    """The sensor's name. By default a sample has its own, and a file takes the universal tokens."""
    out: LocalPath | None = None
    """An .npz file for the embeddings."""
    overwrite: bool = False
    """Whether to replace `out`."""
    captions: LocalPath | None = None
    """A text file with a caption on each line, to match the touches to."""
    top: PositiveInt = 3
    """How many captions to print for each touch."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.touch and self.data:
            raise ValueError("pass touch=FILE_OR_FOLDER or data=DATASET, not both")
        if self.touch and not (self.captions or self.out):
            raise ValueError(
                "with touch, pass captions=FILE to match it to, or out=FILE.npz for its embeddings"
            )
        return self


RECIPE = TouchAlignRecipe
