"""The polygon learning targets, as a user runs them."""

import math

import pytest
import rasterio
import shapely

from data_tools.geo import rasters
from tests.support import maps
from tests.support.datasets import files_in
from tests.support.helpers import at_most, command, rows_of
from tests.support.learning import metrics_of, train
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def photos(shared):
    return shared / "data" / "buildings" / "orthophotos"


@pytest.fixture(scope="module")
def real(photos, tmp_path_factory):
    out = tmp_path_factory.mktemp("real") / "tiles"
    command("ds-shard", "pack", "rasters", photos / "images", out, "--outlines", photos / "buildings.geojson")
    return out


def test_generated_buildings_are_outlined(tmp_path):
    command("ds-shard", "generate", "polygon", tmp_path, "--train", 32768, timeout=900)
    train(
        "polygon/tiny", tmp_path / "run", f"data.train={tmp_path / 'train'}", f"data.val={tmp_path / 'val'}"
    )
    assert metrics_of(tmp_path / "run", tmp_path / "val")["iou"] > 0.7


def test_real_buildings_are_fitted_and_land_on_the_map(real, photos, tmp_path):
    settings = ["inputs.size=112", "model.encoder.patch=16", "model.slots=100", "inputs.quarter_turns=false"]
    settings += ["model.smooth_start=false", "model.encoder.normalize=true", "model.encoder.lr_scale=0.1"]
    settings += [
        "objective.spread=0",
        "inference.min_area=12",
        "train.steps=800",
        "train.global_batch=6",
        "train.micro_batch=3",
    ]
    train("polygon/tiny", tmp_path / "run", f"data.train={real}", f"data.val={real}", *settings)
    assert metrics_of(tmp_path / "run", real)["iou"] > 0.7

    options = [
        f"raster={photos / 'images'}",
        "window=224",
        "overlap=0.15",
        "crs=raster",
        "batch=4",
    ]
    command("ds-train", "predict", tmp_path / "run", *options, f"out={tmp_path / 'out'}")
    on_ranks(at_most(2), "ds_train", "predict", tmp_path / "run", *options, f"out={tmp_path / 'two'}")
    assert files_in(tmp_path / "out") == files_in(tmp_path / "two")
    found = [shape for file in (tmp_path / "out").rglob("*.geojson") for shape in maps.shapes_in(file)]
    covered = shapely.union_all(
        [shapely.box(*rasterio.open(file).bounds) for file in (photos / "images").rglob("*.tif")]
    )
    print(
        "on the map:",
        iou := maps.iou(found, shapely.make_valid(maps.shapes_in(photos / "buildings.geojson")) & covered),
    )
    assert iou > 0.7 and all(shape.is_valid for shape in found)


def test_the_full_recipe_takes_steps_on_real_coco_tiles(shared, tmp_path):
    command(
        "ds-shard",
        "pack",
        "coco",
        shared / "data" / "buildings" / "crowdai" / "annotation.json",
        tmp_path / "data",
    )
    settings = [
        "train.steps=2",
        "train.global_batch=2",
        "train.micro_batch=1",
        "deepspeed=zero3",
        "log.every=1",
    ]
    train(
        "polygon/vit-s8",
        tmp_path / "run",
        f"data.train={tmp_path / 'data'}",
        f"data.val={tmp_path / 'data'}",
        "model.encoder.pretrained=null",
        "precision=fp32",  # Few CPUs have fast bf16.
        *settings,
    )
    rows = rows_of(tmp_path / "run")
    assert len(rows) == 2 and all(0 < row["grad_norm"] < math.inf and "skipped" not in row for row in rows)


def test_generated_roads_are_traced(tmp_path):
    command("ds-shard", "generate", "roads", tmp_path, "--train", 32768, timeout=900)
    data = [f"data.{split}={tmp_path / split}" for split in ("train", "val")]
    train("polygon/tiny-roads", tmp_path / "run", *data)
    assert metrics_of(tmp_path / "run", tmp_path / "val")["topology/iou"] > 0.6


def test_real_roads_are_fitted_and_land_on_the_map(shared, tmp_path):
    folder, tiles = shared / "data" / "buildings" / "spacenet", tmp_path / "tiles"
    image, labels = folder / "road_mask_input.tif", folder / "sample_roads_for_masking.geojson"
    command("ds-shard", "pack", "rasters", image, tiles, "--roads", labels)
    settings = ["inputs.size=224", "model.encoder.patch=32", "model.slots=12", "inputs.quarter_turns=false"]
    settings += ["model.encoder.normalize=true", "model.encoder.lr_scale=0.1", "objective.spread=0"]
    settings += ["train.steps=500", "train.global_batch=7", "train.micro_batch=7", "log.tensorboard=false"]
    train(
        "polygon/tiny-roads", tmp_path / "run", f"data.train={tiles}", f"data.val={tiles}", *settings, ranks=1
    )
    assert metrics_of(tmp_path / "run", tiles)["topology/iou"] > 0.7

    # An empty tile scores 1, so also score the whole raster, against the labels as they came.
    command(
        "ds-train", "predict", tmp_path / "run", f"raster={image}", "overlap=0.15", f"out={tmp_path / 'out'}"
    )
    with rasters.opened(image) as raster:
        files = (tmp_path / "out" / "road_mask_input.geojson", labels)
        bands = [shapely.buffer(raster.to_pixels(maps.shapes_in(file)), 2.5) for file in files]
    print("on the map:", maps.iou(*bands))
    assert maps.iou(*bands) > 0.7
