"""The recipe keys of the masked-image task."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PlainValidator,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from ds_train.config import (
    IgnoredKeys,
    Listed,
    LocalPath,
    OneOrMore,
    Probability,
    Recipe,
    Section,
    split_list,
)

HEAD_WIDTH = 64
DEFAULT_FEATURES = "facebook/dinov2-small"
_PUBLISHED_SIDES = {256: (1, 2, 3, 4, 5, 6, 8, 10, 13, 16), 512: (1, 2, 3, 4, 6, 9, 13, 18, 24, 32)}
_WEIGHTINGS = ("log-normal", "tokens", "equal")


def _parse_scale_weights(value: Any) -> str | tuple[float, ...] | None:
    """Read `objective.scale_weights` as the name of a weighting, or as one number per scale."""
    if value is None or str(value).strip().lower() in _WEIGHTINGS:
        return value and value.strip().lower()
    try:
        weights = tuple(map(float, split_list(value)))
    except (TypeError, ValueError):
        weights = ()
    if not weights or not all(0 <= weight < float("inf") for weight in weights):
        raise ValueError(f"must be {', '.join(_WEIGHTINGS)}, or a list of numbers, none negative")
    return weights


def _parse_refinement(value: Any) -> str | int | tuple[tuple[int, ...], ...]:
    """Read `sampling.refine` as "auto", a number of passes, or lists of tokens per pass."""
    text = re.sub(r"\s", "", str(value).lower()).replace("(", "[").replace(")", "]")
    if text == "auto":
        return text
    if text in ("none", "null", "off", "false", "[]"):
        return 1
    if re.fullmatch(r"[1-9]\d{0,3}", text):
        return int(text)
    counts = r"\[[1-9]\d{0,5}(,[1-9]\d{0,5})*,?\]"
    if re.fullmatch(rf"{counts}|\[{counts}(,{counts})*,?\]", text):
        return tuple(tuple(map(int, re.findall(r"\d+", match[0]))) for match in re.finditer(counts, text))
    raise ValueError("must be auto, a number of passes, or tokens per pass such as [[1,3],[1,1,2,5]]")


Refinement = Annotated[Any, PlainValidator(_parse_refinement)]
TopP = Annotated[float, Field(gt=0, le=1)]


class Inputs(Section):
    """The `inputs` keys: how images are cropped, and the sides of their token grids."""

    size: PositiveInt = 256
    margin: float = Field(default=1.125, ge=1, le=4)
    scales: Annotated[tuple[PositiveInt, ...] | None, Listed] = None
    crops: PositiveInt | None = None
    flip: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.scales is None and self.size not in _PUBLISHED_SIDES:
            raise ValueError(f"inputs.size={self.size} needs inputs.scales; only 256 and 512 have defaults")
        if (
            len(self.sides) < 2
            or self.sides[0] != 1
            or any(coarser >= finer for coarser, finer in pairwise(self.sides))
        ):
            raise ValueError(f"inputs.scales must start at 1 and rise, which {list(self.sides)} does not")
        if self.flip and self.crops == 1:
            raise ValueError("inputs.flip mirrors every second fixed crop, so inputs.crops must be 2 or more")
        return self

    @property
    def sides(self) -> tuple[int, ...]:
        """The side of each token grid: `scales`, or by default the published ones for this size."""
        return _PUBLISHED_SIDES[self.size] if self.scales is None else self.scales

    @property
    def short_side(self) -> int:
        """The length to which an image's shorter side is resized before it is cropped."""
        return round(self.size * self.margin)


class TokenizerSizes(Section):
    """The keys that decide the shapes of a tokenizer's weights."""

    widths: Annotated[tuple[PositiveInt, ...], Listed, Field(min_length=1)] = (160, 160, 320, 320, 640)
    blocks: PositiveInt = 2
    channels: PositiveInt = 32
    codes: int = Field(default=4096, ge=2, le=1 << 16)

    @property
    def stride(self) -> int:
        """The number of pixels along the side of one latent cell."""
        return 1 << (len(self.widths) - 1)


class Tokenizer(TokenizerSizes):
    """The `tokenizer` keys: its sizes, a generator's frozen tokenizer, and the settings of its training."""

    weights: LocalPath | None = None
    commitment: NonNegativeFloat = 0.25
    decay: Probability = 0.99
    revive_below: Probability = 0.03

    @property
    def sizes(self) -> TokenizerSizes:
        """The sizes alone, as they are saved among the assets."""
        return TokenizerSizes(**self.model_dump(include=set(TokenizerSizes.model_fields)))


class Model(Section):
    """The `model` keys: the generator's sizes, classes and published weights."""

    depth: PositiveInt = 16
    heads: PositiveInt | None = None
    branch_blocks: PositiveInt = 8
    drop_path: Probability | None = None
    gate_init: PositiveFloat = 1e-3
    classes: PositiveInt = 1000
    new_classes: bool = False
    seal_hidden: bool = False
    weights: LocalPath | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.branch_blocks > self.depth:
            raise ValueError(f"model.branch_blocks ({self.branch_blocks}) exceeds model.depth ({self.depth})")
        return self

    @property
    def width(self) -> int:
        """The transformer's width. By default it has as many heads as blocks."""
        return HEAD_WIDTH * (self.heads or self.depth)


class Objective(Section):
    """The `objective` keys: the phase that is trained, and the generator's loss."""

    phase: Literal["tokenizer", "next-scale", "masked"] = "next-scale"
    label_smoothing: Probability = 0.0
    label_dropout: Probability = 0.1
    scale_weights: Annotated[Any, PlainValidator(_parse_scale_weights)] = None


class Sampling(Section):
    """The `sampling` keys: guidance, filtering and refinement."""

    guidance: NonNegativeFloat = 1.7
    top_k: NonNegativeInt = 1000
    top_p: TopP = 0.99
    refine: Refinement = "auto"
    seed: int = 0
    batch: PositiveInt = 32


class Quality(Section):
    """The `quality` keys: how generated images are compared with real ones."""

    features: str = Field(default=DEFAULT_FEATURES, min_length=1)
    inception: LocalPath | None = None
    statistics: LocalPath | None = None
    samples: NonNegativeInt = 50_000
    in_training: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.statistics and not self.inception:
            raise ValueError("quality.statistics is for FID, which needs quality.inception")
        return self


class MaskedImageRecipe(Recipe):
    """The recipe of all three phases: the tokenizer, next-scale prediction and masked refinement."""

    free_keys: ClassVar[tuple[str, ...]] = (*Recipe.free_keys, "sampling", "quality")
    published_key: ClassVar[str] = "model.weights"

    inputs: Inputs = Inputs()
    tokenizer: Tokenizer = Tokenizer()
    model: Model = Model()
    objective: Objective = Objective()
    sampling: Sampling = Sampling()
    quality: Quality = Quality()

    @model_validator(mode="after")
    def _check_phase(self) -> Self:
        phase = self.objective.phase
        weights = self.objective.scale_weights
        scales = len(self.inputs.sides)
        first_trained = 1 if phase == "masked" else 0
        if isinstance(weights, tuple) and (len(weights) != scales or not any(weights[first_trained:])):
            raise ValueError(f"objective.scale_weights needs {scales} numbers, and a trained scale above 0")
        if phase == "tokenizer" and self.tokenizer.weights:
            raise ValueError(
                "tokenizer.weights is the generator's frozen tokenizer. To train one further, pass its run "
                "as init.weights, or its published file as model.weights"
            )
        if phase == "masked" and self.model.new_classes:
            raise ValueError("the masked phase freezes the class table; learn new classes in phase 1 first")
        return self

    def ignored_keys(self) -> Iterator[IgnoredKeys]:
        """Add the keys of the losses that this phase lacks, and the features that Inception replaces."""
        yield from super().ignored_keys()
        if self.quality.inception:
            yield IgnoredKeys(("quality.features",), "quality.inception", "quality.inception=null")
        if self.objective.phase == "tokenizer":
            keys = ("objective.label_smoothing", "objective.label_dropout", "objective.scale_weights")
            yield IgnoredKeys(keys, "objective.phase", "objective.phase=next-scale or masked")
        else:
            keys = ("tokenizer.commitment", "tokenizer.decay", "tokenizer.revive_below")
            yield IgnoredKeys(keys, "objective.phase", "objective.phase=tokenizer")


class PredictOptions(Section):
    """The keys of `ds-train predict`: what to generate or to edit, and where to write it."""

    out: LocalPath = Field(default="samples.png")  # type: ignore[assignment]
    """A .png or .jpg for a grid, an .npz file, or a folder for single images."""
    classes: Annotated[tuple[str | int, ...], OneOrMore, Listed] = ()
    """The classes to draw, by name or number."""
    per_class: PositiveInt = 8
    """How many samples to draw of each."""
    overwrite: bool = False
    """Whether `out` may be replaced."""
    image: LocalPath | None = None
    """An image file to edit, with `mask` or `extend`."""
    mask: LocalPath | None = None
    """An image of the same size, which is white where to draw and black where to keep."""
    extend: Annotated[tuple[Annotated[int, Field(ge=0, le=4096)], ...], OneOrMore, Listed] = ()
    """Pixels to draw beyond the image's edges: one number, or left,top,right,bottom."""
    guidance: NonNegativeFloat | None = None
    """In place of `sampling.guidance`."""
    top_k: NonNegativeInt | None = None
    """In place of `sampling.top_k`."""
    top_p: TopP | None = None
    """In place of `sampling.top_p`."""
    refine: Refinement = "auto"
    """In place of `sampling.refine`."""
    seed: int | None = None
    """In place of `sampling.seed`."""
    batch: PositiveInt | None = None
    """In place of `sampling.batch`."""

    @model_validator(mode="after")
    def _check_edit(self) -> Self:
        if bool(self.image) != bool(self.mask or any(self.extend)):
            raise ValueError("to edit, give image=FILE with mask=FILE, extend=PIXELS or both")
        if len(self.extend) not in (0, 1, 4):
            raise ValueError("extend is one number of pixels, or four: left,top,right,bottom")
        return self

    def applied_to(self, sampling: Sampling) -> Sampling:
        """Return `sampling`, overridden by the options that the user gave."""
        given = self.model_fields_set & Sampling.model_fields.keys()
        return sampling.model_copy(
            update={key: value for key, value in self if key in given and value is not None}
        )


RECIPE = MaskedImageRecipe
