"""Small rasters and outlines with known places."""

import json

import numpy as np
import rasterio
import shapely
from rasterio import features, warp
from rasterio.transform import from_origin
from shapely import affinity

from tests.support.datasets import write

UTM, PLACE = "EPSG:32616", from_origin(733_600, 3_725_100, 0.5, 0.5)
# In pixels: a courtyard, one that tiles cut, and a speck.
COURT = shapely.box(8, 6, 44, 40) - shapely.box(18, 16, 32, 28)
BUILDINGS = [COURT, shapely.Polygon([(52, 50), (90, 44), (94, 70), (56, 76)]), shapely.box(70, 10, 73, 13)]


def mask_of(buildings, shape=(80, 100)):
    return features.rasterize(buildings, shape).astype(np.uint8)


def raster(path, values, **profile):
    values = np.atleast_3d(values).transpose(2, 0, 1)
    count, height, width = values.shape
    profile = {"crs": UTM, "transform": PLACE, "dtype": values.dtype} | profile
    with rasterio.open(write(path, ""), "w", "GTiff", width, height, count, **profile) as file:
        file.write(values)
    return path


def on_map(building, crs=UTM):
    return warp.transform_geom(UTM, crs, affinity.affine_transform(building, PLACE.to_shapely()))


def collection(path, geometries, crs=None):
    content = {
        "type": "FeatureCollection",
        "features": [{"type": "Feature", "geometry": one} for one in geometries],
    }
    return write(
        path, json.dumps(content | ({"crs": {"type": "name", "properties": {"name": crs}}} if crs else {}))
    )


def shapes_in(path):
    return [shapely.geometry.shape(one["geometry"]) for one in json.loads(path.read_text())["features"]]


def iou(first, second):
    first, second = shapely.union_all(first), shapely.union_all(second)
    return (first & second).area / (first | second).area
