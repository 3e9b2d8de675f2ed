"""Predict the buildings or roads in a dataset's tiles, or in a raster of any size, and write them."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import numpy as np
import shapely
import torch
from PIL import Image
from shapely import Geometry, LineString, Polygon, affinity
from torch import Tensor

from data_tools.errors import UserError
from data_tools.geo import lines, outlines, rasters
from data_tools.geo.geojson import DEGREES
from ds_train.data.transforms import stretch
from ds_train.engines.polygon import coco, mosaic, previews, road_network
from ds_train.engines.polygon.config import PredictOptions
from ds_train.engines.polygon.data import Prediction, Tile
from ds_train.engines.polygon.model import PolygonNet
from ds_train.engines.polygon.sequences import Coding
from ds_train.task import Team

log = logging.getLogger(__name__)

_OVERLAY_SIDE = 4096


def find_shapes(
    model: PolygonNet, features: Tensor, sizes: Iterable[Sequence[int]], min_area: float
) -> list[list[Geometry]]:
    """Predict each tile's lines, or its valid polygons with their holes.

    Args:
        features: [batch, patches, width], from the model's encoder.
        sizes: Each tile's width and height before it was resized, to which the shapes are scaled.
        min_area: Polygons of at most this area, in the model's pixels, are discarded.
    """
    found = []
    for rings, size in zip(model.trace(features), sizes, strict=True):
        scale = np.divide(size, model.coding.size)
        found.append(_shapes_of([ring * scale for ring in rings], model.coding, min_area * scale.prod()))
    return found


def predict_tiles(
    model: PolygonNet, features: Tensor, tiles: Sequence[Tile], min_area: float
) -> list[Prediction]:
    """Predict the shapes of a dataset's tiles from their encoded pixels, and pair them with the true ones."""
    found = find_shapes(model, features, (tile.size for tile in tiles), min_area)
    true = [
        [shape for rings in tile.instances for shape in _shapes_of(rings, model.coding)] for tile in tiles
    ]
    return list(map(Prediction, tiles, found, true))


def _shapes_of(rings: Sequence[outlines.Ring], coding: Coding, min_area: float = 0) -> list[Geometry]:
    """Make an open line of each ring, or else assemble the rings into polygons."""
    if coding.has_lines:
        return [line for line in map(LineString, rings) if line.length]
    return outlines.assembled(rings, min_area)


def write_tiles(predictions: Sequence[Prediction], coding: Coding, folder: Path) -> None:
    """Write tiles' true and predicted shapes in pixels: polygons in COCO's formats, and lines as GeoJSON."""
    if not coding.has_lines:
        truth, results = coco.truth_and_results(predictions)
        (folder / "truth.json").write_text(json.dumps(truth))
        (folder / "results.json").write_text(json.dumps(results))
        return
    for name, side in (("truth", "true"), ("results", "predicted")):
        features = [
            _feature(line, {"image_id": prediction.tile.row, "source": prediction.tile.name})
            for prediction in predictions
            for line in getattr(prediction, side)
        ]
        (folder / f"{name}.geojson").write_text(
            json.dumps({"type": "FeatureCollection", "features": features})
        )


def _feature(shape: Geometry, properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "Feature", "properties": properties, "geometry": shape.__geo_interface__}


@dataclass
class RasterMapper:
    """Slides the model over rasters, in overlapping windows."""

    model: PolygonNet
    options: PredictOptions
    min_area: float

    @property
    def side(self) -> int:
        """A window's side, in the raster's pixels."""
        return self.options.window or self.model.coding.size

    def map_raster(self, path: Path, stem: Path, team: Team) -> int:
        """Write a raster's shapes to `stem`.geojson and .png, and polygons to .coco.json. Count them."""
        with rasters.opened(path, self.options.bands) as raster:
            overlap = round(self.options.overlap * self.side)
            tops = rasters.window_starts(raster.height, self.side, overlap)
            lefts = rasters.window_starts(raster.width, self.side, overlap)
            windows = range(len(tops) * len(lefts))

            def predict_batch(first: int) -> list[mosaic.WindowResult]:
                places = (divmod(index, len(lefts)) for index in windows[first : first + self.options.batch])
                return self._predict_windows(raster, [(lefts[column], tops[row]) for row, column in places])

            write = partial(self._write, raster, self._geojson_header(raster), stem)
            return team.collect(path.name, predict_batch, windows[:: self.options.batch], write)

    def _predict_windows(
        self, raster: rasters.Raster, corners: list[tuple[int, int]]
    ) -> list[mosaic.WindowResult]:
        """Find the shapes in the windows at these (left, top) corners, where the raster has data."""
        side = self.side
        windows = [(corner, *raster.pixels(*corner, side)) for corner in corners]
        windows = [(corner, image, valid) for corner, image, valid in windows if valid.any()]
        if not windows:
            return []
        pixels = torch.stack([stretch(image, self.model.coding.size) for _, image, _ in windows])
        features = self.model.encode(pixels.to(self.model.dustbin.device))
        found = find_shapes(self.model, features, [(side, side)] * len(windows), self.min_area)
        clipped = lines.clipped if self.model.coding.has_lines else outlines.clipped
        return [
            mosaic.WindowResult(
                shapely.box(left, top, left + side, top + side),
                [affinity.translate(part, left, top) for part in clipped(shapes, valid)],
            )
            for ((left, top), _, valid), shapes in zip(windows, found, strict=True)
        ]

    def _write(
        self,
        raster: rasters.Raster,
        header: dict[str, Any],
        stem: Path,
        batches: Iterator[list[mosaic.WindowResult]],
    ) -> int:
        """Merge the windows' results, write each shape as it comes, and return their number."""
        has_lines = self.model.coding.has_lines
        results = chain.from_iterable(batches)
        shapes: Iterable[Geometry]
        if has_lines:
            shapes = road_network.merge_windows(results, self.side / self.model.coding.size)
        else:
            shapes = mosaic.merge_windows(results, self.min_area)
        overlay = Image.fromarray(raster.overview(_OVERLAY_SIDE))
        count = 0
        stem.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            opening = json.dumps(header)[:-1] + ', "features": ['
            add_feature = stack.enter_context(_json_list(Path(f"{stem}.geojson"), opening, "]}"))
            if not has_lines:
                add_result = stack.enter_context(_json_list(Path(f"{stem}.coco.json"), "[", "]"))
            for count, shape in enumerate(shapes, 1):
                add_feature(
                    _feature(self._on_map(raster, shape), {"road" if has_lines else "building": count})
                )
                if not has_lines:
                    add_result(coco.result(shape, 0))
                previews.draw_shapes(
                    overlay, [shape], (raster.width, raster.height), previews.PREDICTED_COLOUR
                )
        overlay.save(f"{stem}.png")
        return count

    def _geojson_header(self, raster: rasters.Raster) -> dict[str, Any]:
        """Return all of the GeoJSON file but its features, which is mainly the coordinate system."""
        header: dict[str, Any] = {"type": "FeatureCollection"}
        if not raster.crs:
            log.warning(
                "%s: has no coordinate system, so its GeoJSON is in its own units, such as pixels",
                raster.path,
            )
        elif self.options.crs == "raster":
            code = raster.crs.to_epsg()
            if not code:
                raise UserError(
                    f"{raster.path}: GeoJSON has no name for its coordinate system; leave out crs="
                )
            header["crs"] = {"type": "name", "properties": {"name": f"urn:ogc:def:crs:EPSG::{code}"}}
        return header

    def _on_map(self, raster: rasters.Raster, shape: Geometry) -> Geometry:
        """Convert a shape from the raster's pixels to map coordinates."""
        placed = raster.to_map(shape)
        if raster.crs and self.options.crs == "wgs84":
            placed = rasters.reprojected(placed, raster.crs, DEGREES)
        if not isinstance(placed, Polygon):
            return placed
        parts = outlines.polygons_in(placed)  # Rounding may make rings cross that only touched.
        return shapely.orient_polygons(parts[0] if len(parts) == 1 else shapely.MultiPolygon(parts))


@contextmanager
def _json_list(path: Path, opening: str, closing: str) -> Iterator[Callable[[Any], object]]:
    """Yield a function that writes the next item of a JSON list, so that the list is never in memory."""
    separators = chain(["\n"], repeat(",\n"))
    with path.open("w") as file:
        file.write(opening)
        yield lambda item: file.write(next(separators) + json.dumps(item))
        file.write(f"\n{closing}\n")
