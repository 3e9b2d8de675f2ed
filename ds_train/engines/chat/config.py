"""The recipe keys of the chat task."""

from collections.abc import Mapping, Sequence
from typing import Annotated, ClassVar, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from data_tools.reader import Dataset
from ds_train.config import LocalPath, OneOrMore, Recipe, Section, check_heads

CONVERSATIONS = "conversations"
PACKED_ROWS = "packed rows"


class Size(Section):
    """The Llama that is trained from scratch, on bytes, when there is no `model`."""

    width: PositiveInt = 128
    layers: PositiveInt = 3
    heads: PositiveInt = 4


class Vision(Section):
    """How a vision-language model sees images."""

    train: bool = False
    """Whether the vision tower trains too."""
    split_images: bool | None = None
    """Whether the processor also cuts an image into tiles. By default the model's own setting holds."""


class Generation(Section):
    """How previews and `predict` write an answer."""

    max_tokens: PositiveInt = 128
    temperature: NonNegativeFloat = 0.0
    """Zero takes the likeliest token each time."""
    seed: int = 0


class ChatRecipe(Recipe):
    """A transformers causal or image-text-to-text model, and how conversations become its rows of tokens."""

    free_keys: ClassVar[tuple[str, ...]] = (*Recipe.free_keys, "generation", "chunk_logits")

    model: str | None = None
    """A name on Hugging Face, or a folder. Without one, a new Llama is trained."""
    size: Size = Size()
    max_length: int = Field(default=2048, ge=8, le=1 << 20)
    """The most tokens in a conversation, and in a packed row."""
    packing: bool | None = None
    """Whether rows are filled with several conversations. By default they are, where that is safe."""
    template: LocalPath | None = None
    """A Jinja chat template to use in place of the model's own."""
    prompt: str = "Describe this image."
    """What the user asks, in a dataset of images with captions."""
    chunk_logits: bool = True
    """False has the model compute the logits of all targets at once."""
    vision: Vision = Vision()
    generation: Generation = Generation()

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        check_heads("size", self.size)
        return self

    def kinds_in(self, dataset: Dataset) -> Mapping[str, Sequence[int]]:
        """Treat all samples as one kind, so that a batch may mix text with images."""
        return {CONVERSATIONS: range(len(dataset))}


class PredictOptions(Section):
    """The keys of `ds-train predict`."""

    prompt: str | None = None
    """The user's message, or the text to continue if the model has no chat template."""
    prompts: LocalPath | None = None
    """A .txt file with a prompt on each line, or a .jsonl, .json or .parquet file of prompts or messages."""
    system: str | None = None
    """A system message, for the prompts that have none."""
    image: Annotated[tuple[LocalPath, ...], OneOrMore] = ()
    """One or more pictures that go with the prompt, or a folder of pictures to ask about one by one."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.prompt is not None and self.prompts:
            raise ValueError("pass prompt or prompts, not both")
        if self.prompt is None and not self.prompts and not self.image:
            raise ValueError('pass prompt="a question", prompts=FILE or image=FILE_OR_FOLDER')
        return self


RECIPE = ChatRecipe
