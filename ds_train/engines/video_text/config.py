"""The recipe keys of the video-text task."""

import math
from typing import ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from ds_train.config import DatasetPath, LocalPath, Probability, Recipe, Section, check_heads
from ds_train.toolkit.models.swin_sizes import SwinName

# The rows of the learned frame and cell embeddings, as in the published model.
MAX_FRAMES = 6
MAX_CELLS = 196


class VideoModel(Section):
    """The keys under `model.video`: the Video Swin backbone."""

    size: SwinName = "base"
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


class Inputs(Section):
    """The keys under `inputs`: how videos are sampled and cropped, and where texts are cut."""

    frames: int = Field(default=4, ge=1, le=MAX_FRAMES)
    size: int = Field(default=224, ge=32, le=32 * math.isqrt(MAX_CELLS))
    crop: Literal["frame", "clip", "pad"] = "frame"
    text_tokens: int = Field(default=32, ge=3)
    multi_clip: bool = False


class Objective(Section):
    """The keys under `objective`. Pretraining has masked words (MLM) and video-text matching (VTM)."""

    kind: Literal["pretrain", "retrieval", "qa"] = "pretrain"
    mask_probability: float = Field(default=0.15, ge=0, le=1)
    mlm_weight: NonNegativeFloat = 1.0
    vtm_weight: NonNegativeFloat = 1.0
    candidates: int = Field(default=4, ge=2)
    temperature: PositiveFloat = 0.05


class VideoTextRecipe(Recipe):
    """A recipe of the video-text task."""

    free_keys: ClassVar[tuple[str, ...]] = (*Recipe.free_keys, "inputs.multi_clip")
    published_key: ClassVar[str] = "model.weights"

    model: Model = Model()
    inputs: Inputs = Inputs()
    objective: Objective = Objective()

    @model_validator(mode="after")
    def _check_objective(self) -> Self:
        """Refuse an objective that would train nothing."""
        objective = self.objective
        if objective.kind == "pretrain" and not objective.mlm_weight and not objective.vtm_weight:
            raise ValueError(
                "objective.mlm_weight and objective.vtm_weight are both 0, so nothing would train"
            )
        matches = objective.kind == "retrieval" or (objective.kind == "pretrain" and objective.vtm_weight)
        if matches and self.train.micro_batch < 2:
            raise ValueError(
                "matching takes its negatives from the micro-batch, so train.micro_batch must be 2 or more"
            )
        return self


class PredictOptions(Section):
    """The keys of `ds-train predict`: a sentence to search for, or a question to answer."""

    text: str = Field(min_length=1)
    data: DatasetPath | None = None
    top: PositiveInt = 10


RECIPE = VideoTextRecipe
