"""Predict the buildings or roads in a raster of any size, and write them for a GIS."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import shapely
import torch
from PIL import Image
from shapely import Geometry, Polygon, affinity

from data_tools.errors import UserError
from data_tools.geo import lines, outlines, rasters
from data_tools.geo.geojson import DEGREES
from ds_train.data.transforms import stretch
from ds_train.engines.polygon import coco, mosaic, previews, road_network
from ds_train.engines.polygon.config import PredictOptions
from ds_train.engines.polygon.model import PolygonNet
from ds_train.engines.polygon.predict import find_shapes, geojson_feature
from ds_train.task import Team

log = logging.getLogger(__name__)

_OVERLAY_SIDE = 4096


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
                    geojson_feature(self._on_map(raster, shape), {"road" if has_lines else "building": count})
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
