"""Cut rasters into tiles, each with the outlines of its buildings."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely
from PIL import Image
from shapely import Polygon, STRtree, affinity

from data_tools.errors import BadSample, UserError
from data_tools.geo import outlines, rasters
from data_tools.geo.geojson import Footprints
from data_tools.media import pictures
from data_tools.packing import media_files
from data_tools.shards.record import BAD_ROW, Entry, Record, Resources, Skip, stored_size
from data_tools.util import progress
from data_tools.util.parallel import ordered_map

log = logging.getLogger(__name__)

_LEAST_SIDE, _LEAST_HOLE, _DRAWN_TOLERANCE, _USUAL_SLOTS = 5, 10, 0.5, 192


class _Origin(NamedTuple):
    name: str
    path: Path
    bands: Sequence[int]
    levels: rasters.Levels
    # Its size and time, so that a changed file makes different tickets.
    stamp: tuple[int, int]


class _Strip(NamedTuple):
    """A row of tiles."""

    origin: _Origin
    top: int
    mask: Path | None
    # In the raster's pixels.
    buildings: list[Polygon]


class Tile(NamedTuple):
    origin: _Origin
    fields: dict[str, Any]


@dataclass(frozen=True)
class Tiling:
    images: Path
    masks: Path | None
    outlines: Path | None
    crs: str | None
    side: int
    overlap: int
    bands: Sequence[int]
    keeps_empty: bool

    def entries(self, resources: Resources) -> Iterator[Entry[Tile] | Skip]:
        images = rasters.files_in(self.images)
        footprints = (yield from Footprints.read(self.outlines, self.crs)) if self.outlines else None
        crowded = buildings = 0
        for found in ordered_map(self._tiles, self._strips(images, footprints), resources.workers):
            for one in found:
                progress.show()
                if isinstance(one, Entry):
                    crowded += one.fields["corners"] > _USUAL_SLOTS
                    buildings += bool(one.fields["corners"])
                yield one
        if footprints and footprints.unseen:
            if not buildings:
                raise UserError(f"{self.outlines}: no outline lies on a raster; is their --crs right?")
            log.warning("%s outlines lie on no raster", f"{footprints.unseen:,}")
        if crowded:
            remedy = "training leaves out the buildings beyond model.slots"
            log.warning("%s tiles have over %d corners; %s", f"{crowded:,}", _USUAL_SLOTS, remedy)

    def _strips(self, images: dict[str, Path], footprints: Footprints | None) -> Iterator[_Strip | Skip]:
        masks = rasters.files_in(self.masks) if self.masks else {}
        if self.masks and self.masks.is_file() and len(images) == 1:
            masks = dict.fromkeys(images, self.masks)
        for name, path in images.items():
            try:
                if self.masks and name not in masks:
                    raise BadSample(f"{path}: {self.masks} has no mask of that name")
                with rasters.opened(path, self.bands) as raster:
                    status = path.stat()
                    origin = _Origin(
                        name, path, self.bands, raster.levels, (status.st_size, status.st_mtime_ns)
                    )
                    tree = STRtree(footprints.on(raster) if footprints else [])
                if masks:
                    _check_mask(masks[name], raster)
            except BadSample as error:
                yield Skip(BAD_ROW, str(error))
                continue
            for top in rasters.window_starts(raster.height, self.side, self.overlap):
                near = np.sort(tree.query(shapely.box(0, top, raster.width, top + self.side)))
                yield _Strip(origin, top, masks.get(name), list(tree.geometries[near]))

    def _tiles(self, strip: _Strip | Skip) -> list[Entry[Tile] | Skip]:
        if isinstance(strip, Skip):
            return [strip]
        try:
            with rasters.opened(strip.origin.path, self.bands) as raster:
                lefts = rasters.window_starts(raster.width, self.side, self.overlap)
                valid = [raster.values(left, strip.top, self.side)[1] for left in lefts]
            shapes = self._traced(strip.mask, lefts, strip.top) if strip.mask else self._drawn(strip, lefts)
        except BadSample as error:
            return [Skip(BAD_ROW, str(error))]
        return [one for parts in zip(lefts, valid, shapes, strict=True) for one in self._tile(strip, *parts)]

    def _traced(self, path: Path, lefts: list[int], top: int) -> list[list[Polygon]]:
        with rasters.opened(path) as mask:
            floor = 127 if media_files.has_extension(path.name, ("jpg", "jpeg")) else 0  # JPEG blurs edges.
            return [
                outlines.traced(mask.values(left, top, self.side)[0].max(axis=-1) > floor) for left in lefts
            ]

    def _drawn(self, strip: _Strip, lefts: list[int]) -> Iterator[list[Polygon]]:
        """Outlines that touch become one, as they would in a mask."""
        tree = STRtree(strip.buildings)
        for left in lefts:
            near = np.sort(tree.query(shapely.box(left, strip.top, left + self.side, strip.top + self.side)))
            yield outlines.polygons_in(
                affinity.translate(shapely.union_all(tree.geometries[near]), -left, -strip.top)
            )

    def _tile(
        self, strip: _Strip, left: int, valid: np.ndarray, shapes: list[Polygon]
    ) -> Iterator[Entry[Tile] | Skip]:
        place = f"{strip.origin.path}, tile at column {left}, row {strip.top}"
        if not valid.any():
            yield Skip("tiles without data", place)
            return
        instances, corners = [], 0
        tolerance = outlines.TRACED_TOLERANCE if strip.mask else _DRAWN_TOLERANCE
        for part in outlines.clipped(shapes, valid):
            building = outlines.with_holes_over(part, _LEAST_HOLE).simplify(tolerance)
            shape = outlines.coco_shape(building, rings := outlines.rings_of(building))
            if min(shape["bbox"][2:]) > _LEAST_SIDE:
                corners += sum(map(len, rings))
                instances.append(shape | {"category": "building", "label": 0})
            else:
                yield Skip(f"outlines of {_LEAST_SIDE} pixels or less across", place)
        if not instances and not self.keeps_empty:
            yield Skip("tiles without buildings", place)
            return
        name = f"{strip.origin.name}/{strip.top}_{left}"
        fields: dict[str, Any] = {"id": name, "raster": strip.origin.name, "left": left, "top": strip.top}
        fields |= {"width": self.side, "height": self.side, "instances": instances}
        fields["corners"] = corners
        yield Entry(name, place, Tile(strip.origin, fields), stored_size([2 * self.side**2], fields), fields)


def _check_mask(path: Path, raster: rasters.Raster) -> None:
    with rasters.opened(path) as mask:
        if (mask.width, mask.height) != (raster.width, raster.height):
            raise BadSample(
                f"{path}: is {mask.width}×{mask.height}, but its raster is {raster.width}×{raster.height}"
            )


def identify(tile: Tile) -> list[bytes]:
    """A tile's place in its raster. Its pixels would tie rasters together that both have a blank tile."""
    raster = media_files.fingerprint(str(tile.origin.path), tile.origin.stamp)
    return [raster + b"%d %d" % (tile.fields["left"], tile.fields["top"])]


def load(tile: Tile) -> Record:
    with rasters.opened(tile.origin.path, tile.origin.bands, tile.origin.levels) as raster:
        pixels, _ = raster.pixels(tile.fields["left"], tile.fields["top"], tile.fields["width"])
    return Record(tile.fields, [pictures.encode(Image.fromarray(pixels), "png")])
