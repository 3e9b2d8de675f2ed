"""The recipe keys of the polygon task."""

from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from ds_train.config import (
    DatasetPath,
    IgnoredKeys,
    Listed,
    LocalPath,
    Probability,
    Recipe,
    Section,
    check_heads,
)


class Encoder(Section):
    """The `model.encoder` keys: the ViT that reads a tile."""

    pretrained: str | None = "facebook/dino-vits8"
    lr_scale: NonNegativeFloat = 1.0
    normalize: bool = False
    # The sizes of a ViT that is not pretrained.
    width: PositiveInt = 384
    layers: PositiveInt = 12
    heads: PositiveInt = 6
    patch: PositiveInt = 8


class Model(Section):
    """The `model` keys: the decoder's sizes, the most corners in a tile (`slots`), and the first weights."""

    encoder: Encoder = Encoder()
    weights: LocalPath | None = None
    slots: int | None = Field(default=None, ge=3, le=1024)
    width: int = Field(default=256, ge=4, multiple_of=4)
    layers: PositiveInt = 6
    heads: PositiveInt = 8
    mlp: PositiveInt = 2048
    dropout: Probability = 0.1
    smooth_start: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_heads("model", self)
        check_heads("model.encoder", self.encoder)
        return self


class Inputs(Section):
    """The `inputs` keys: what a tile's targets are, its size, its augmentation, and their order."""

    shapes: Literal["polygons", "lines"] = "polygons"
    """Whether the targets are closed outlines, as of buildings, or open lines, as of roads."""
    size: int = Field(default=224, ge=16, le=4096)
    rotate: Annotated[float, Field(ge=0, le=1)] = 0.8
    quarter_turns: bool = True
    recolour: bool = True
    order: Literal["given", "sorted"] = "given"


class Objective(Section):
    """The `objective` keys: the weights and settings of the token and matching losses."""

    tokens: NonNegativeFloat = 1.0
    matching: NonNegativeFloat = 10.0
    matching_from_epoch: NonNegativeFloat = 0
    sinkhorn_rounds: PositiveInt = 100
    spread: NonNegativeFloat = 0


class Inference(Section):
    """The `inference` keys: which polygons are kept, and how they are scored."""

    min_area: NonNegativeFloat = 50
    definitions: Literal["corrected", "original"] = "corrected"


class PolygonRecipe(Recipe):
    """The recipe of the polygon task."""

    free_keys: ClassVar[tuple[str, ...]] = (*Recipe.free_keys, "inference")
    published_key: ClassVar[str] = "model.weights"

    model: Model = Model()
    inputs: Inputs = Inputs()
    objective: Objective = Objective()
    inference: Inference = Inference()

    @property
    def generator(self) -> str:
        """The `ds-shard generate` data that this recipe trains on."""
        return "roads" if self.inputs.shapes == "lines" else "polygon"

    def ignored_keys(self) -> Iterator[IgnoredKeys]:
        """Add the encoder's sizes, where a pretrained ViT brings its own."""
        yield from super().ignored_keys()
        if self.model.encoder.pretrained and not self.model.weights:
            sizes = tuple(f"model.encoder.{name}" for name in ("width", "layers", "heads", "patch"))
            yield IgnoredKeys(sizes, "model.encoder.pretrained", "model.encoder.pretrained=null")


class PredictOptions(Section):
    """The keys of `ds-train predict`, which reads either rasters or a dataset of tiles."""

    raster: LocalPath | None = None
    """A GeoTIFF, PNG or JPEG of any size, or a folder of them."""
    data: DatasetPath | None = None
    """A dataset of tiles, in place of rasters. By default it is the run's first validation set."""
    out: LocalPath | None = None
    """The folder to write. By default it is `buildings` or `roads`."""
    overwrite: bool = False
    """Whether to replace the earlier predictions in `out`."""
    window: int | None = Field(default=None, ge=16, le=4096)
    """A window's side in the raster's pixels. By default it is `inputs.size`."""
    overlap: float = Field(default=0.2, ge=0.05, le=0.8)
    """The share of a window that its neighbour also sees."""
    bands: Annotated[tuple[PositiveInt, ...], Listed] = ()
    """The bands for red, green and blue, or a single band. By default they are detected."""
    crs: Literal["wgs84", "raster"] = "wgs84"
    """The coordinates to write: longitude and latitude, or the raster's own."""
    batch: int = Field(default=32, ge=1, le=4096)
    """How many windows are decoded together."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.raster and self.data:
            raise ValueError("pass raster=FILE_OR_FOLDER or data=DATASET, not both")
        return self


RECIPE = PolygonRecipe
