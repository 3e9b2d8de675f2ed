"""Predict the buildings in a dataset's tiles, or in a raster of any size, which is written for a GIS."""

import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import shapely
import torch
from PIL import Image
from shapely import Polygon, affinity

from data_tools.errors import UserError
from data_tools.geo import outlines, rasters
from data_tools.geo.geojson import DEGREES
from ds_train.data.transforms import stretch
from ds_train.engines.polygon import coco, mosaic, previews
from ds_train.engines.polygon.config import PredictOptions
from ds_train.engines.polygon.data import Prediction, Tile
from ds_train.engines.polygon.model import PolygonNet
from ds_train.task import Batch, Team

log = logging.getLogger(__name__)

_OVERLAY_SIDE = 4096


def predict_tiles(model: PolygonNet, min_area: float, batch: Batch) -> list[Prediction]:
    """Predict the buildings of a batch of a dataset's tiles, and pair them with the true ones."""
    found = model.find_buildings(batch["pixels"], (tile.size for tile in batch["tiles"]), min_area)
    return [
        Prediction(tile, predicted, _true_polygons(tile))
        for tile, predicted in zip(batch["tiles"], found, strict=True)
    ]


def _true_polygons(tile: Tile) -> list[Polygon]:
    return [polygon for rings in tile.buildings for polygon in outlines.assembled(rings)]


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
        """Write a raster's buildings to `stem`.geojson, .coco.json and .png, and return their number."""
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
        """Find the buildings in the windows at these (left, top) corners, where the raster has data."""
        side = self.side
        windows = [(corner, *raster.pixels(*corner, side)) for corner in corners]
        windows = [(corner, image, valid) for corner, image, valid in windows if valid.any()]
        if not windows:
            return []
        pixels = torch.stack([stretch(image, self.model.coding.size) for _, image, _ in windows])
        found = self.model.find_buildings(
            pixels.to(self.model.dustbin.device), [(side, side)] * len(windows), self.min_area
        )
        return [
            mosaic.WindowResult(
                shapely.box(left, top, left + side, top + side),
                [affinity.translate(part, left, top) for part in outlines.clipped(buildings, valid)],
            )
            for ((left, top), _, valid), buildings in zip(windows, found, strict=True)
        ]

    def _write(
        self,
        raster: rasters.Raster,
        header: dict[str, Any],
        stem: Path,
        batches: Iterator[list[mosaic.WindowResult]],
    ) -> int:
        """Merge the windows' results and write each building as it comes, so that memory stays bounded."""
        overlay = Image.fromarray(raster.overview(_OVERLAY_SIDE))
        count = 0
        stem.parent.mkdir(parents=True, exist_ok=True)
        with Path(f"{stem}.geojson").open("w") as features, Path(f"{stem}.coco.json").open("w") as results:
            features.write(json.dumps(header)[:-1] + ', "features": [')
            results.write("[")
            for count, building in enumerate(
                mosaic.merge_windows(chain.from_iterable(batches), self.min_area), 1
            ):
                separator = ",\n" if count > 1 else "\n"
                features.write(separator + json.dumps(self._geojson_feature(raster, building, count)))
                results.write(separator + json.dumps(coco.result(building, 0)))
                previews.draw_outlines(
                    overlay, [building], (raster.width, raster.height), previews.PREDICTED_COLOUR
                )
            features.write("\n]}\n")
            results.write("\n]\n")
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

    def _geojson_feature(self, raster: rasters.Raster, building: Polygon, number: int) -> dict[str, Any]:
        """Convert a building from the raster's pixels to a feature in map coordinates."""
        placed = raster.to_map(building)
        if raster.crs and self.options.crs == "wgs84":
            placed = rasters.reprojected(placed, raster.crs, DEGREES)
        parts = outlines.polygons_in(placed)  # Rounding may make rings cross that only touched.
        shape = shapely.orient_polygons(parts[0] if len(parts) == 1 else shapely.MultiPolygon(parts))
        return {"type": "Feature", "properties": {"building": number}, "geometry": shape.__geo_interface__}
