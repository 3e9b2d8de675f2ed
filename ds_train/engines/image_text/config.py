"""The recipe keys of the image-text task."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator

from data_tools.reader import Dataset
from ds_train.config import (
    IgnoredKeys,
    Listed,
    LocalPath,
    OneOrMore,
    Recipe,
    Section,
    check_heads,
    split_list,
)


def _split_if_bracketed(value: Any) -> Any:
    """Read `[a, b]` as a list. Other text stays whole, since a sentence or a file's name may have commas."""
    is_list = isinstance(value, str) and value.startswith("[") and value.endswith("]")
    return split_list(value) if is_list else value


def _check_template(template: str) -> str:
    if "{}" not in template:
        raise ValueError("must have {} where the class's name goes")
    return template


def _folder_of_weights(name: str) -> str:
    return name.removesuffix("/model.safetensors")  # `ds-ckpt import` names the file.


Bracketed = BeforeValidator(_split_if_bracketed)
Template = Annotated[str, AfterValidator(_check_template)]


class Size(Section):
    """The small model that is trained, on the data's own words, when there is no `model`."""

    width: PositiveInt = 64
    layers: PositiveInt = 2
    heads: PositiveInt = 4
    image: PositiveInt = 48
    patch: PositiveInt = 8
    vocabulary: int = Field(default=1024, ge=8)


class InputSettings(Section):
    """How images and captions reach the model."""

    max_tokens: int = Field(default=77, ge=4)
    """The length to which captions are cut and padded, unless the model has fewer positions."""
    min_crop: float = Field(default=0.9, gt=0, le=1)
    """The least share of an image's area that a random crop keeps in training."""
    prompts: Annotated[tuple[Template, ...], Field(min_length=1), OneOrMore, Bracketed] = (
        "a photo of a {}.",
    )
    """The captions that stand for a class."""


class Objective(Section):
    """The contrastive loss."""

    loss: Literal["softmax", "sigmoid"] | None = None
    """By default the model's own: sigmoid if it has a `logit_bias`."""
    bias: float = -10.0
    """The first value of a new `logit_bias`. For a model that has none, the sigmoid loss's fixed bias."""
    max_scale: PositiveFloat | None = None
    """A ceiling on the inverse temperature. CLIP's is 100."""


class ImageTextRecipe(Recipe):
    """A dual encoder, its loss, and how it sees images and captions."""

    published_key: ClassVar[str] = "model"

    model: Annotated[str, AfterValidator(_folder_of_weights)] | None = None
    """A name on Hugging Face, or a folder. Without one, a small new model is trained."""
    from_scratch: bool = False
    """Whether to take only the architecture, tokenizer and image processor of `model`."""
    size: Size = Size()
    inputs: InputSettings = InputSettings()
    lock: Literal["image", "text"] | None = None
    """A tower that does not train, with its projection."""
    objective: Objective = Objective()

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        check_heads("size", self.size)
        if self.size.image % self.size.patch:
            raise ValueError(f"size.image ({self.size.image}) must be a multiple of size.patch")
        return self

    def kinds_in(self, dataset: Dataset) -> Mapping[str, Sequence[int]]:
        """Use the still images."""
        return {kind: rows for kind, rows in dataset.groups.items() if kind == "stills"}

    def ignored_keys(self) -> Iterator[IgnoredKeys]:
        """Add `size`, which a named model brings with it."""
        yield from super().ignored_keys()
        if self.model:
            yield IgnoredKeys(tuple(f"size.{key}" for key in Size.model_fields), "model", "model=null")


class PredictOptions(Section):
    """The keys of `ds-train predict`."""

    image: Annotated[tuple[LocalPath, ...], OneOrMore, Bracketed] = ()
    """An image file, a folder of them, or a [list] of those."""
    data: str | None = None
    """A dataset, whose images take their place."""
    text: Annotated[tuple[str, ...], OneOrMore, Bracketed] = ()
    """A caption, a [list] of them, or a .txt file with one on each line. With images, it ranks them."""
    classes: Annotated[tuple[str, ...], Listed] = ()
    """Names with commas between them, or a .txt file with one on each line, to classify the images by."""
    top: PositiveInt = 5
    """How many images to give for each text, or classes for each image."""
    out: LocalPath | None = None
    """An .npz file for the embeddings, which are otherwise printed."""
    overwrite: bool = False
    """Whether `out` may be replaced."""

    @model_validator(mode="after")
    def _check_question(self) -> Self:
        has_images = bool(self.image or self.data)
        if not has_images and not self.text:
            raise ValueError('give image=FILE, image=FOLDER, data=DATASET or text="..."')
        if self.image and self.data:
            raise ValueError("give image or data, not both")
        if self.classes and self.text:
            raise ValueError("give classes to classify images, or text to rank them, not both")
        if self.out and (self.classes or (has_images and self.text) or self.out.suffix.lower() != ".npz"):
            raise ValueError("out is an .npz file, for the embeddings of images alone or of texts alone")
        return self


RECIPE = ImageTextRecipe
