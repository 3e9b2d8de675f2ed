"""Read aerial rasters, with their buildings or roads. `data_tools.geo.tiling` cuts them up."""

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
    outlines: Annotated[
        Path | None,
        typer.Option(help="Buildings as GeoJSON, a shapefile or a GeoPackage, or a folder of them."),
    ] = None,
    roads: Annotated[Path | None, typer.Option(help="Roads' centre lines, in the same forms.")] = None,
    layer: Annotated[
        str | None, typer.Option(help="A GeoPackage's layer.", show_default="the only one that fits")
    ] = None,
    crs: Annotated[
        str | None,
        typer.Option(
            help="The labels' coordinates, such as EPSG:32616, or pixels.", show_default="their own"
        ),
    ] = None,
    tile: Annotated[int, typer.Option(min=16, max=4096, help="A tile's side, in pixels.")] = 224,
    overlap: Annotated[
        int | None, typer.Option(min=0, help="Pixels that neighbours share.", show_default="15%, so 34")
    ] = None,
    bands: Annotated[
        str, typer.Option(help="Red, green and blue, such as 5,3,2, or one band.", show_default="detected")
    ] = "",
    drop_empty: Annotated[
        bool, typer.Option("--drop-empty", help="Leave out tiles without a building or road.")
    ] = False,
) -> Source[Any]:
    """Large rasters, cut into tiles, with their buildings or roads."""
    from data_tools.geo import map_labels, tiling  # Only now, as they load GDAL.

    overlap = round(0.15 * tile) if overlap is None else overlap
    if sum(map(bool, (masks, outlines, roads))) != 1:
        raise UserError("pass either --masks or --outlines for buildings, or else --roads")
    if overlap >= tile:
        raise UserError(f"--overlap ({overlap}) must be less than --tile ({tile})")
    if not re.fullmatch(r"(\d{1,4}[, ]*)*", bands[:20]):
        raise UserError(f"--bands takes numbers such as 5,3,2, not {bands!r}")
    numbers = [int(band) for band in re.findall(r"\d+", bands)]
    kind = map_labels.ROADS if roads else map_labels.BUILDINGS
    plan = tiling.Tiling(
        images, masks, outlines or roads, kind, crs, layer, tile, overlap, numbers, keeps_empty=not drop_empty
    )
    attributes: dict[str, Any] = {"classes": [kind.category]}
    if roads:
        attributes["shapes"] = "lines"
    # Tiles overlap, so those of one raster must not be split between training and validation.
    return Source(plan.entries, tiling.load, attributes, group_by="raster", identify=tiling.identify)
