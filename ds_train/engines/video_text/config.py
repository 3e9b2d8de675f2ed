"""The recipe keys of the video-text task."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PlainSerializer,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from data_tools.reader import Dataset
from ds_train.config import (
    DatasetPath,
    IgnoredKeys,
    Listed,
    LocalPath,
    OneOrMore,
    Probability,
    Recipe,
    Section,
    check_heads,
    split_list,
)
from ds_train.toolkit.models.swin_sizes import SwinName

# The rows of the learned frame and cell embeddings, as in the published model.
MAX_FRAMES = 6
MAX_CELLS = 196
# An option is named by one digit.
MAX_OPTIONS = 10
# The group of a pass over videos that needs none of their texts.
FRAMES_ONLY = "frames only"

Kind = Literal["pretrain", "retrieval", "caption", "qa", "open-qa", "choice", "choice-by-matching"]
# One kind, or a list of them. A single one is saved as plain text.
Kinds = Annotated[
    tuple[Kind, ...],
    Field(min_length=1),
    Listed,
    PlainSerializer(lambda kinds: kinds[0] if len(kinds) == 1 else list(kinds)),
]
# The field that each kind of objective reads its text from.
TEXT_FIELDS: dict[Kind, str] = {
    "pretrain": "caption",
    "retrieval": "caption",
    "caption": "caption",
    "qa": "question",
    "open-qa": "question",
    "choice": "option_0",
    "choice-by-matching": "option_0",
}


class VideoModel(Section):
    """The keys under `model.video`: the Video Swin backbone."""

    size: SwinName = "base"
    # Each stage after the first halves the rows and columns of cells.
    stages: int = Field(default=4, ge=1, le=4)
    weights: LocalPath | None = None
    drop_path: Probability = 0.2
    lr_scale: NonNegativeFloat = 1.0


class TextModel(Section):
    """The keys under `model.text`: the BERT that embeds words and fuses them with the video."""

    pretrained: str | None = "google-bert/bert-base-uncased"
    dropout: Probability = 0.1
    # These size a BERT that starts from scratch. A pretrained one brings its own.
    width: PositiveInt = 768
    layers: PositiveInt = 12
    heads: PositiveInt = 12
    max_words: PositiveInt = 2000

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_heads("model.text", self)
        return self


class Model(Section):
    """The keys under `model`. The unified variant matches with its MLM head, by saying "true" or "false"."""

    video: VideoModel = VideoModel()
    text: TextModel = TextModel()
    variant: Literal["task-specific", "unified"] = "task-specific"
    weights: LocalPath | None = None
    # The standard deviation of new weight matrices. 0.02 suits wide layers; null follows each layer's width.
    init_std: PositiveFloat | None = 0.02
    quick_init: bool = False


class Inputs(Section):
    """The keys under `inputs`: how videos are sampled and cropped, and where texts are cut."""

    frames: int = Field(default=4, ge=1, le=MAX_FRAMES)
    size: int = Field(default=224, ge=32, le=32 * math.isqrt(MAX_CELLS))
    crop: Literal["frame", "clip", "pad"] = "frame"
    text_tokens: int = Field(default=32, ge=3)
    multi_clip: bool = False
    caption_tokens: PositiveInt = 20


class DatasetObjective(Section):
    """An entry of `objective.datasets`: what one dataset of `data.train` is trained for, and how."""

    name: str
    kind: Kinds
    text_tokens: int | None = Field(default=None, ge=3)
    micro_batch: PositiveInt | None = None


class Objective(Section):
    """The keys under `objective`. Pretraining has masked words (MLM) and video-text matching (VTM)."""

    kind: Kinds = ("pretrain",)
    datasets: Annotated[tuple[DatasetObjective, ...], OneOrMore] = ()
    mask_probability: float = Field(default=0.15, ge=0, le=1)
    mlm_weight: NonNegativeFloat = 1.0
    vtm_weight: NonNegativeFloat = 1.0
    caption_weight: PositiveFloat = 1.0
    candidates: int = Field(default=4, ge=2)
    temperature: PositiveFloat = 0.05
    hard_negatives: bool = False
    every_token: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        """Refuse objectives that would train nothing, or that cannot share a model."""
        if "qa" in self.kind and len(self.kind) > 1:
            raise ValueError("objective.kind=qa has a head of its own, so it trains alone; use open-qa")
        if "pretrain" in self.kind and not self.mlm_weight and not self.vtm_weight:
            raise ValueError(
                "objective.mlm_weight and objective.vtm_weight are both 0, so nothing would train"
            )
        if "caption" in self.kind and not self.mask_probability and not self.every_token:
            raise ValueError("objective.mask_probability is 0, so captioning would train nothing")
        for dataset in self.datasets:
            for kind in dataset.kind:
                if kind not in self.kind:
                    raise ValueError(
                        f"objective.datasets gives {dataset.name} {kind}; add it to objective.kind"
                    )
        return self


class VideoTextRecipe(Recipe):
    """A recipe of the video-text task.

    A step draws from one group of one dataset, and a group's name says what the step trains:

    - "clips" or "stills" trains all of `objective.kind`;
    - "clips for retrieval,caption" trains those, because the dataset has no fields for the others;
    - "clips of NAME" follows that entry of `objective.datasets`.
    """

    free_keys: ClassVar[tuple[str, ...]] = (*Recipe.free_keys, "inputs.multi_clip", "inputs.caption_tokens")
    published_key: ClassVar[str] = "model.weights"

    model: Model = Model()
    inputs: Inputs = Inputs()
    objective: Objective = Objective()

    @model_validator(mode="after")
    def _check_cells(self) -> Self:
        """Refuse frames with more cells than have an embedding."""
        stages = self.model.video.stages
        largest = 2 ** (stages + 1) * math.isqrt(MAX_CELLS)
        if self.inputs.size > largest:
            raise ValueError(f"with model.video.stages={stages}, inputs.size must be at most {largest}")
        return self

    @model_validator(mode="after")
    def _check_negatives(self) -> Self:
        """Refuse micro-batches that are too small to hold a negative."""
        objective = self.objective
        sizes = {"train.micro_batch": (objective.kind, self.train.micro_batch)} | {
            f"the micro_batch of {entry.name}": (entry.kind, entry.micro_batch)
            for entry in objective.datasets
        }
        for key, (kinds, size) in sizes.items():
            if size == 1 and ("retrieval" in kinds or ("pretrain" in kinds and objective.vtm_weight)):
                raise ValueError(
                    f"matching takes its negatives from the micro-batch, so {key} must be 2 or more"
                )
        return self

    @model_validator(mode="after")
    def _check_dataset_names(self) -> Self:
        """Refuse an entry of `objective.datasets` that does not pick out one training set."""
        names = [entry.name for entry in self.objective.datasets]
        paths = [str(entry.path) for entry in self.data.train.values()]
        for name in names if paths else ():
            if name not in self.data.train:
                raise ValueError(
                    f"objective.datasets names {name}, but data.train has {', '.join(self.data.train)}"
                )
            if names.count(name) > 1 or paths.count(str(self.data.train[name].path)) > 1:
                raise ValueError(f"the dataset {name} is listed twice; list it once, with all of its kinds")
        return self

    def ignored_keys(self) -> Iterator[IgnoredKeys]:
        yield from super().ignored_keys()
        if "retrieval" not in self.objective.kind:
            yield IgnoredKeys(("objective.hard_negatives",), "objective.kind", "objective.kind=retrieval")
        if "caption" not in self.objective.kind:
            keys = ("objective.caption_weight", "objective.every_token", "inputs.caption_tokens")
            yield IgnoredKeys(keys, "objective.kind", "objective.kind=caption")

    def kinds_in(self, dataset: Dataset) -> Mapping[str, Sequence[int]]:
        return {self.group_in(dataset, group): rows for group, rows in dataset.groups.items()}

    def micro_batch_of(self, kind: str, usual: int) -> int:
        entry = self._entry_of(kind)
        return (entry and entry.micro_batch) or super().micro_batch_of(kind, usual)

    def group_in(self, dataset: Dataset, group: str = "clips") -> str:
        """Name a dataset's "clips" or "stills" by what they are trained for."""
        paths = {name: str(entry.path) for name, entry in self.data.train.items()}
        for entry in self.objective.datasets:
            if paths.get(entry.name) == str(dataset.path):
                return f"{group} of {entry.name}"
        kinds = [kind for kind in self.objective.kind if _suits(dataset, kind)]
        return f"{group} for {','.join(kinds)}" if 0 < len(kinds) < len(self.objective.kind) else group

    def objectives_of(self, group: str) -> list[Kind]:
        """Return the kinds of objective that a group trains."""
        if group == FRAMES_ONLY:
            return []
        entry = self._entry_of(group)
        listed = group.partition(" for ")[2]
        kinds = entry.kind if entry else listed.split(",") if listed else self.objective.kind
        return [kind for kind in TEXT_FIELDS if kind in kinds]

    def text_tokens_of(self, group: str) -> int:
        """Return the most tokens that a text of this group may have."""
        entry = self._entry_of(group)
        return (entry and entry.text_tokens) or self.inputs.text_tokens

    def _entry_of(self, group: str) -> DatasetObjective | None:
        name = group.partition(" of ")[2]
        return next((entry for entry in self.objective.datasets if entry.name == name), None)


def _suits(dataset: Dataset, kind: Kind) -> bool:
    """Tell whether a dataset has the texts for an objective. A question with options is not open-ended."""
    fields = dataset.manifest.fields
    if kind == "open-qa" and "option_0" in fields and not dataset.manifest.attributes.get("answers"):
        return False
    return TEXT_FIELDS[kind] in fields


def _parse_paths(value: Any) -> Any:
    """Read one path, or a list in brackets. A comma may be part of a file's name."""
    if isinstance(value, str) and value.lstrip().startswith("[") and value.rstrip().endswith("]"):
        return split_list(value)
    return value if isinstance(value, list | tuple) else [value]


class PredictOptions(Section):
    """The keys of `ds-train predict`. With no question, options or text, it writes captions."""

    video: Annotated[tuple[LocalPath, ...], BeforeValidator(_parse_paths)] = ()
    """A video, a picture, a folder of them, or a list of those in brackets."""
    data: DatasetPath | None = None
    """A packed dataset, in place of files. By default it is the run's first validation set."""
    question: str | None = Field(default=None, min_length=1)
    """A question to answer in one word, or a sentence with ___ for a blank to fill in."""
    options: Annotated[tuple[str, ...], Listed, Field(max_length=MAX_OPTIONS)] = ()
    """The answers or descriptions to choose from, such as `[runs, jumps, sits down]`."""
    text: str | None = Field(default=None, min_length=1)
    """A sentence to rank the videos by."""
    top: PositiveInt = 10
    """How many of the ranked videos to print."""
    out: LocalPath | None = None
    """A JSON file for the captions, in COCO's format of results."""
    overwrite: bool = False
    """Whether `out` may replace a file."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.video and self.data:
            raise ValueError("pass video=FILE or data=DATASET, not both")
        if self.text and (self.question or self.options):
            raise ValueError("text=... ranks the videos, so it takes no question or options")
        if len(self.options) == 1 or not all(map(str.strip, self.options)):
            raise ValueError("options must be two or more texts, such as options='[runs, sits down]'")
        if self.out and (self.text or self.question or self.options):
            raise ValueError("out=... is for captions; redirect other results to a file with >")
        return self


RECIPE = VideoTextRecipe
