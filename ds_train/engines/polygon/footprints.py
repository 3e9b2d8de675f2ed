"""Find the buildings in a raster of any size, and write them for a GIS."""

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
from ds_train.engines.polygon import coco, mosaic, overlays
from ds_train.engines.polygon.answers import find_buildings
from ds_train.engines.polygon.config import PredictOptions
from ds_train.engines.polygon.model import PolygonNet
from ds_train.task import Team

log = logging.getLogger(__name__)

_OVERLAY_SIDE = 4096


@dataclass
class Mapper:
    model: PolygonNet
    options: PredictOptions
    min_area: float

    @property
    def side(self) -> int:
        return self.options.window or self.model.coding.size

    def map_raster(self, path: Path, stem: Path, team: Team) -> int:
        """Writes `stem`.geojson, .coco.json and .png. Returns the number of buildings."""
        with rasters.opened(path, self.options.bands) as raster:
            overlap = round(self.options.overlap * self.side)
            tops, lefts = (
                rasters.window_starts(one, self.side, overlap) for one in (raster.height, raster.width)
            )
            count, batch = len(tops) * len(lefts), self.options.batch

            def find(first: int) -> list[mosaic.Finding]:
                numbers = range(first, min(first + batch, count))
                return self._find(
                    raster, [(lefts[at % len(lefts)], tops[at // len(lefts)]) for at in numbers]
                )

            return team.collect(
                path.name,
                find,
                range(0, count, batch),
                partial(self._write, raster, self._header(raster), stem),
            )

    def _find(self, raster: rasters.Raster, corners: list[tuple[int, int]]) -> list[mosaic.Finding]:
        side, model = self.side, self.model
        windows = [(corner, *raster.pixels(*corner, side)) for corner in corners]
        if not (windows := [window for window in windows if window[2].any()]):
            return []
        pixels = torch.stack([stretch(picture, model.coding.size) for _, picture, _ in windows])
        found = find_buildings(
            model, pixels.to(model.dustbin.device), [(side, side)] * len(windows), self.min_area
        )
        return [
            mosaic.Finding(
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
        batches: Iterator[list[mosaic.Finding]],
    ) -> int:
        overlay, count = Image.fromarray(raster.overview(_OVERLAY_SIDE)), 0
        stem.parent.mkdir(parents=True, exist_ok=True)
        with Path(f"{stem}.geojson").open("w") as features, Path(f"{stem}.coco.json").open("w") as results:
            features.write(json.dumps(header)[:-1] + ', "features": [')
            results.write("[")
            for count, building in enumerate(mosaic.merged(chain.from_iterable(batches), self.min_area), 1):
                separator = ",\n" if count > 1 else "\n"
                features.write(separator + json.dumps(self._feature(raster, building, count)))
                results.write(separator + json.dumps(coco.result(building, 0)))
                overlays.draw(overlay, [building], (raster.width, raster.height), overlays.FOUND)
            features.write("\n]}\n")
            results.write("\n]\n")
        overlay.save(f"{stem}.png")
        return count

    def _header(self, raster: rasters.Raster) -> dict[str, Any]:
        header: dict[str, Any] = {"type": "FeatureCollection"}
        if not raster.crs:
            log.warning(
                "%s: has no coordinate system, so its GeoJSON is in its own units, such as pixels",
                raster.path,
            )
        elif self.options.crs == "raster":
            if not (code := raster.crs.to_epsg()):
                raise UserError(
                    f"{raster.path}: GeoJSON has no name for its coordinate system; leave out crs="
                )
            header["crs"] = {"type": "name", "properties": {"name": f"urn:ogc:def:crs:EPSG::{code}"}}
        return header

    def _feature(self, raster: rasters.Raster, building: Polygon, number: int) -> dict[str, Any]:
        placed = raster.to_map(building)
        if raster.crs and self.options.crs == "wgs84":
            placed = rasters.reprojected(placed, raster.crs, DEGREES)
        parts = outlines.polygons_in(placed)  # Rounding may make rings cross that only touched.
        shape = shapely.orient_polygons(parts[0] if len(parts) == 1 else shapely.MultiPolygon(parts))
        return {"type": "Feature", "properties": {"building": number}, "geometry": shape.__geo_interface__}
