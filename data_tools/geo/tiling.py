"""Cut rasters into tiles, each with the outlines of its buildings or the lines of its roads."""

import logging
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely
from PIL import Image
from shapely import Geometry, Polygon, STRtree, affinity

from data_tools.errors import BadSample, UserError
from data_tools.geo import lines, outlines, rasters
from data_tools.geo.map_labels import ROADS, Kind, MapLabels
from data_tools.media import pictures
from data_tools.media.labels import box_around
from data_tools.packing import media_files
from data_tools.shards.record import BAD_ROW, Entry, Record, Resources, Skip, stored_size
from data_tools.storage.location import stamp_of
from data_tools.util import progress
from data_tools.util.parallel import ordered_map

log = logging.getLogger(__name__)

# In pixels: a building must be wider and taller than this, and a hole must have more area.
_MIN_SIDE, _MIN_HOLE_AREA = 5, 10
# How far simplifying may move an outline or a line from a map.
_DRAWN_TOLERANCE = 0.5
# The polygon task's default `model.slots`.
_USUAL_SLOTS = 192


class _Origin(NamedTuple):
    """The raster that a tile is cut from, and how to read it."""

    name: str
    path: Path
    bands: Sequence[int]
    levels: rasters.Levels
    # Its size and time, so that a changed file makes different tickets.
    stamp: tuple[int, int]


class _Strip(NamedTuple):
    """A row of tiles, which is one worker's job."""

    origin: _Origin
    top: int
    mask: Path | None
    # In the raster's pixels.
    shapes: list[Geometry]


class Tile(NamedTuple):
    """A tile's ticket. Its pixels are read only when it is packed."""

    origin: _Origin
    fields: dict[str, Any]


@dataclass(frozen=True)
class Tiling:
    """The options of `ds-shard pack rasters`. Labels come from either `masks` or the `drawn` files."""

    images: Path
    masks: Path | None
    drawn: Path | None
    kind: Kind
    crs: str | None
    layer: str | None
    side: int
    overlap: int
    bands: Sequence[int]
    keeps_empty: bool

    def entries(self, resources: Resources) -> Iterator[Entry[Tile] | Skip]:
        """List every tile with its buildings or roads, and warn of those that go unused."""
        images = rasters.files_in(self.images)
        labels = None
        if self.drawn:
            labels = yield from MapLabels.read(self.drawn, self.kind, self.crs, self.layer)
        crowded = labelled = 0
        for found in ordered_map(self._tiles, self._strips(images, labels), resources.workers):
            for entry in found:
                progress.show()
                if isinstance(entry, Entry):
                    crowded += entry.fields["corners"] > _USUAL_SLOTS
                    labelled += bool(entry.fields["corners"])
                yield entry
        if labels and labels.unseen:
            if not labelled:
                raise UserError(f"{self.drawn}: no {self.kind.noun} lies on a raster; is their --crs right?")
            log.warning("%s %ss lie on no raster", f"{labels.unseen:,}", self.kind.noun)
        if crowded:
            remedy = f"training leaves out the {self.kind.category}s beyond model.slots"
            log.warning("%s tiles have over %d corners; %s", f"{crowded:,}", _USUAL_SLOTS, remedy)

    def _strips(self, images: dict[str, Path], labels: MapLabels | None) -> Iterator[_Strip | Skip]:
        """Yield each raster's rows of tiles, each with the shapes near it."""
        masks = rasters.files_in(self.masks) if self.masks else {}
        if self.masks and self.masks.is_file() and len(images) == 1:
            masks = dict.fromkeys(images, self.masks)
        for name, path in images.items():
            try:
                if self.masks and name not in masks:
                    raise BadSample(f"{path}: {self.masks} has no mask of that name")
                with rasters.opened(path, self.bands) as raster:
                    origin = _Origin(name, path, self.bands, raster.levels, stamp_of(path))
                    tree = STRtree(labels.on(raster, name) if labels else [])
                if masks:
                    _check_mask(masks[name], raster)
            except BadSample as error:
                yield Skip(BAD_ROW, str(error))
                continue
            for top in rasters.window_starts(raster.height, self.side, self.overlap):
                near = np.sort(tree.query(shapely.box(0, top, raster.width, top + self.side)))
                yield _Strip(origin, top, masks.get(name), list(tree.geometries[near]))

    def _tiles(self, strip: _Strip | Skip) -> list[Entry[Tile] | Skip]:
        """List the tiles of one row."""
        if isinstance(strip, Skip):
            return [strip]
        try:
            with rasters.opened(strip.origin.path, self.bands) as raster:
                lefts = rasters.window_starts(raster.width, self.side, self.overlap)
                valid = [raster.values(left, strip.top, self.side)[1] for left in lefts]
            shapes = self._traced(strip.mask, lefts, strip.top) if strip.mask else self._drawn(strip, lefts)
        except BadSample as error:
            return [Skip(BAD_ROW, str(error))]
        return [
            entry for parts in zip(lefts, valid, shapes, strict=True) for entry in self._tile(strip, *parts)
        ]

    def _traced(self, path: Path, lefts: list[int], top: int) -> list[list[Polygon]]:
        """Trace the buildings of each tile in a row from a mask, in the tile's pixel coordinates."""
        with rasters.opened(path) as mask:
            floor = 127 if media_files.has_extension(path.name, ("jpg", "jpeg")) else 0  # JPEG blurs edges.
            return [
                outlines.traced(mask.values(left, top, self.side)[0].max(axis=-1) > floor) for left in lefts
            ]

    def _drawn(self, strip: _Strip, lefts: list[int]) -> Iterator[list[Geometry]]:
        """Cut each tile's shapes from its row's. Outlines that touch merge, as they would in a mask."""
        tree = STRtree(strip.shapes)
        for left in lefts:
            near = np.sort(tree.query(shapely.box(left, strip.top, left + self.side, strip.top + self.side)))
            yield self.kind.parts_in(
                affinity.translate(shapely.union_all(tree.geometries[near]), -left, -strip.top)
            )

    def _tile(
        self, strip: _Strip, left: int, valid: np.ndarray, shapes: list[Geometry]
    ) -> Iterator[Entry[Tile] | Skip]:
        """Clip and simplify one tile's shapes, and yield its entry, or why it is left out."""
        place = f"{strip.origin.path}, tile at column {left}, row {strip.top}"
        if not valid.any():
            yield Skip("tiles without data", place)
            return
        if self.kind == ROADS:
            found = _roads(shapes, valid)
        else:
            tolerance = outlines.TRACED_TOLERANCE if strip.mask else _DRAWN_TOLERANCE
            found = yield from _buildings(shapes, valid, tolerance, place)
        instances = [shape | {"category": self.kind.category, "label": 0} for shape in found]
        corners = sum(len(path) // 2 for shape in found for path in shape["segmentation"])
        if not instances and not self.keeps_empty:
            yield Skip(f"tiles without {self.kind.category}s", place)
            return
        name = f"{strip.origin.name}/{strip.top}_{left}"
        fields = {
            "id": name,
            "raster": strip.origin.name,
            "left": left,
            "top": strip.top,
            "width": self.side,
            "height": self.side,
            "instances": instances,
            "corners": corners,
        }
        yield Entry(name, place, Tile(strip.origin, fields), stored_size([2 * self.side**2], fields), fields)


def _buildings(
    shapes: list[Polygon], valid: np.ndarray, tolerance: float, place: str
) -> Generator[Skip, None, list[dict[str, Any]]]:
    """Yield a tile's buildings that are too small, and return the others as COCO shapes."""
    found = []
    for part in outlines.clipped(shapes, valid):
        building = outlines.with_holes_over(part, _MIN_HOLE_AREA).simplify(tolerance)
        shape = outlines.coco_shape(building, outlines.rings_of(building))
        if min(shape["bbox"][2:]) > _MIN_SIDE:
            found.append(shape)
        else:
            yield Skip(f"outlines of {_MIN_SIDE} pixels or less across", place)
    return found


def _roads(shapes: list[Geometry], valid: np.ndarray) -> list[dict[str, Any]]:
    """Return a tile's stretches of road, each with its points as the one path of a COCO `segmentation`."""
    stretches = lines.stretches(lines.clipped(shapes, valid))
    paths = [shapely.get_coordinates(line.simplify(_DRAWN_TOLERANCE)) for line in stretches]
    return [{"segmentation": [path.round(3).ravel().tolist()], "bbox": box_around(path)} for path in paths]


def _check_mask(path: Path, raster: rasters.Raster) -> None:
    """Refuse a mask whose size is not its raster's."""
    with rasters.opened(path) as mask:
        if (mask.width, mask.height) != (raster.width, raster.height):
            raise BadSample(
                f"{path}: is {mask.width}×{mask.height}, but its raster is {raster.width}×{raster.height}"
            )


def identify(tile: Tile) -> list[bytes]:
    """Fingerprint a tile by its raster and position. Its pixels would tie all rasters with a blank tile."""
    raster = media_files.fingerprint(str(tile.origin.path), tile.origin.stamp)
    return [raster + b"%d %d" % (tile.fields["left"], tile.fields["top"])]


def load(tile: Tile) -> Record:
    """Read a tile's pixels, and return its record with them as a PNG."""
    with rasters.opened(tile.origin.path, tile.origin.bands, tile.origin.levels) as raster:
        pixels, _ = raster.pixels(tile.fields["left"], tile.fields["top"], tile.fields["width"])
    return Record(tile.fields, [pictures.encode(Image.fromarray(pixels), "png")])
