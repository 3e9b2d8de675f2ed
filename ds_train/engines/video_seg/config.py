"""The recipe keys of the video-seg task."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveInt, model_validator

from data_tools.reader import Dataset
from data_tools.shards.record import KEYFRAMES, VIDEOS
from ds_train.config import DatasetPath, LocalPath, Probability, Recipe, Section, check_heads, split_list
from ds_train.toolkit.models.swin_sizes import SwinName

MAX_SENTENCES = 64
# A height and a width.
Shape = tuple[int, int]


class Backbone(Section):
    """The keys under `model.video`: the Video Swin backbone."""

    size: SwinName = "tiny"
    weights: LocalPath | None = None
    drop_path: Probability = 0.2
    lr_scale: NonNegativeFloat = 0.1


class Text(Section):
    """The keys under `model.text`: the RoBERTa that encodes the sentence."""

    pretrained: str | None = "FacebookAI/roberta-base"
    frozen: bool = False
    lr_scale: NonNegativeFloat = 0.05
    # These size a RoBERTa that starts from scratch. A pretrained one brings its own.
    width: PositiveInt = 768
    layers: PositiveInt = 12
    heads: PositiveInt = 12
    vocabulary: int = Field(default=2000, ge=5)


class Model(Section):
    """The keys under `model`. Its `layers` sizes the encoder, the decoder and the object cluster alike."""

    video: Backbone = Backbone()
    text: Text = Text()
    weights: LocalPath | None = None
    width: int = Field(default=256, ge=16, multiple_of=16)
    heads: PositiveInt = 8
    mlp: PositiveInt = 2048
    layers: PositiveInt = 3
    queries: PositiveInt = 20
    classes: PositiveInt = 1
    dropout: Probability = 0.1

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_heads("model", self)
        check_heads("model.text", self.text)
        return self


class Inputs(Section):
    """The keys under `inputs`: the clips' length and size, their augmentation, and where texts are cut."""

    frames: PositiveInt = 8
    short_side: int = Field(default=360, ge=32)
    long_side: int = Field(default=640, ge=32)
    warp_stills: bool = True
    flip: bool = True
    text_tokens: int = Field(default=64, ge=3, le=512)


class Objective(Section):
    """The keys under `objective`: each loss term's weight."""

    mask: NonNegativeFloat = 2.0
    dice: NonNegativeFloat = 5.0
    label: NonNegativeFloat = 2.0
    box: NonNegativeFloat = 2.0
    giou: NonNegativeFloat = 2.0
    contrastive: NonNegativeFloat = 1.0


class Inference(Section):
    """The keys under `inference`: which decoder layer answers, and how many frames it sees at once."""

    layer: Literal["last", "first"] = "last"
    chunk: PositiveInt | None = None


class VideoSegRecipe(Recipe):
    """A recipe of the video-seg task."""

    free_keys: ClassVar[tuple[str, ...]] = (*Recipe.free_keys, "inference")
    published_key: ClassVar[str] = "model.weights"

    model: Model = Model()
    inputs: Inputs = Inputs()
    objective: Objective = Objective()
    inference: Inference = Inference()

    def kinds_in(self, dataset: Dataset) -> Mapping[str, Sequence[int]]:
        """Return the rows of each kind of sample that trains. Whole videos are only for scoring."""
        return {kind: rows for kind, rows in dataset.groups.items() if kind in ("stills", "clips", KEYFRAMES)}

    def micro_batch_of(self, kind: str, usual: int) -> int:
        """Take whole videos one at a time, since they differ in length and time is never padded."""
        return 1 if kind == VIDEOS else usual


def _parse_sentences(value: Any) -> Any:
    """Read a string as one sentence, which may have commas, or as a list if it is in brackets."""
    if not isinstance(value, str):
        return value
    return split_list(value) if value.lstrip().startswith("[") else [value]


class PredictOptions(Section):
    """The keys of `ds-train predict`: a video or pictures with sentences, or a dataset to submit."""

    video: LocalPath | None = None
    """A video file, or a folder of its frames."""
    image: LocalPath | None = None
    """A picture, or a folder of pictures that are segmented one by one."""
    text: Annotated[tuple[str, ...], BeforeValidator(_parse_sentences), Field(max_length=MAX_SENTENCES)] = ()
    """A sentence that says what to segment, or a [list] of them."""
    data: DatasetPath | None = None
    """A dataset to write a submission for. By default it is the run's first validation set."""
    out: LocalPath = Path("segmentation")
    """The folder to write."""
    overwrite: bool = False
    """Whether to replace the earlier predictions in `out`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        given = [path for path in (self.video, self.image, self.data) if path]
        if len(given) > 1 or bool(self.video or self.image) != bool(self.text):
            raise ValueError('pass video=PATH or image=PATH with text="a sentence", or else data=DATASET')
        if not all(map(str.strip, self.text)):
            raise ValueError("a sentence in text is empty")
        return self


RECIPE = VideoSegRecipe
