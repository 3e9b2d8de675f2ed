"""Read aerial rasters, with masks or outlines of their buildings. `data_tools.geo.tiling` cuts them up."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

from data_tools.errors import UserError
from data_tools.shards.record import Source


def source(
    images: Annotated[Path, typer.Argument(help="A GeoTIFF, PNG or JPEG, or a folder of them.")],
    masks: Annotated[
        Path | None, typer.Option(help="A mask, or a folder of masks with the rasters' names.")
    ] = None,
    outlines: Annotated[Path | None, typer.Option(help="A GeoJSON file, or a folder of them.")] = None,
    crs: Annotated[
        str | None,
        typer.Option(help="The outlines' coordinate system, such as EPSG:32616.", show_default="their own"),
    ] = None,
    tile: Annotated[int, typer.Option(min=16, max=4096, help="A tile's side, in pixels.")] = 224,
    overlap: Annotated[
        int | None, typer.Option(min=0, help="Pixels that neighbours share.", show_default="15%, so 34")
    ] = None,
    bands: Annotated[
        str, typer.Option(help="Red, green and blue, such as 5,3,2, or one band.", show_default="detected")
    ] = "",
    drop_empty: Annotated[
        bool, typer.Option("--drop-empty", help="Leave out tiles without buildings.")
    ] = False,
) -> Source[Any]:
    """Large rasters, cut into tiles, with building outlines from masks or GeoJSON."""
    from data_tools.geo import tiling  # Only now, as it loads GDAL.

    overlap = round(0.15 * tile) if overlap is None else overlap
    if bool(masks) == bool(outlines):
        raise UserError("pass either --masks or --outlines")
    if overlap >= tile:
        raise UserError(f"--overlap ({overlap}) must be less than --tile ({tile})")
    if not re.fullmatch(r"(\d{1,4}[, ]*)*", bands[:20]):
        raise UserError(f"--bands takes numbers such as 5,3,2, not {bands!r}")
    numbers = [int(band) for band in re.findall(r"\d+", bands)]
    plan = tiling.Tiling(images, masks, outlines, crs, tile, overlap, numbers, keeps_empty=not drop_empty)
    # Tiles overlap, so those of one raster must not be split between training and validation.
    return Source(
        plan.entries, tiling.load, {"classes": ["building"]}, group_by="raster", identify=tiling.identify
    )
