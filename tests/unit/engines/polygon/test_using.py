"""Scores and predictions. A tracer of bright pixels gives answers whose places are known."""

import json
from pathlib import Path

import numpy as np
import pytest
import shapely
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from data_tools.errors import UserError
from data_tools.geo import outlines
from data_tools.reader import Dataset
from ds_train.checkpoint.saved import SavedModel
from ds_train.distributed.ranks import Ranks
from ds_train.engines.polygon import mosaic
from ds_train.engines.polygon.model import PolygonNet
from ds_train.inference import evaluate_saved, predict_saved
from ds_train.training.evaluation import DatasetPass
from tests.support import maps
from tests.support.datasets import files_in, write
from tests.support.engines import lively_model

TOWN = [maps.COURT, shapely.box(50, 8, 62, 22), shapely.box(6, 52, 96, 70)]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    maps.raster("town.tif", 255 * maps.mask_of(TOWN))


def use_tracer(patch, tracer):
    """Have `tracer` find the rings in the pixels that the model last encoded."""
    encode, seen = PolygonNet.encode, {}
    patch.setattr(
        PolygonNet, "encode", lambda model, pixels: seen.update(pixels=pixels) or encode(model, pixels)
    )
    patch.setattr(PolygonNet, "trace", lambda *_: tracer(seen["pixels"]))


def trace(pixels):
    masks = pixels.amax(dim=-1).numpy() > 127
    return [
        [ring for one in outlines.traced(mask) for ring in outlines.rings_of(one.simplify(1))]
        for mask in masks
    ]


@pytest.fixture
def tracer(monkeypatch):
    use_tracer(monkeypatch, trace)


def predict(export, *arguments):
    return predict_saved(SavedModel.find(export), ["inference.min_area=5", *arguments], Ranks())


@pytest.mark.usefixtures("tracer")
def test_scores_are_those_of_the_written_results(export, tiles):
    def scores(*settings):
        return evaluate_saved(
            SavedModel.find(export), [f"data.val={tiles / 'val'}", "inference.min_area=5", *settings], Ranks()
        )["val"]

    result = scores()
    assert predict(export, f"data={tiles / 'val'}")[0]["images"] == 10
    truth = COCO("buildings/truth.json")
    evaluator = COCOeval(truth, found := truth.loadRes("buildings/results.json"), "segm")
    for stage in (evaluator.evaluate, evaluator.accumulate, evaluator.summarize):
        stage()
    assert 0 < result["ap"] < 1 and [result["ap"], result["ar"]] == pytest.approx(evaluator.stats[[0, 8]])
    masks = [
        [sum(map(side.annToMask, side.imgToAnns[row]), np.zeros((96, 96))) > 0 for side in (truth, found)]
        for row in range(10)
    ]
    assert 0.5 < result["iou"] == pytest.approx(np.mean([(a & b).sum() / (a | b).sum() for a, b in masks]))
    assert scores("inference.definitions=original")["n_ratio"] != result["n_ratio"]


def test_evaluation_encodes_each_tile_once_and_reports_the_usual_losses(engine, tiles):
    model, encoded = lively_model(engine), []
    evaluation = DatasetPass(engine, model, Dataset(tiles / "val"), Ranks(), lambda _: None)
    usual = evaluation.losses()
    model.encoder.register_forward_pre_hook(lambda _, inputs: encoded.append(len(inputs[0])))
    found = evaluation.metrics()
    assert sum(encoded) == 10 and next(iter(found)) == "loss"
    assert {name: found[name] for name in usual} == pytest.approx(usual, rel=1e-5)


@pytest.mark.usefixtures("tracer")
@pytest.mark.parametrize(("options", "crs"), [([], "EPSG:4326"), (["crs=raster", "batch=5"], maps.UTM)])
def test_buildings_that_cross_windows_land_on_the_map_in_one_piece(export, options, crs):
    assert predict(export, "raster=town.tif", *options)[0]["buildings"] == 3
    found = sorted(maps.shapes_in(path := Path("buildings/town.geojson")), key=lambda one: one.area)
    true = sorted((shapely.geometry.shape(maps.on_map(one, crs)) for one in TOWN), key=lambda one: one.area)
    assert all(maps.iou(*pair) > 0.999 for pair in zip(found, true, strict=True))
    assert [[len(ring) for ring in outlines.rings_of(one)] for one in found] == [[4], [4, 4], [4]]
    assert all(one.is_valid and one.exterior.is_ccw for one in found) and not found[1].interiors[0].is_ccw
    assert ("32616" in json.dumps(json.loads(path.read_text()).get("crs"))) == (crs == maps.UTM)

    known = COCO()
    known.dataset = {"info": {}, "images": [{"id": 0, "width": 100, "height": 80}], "categories": []}
    known.createIndex()
    results = known.loadRes("buildings/town.coco.json")
    assert np.array_equal(sum(map(results.annToMask, results.anns.values())), maps.mask_of(TOWN))
    assert Image.open("buildings/town.png").getpixel((56, 8)) == (255, 0, 255)


def test_neighbours_that_only_touch_stay_apart():
    first, second, again = shapely.box(60, 0, 80, 20), shapely.box(79, 0, 99, 20), shapely.box(61, 0, 81, 20)
    findings = [
        mosaic.WindowResult(shapely.box(0, 0, 100, 100), [first, second]),
        mosaic.WindowResult(shapely.box(50, 0, 150, 100), [again]),
    ]
    assert sorted(one.area for one in mosaic.merge_windows(findings, 5)) == [400, 400]


@pytest.mark.usefixtures("tracer")
def test_a_folder_with_a_plain_picture_and_an_empty_raster(export, caplog):
    Image.fromarray(255 * maps.mask_of(TOWN)).resize((200, 160), Image.Resampling.NEAREST).save(
        write("in/a/plain.png", "")
    )
    maps.raster("in/none.tif", np.zeros((9, 70), np.uint16), nodata=0)
    assert [row["buildings"] for row in predict(export, "raster=in", "window=64")] == [3, 0]
    doubled = [shapely.affinity.scale(one, 2, 2, origin=(0, 0)) for one in TOWN]
    assert maps.iou(maps.shapes_in(Path("buildings/a/plain.geojson")), doubled) > 0.9
    assert maps.shapes_in(Path("buildings/none.geojson")) == [] and "has no coordinate system" in caplog.text


def test_tangled_rings_still_give_valid_polygons(export, monkeypatch):
    rng = np.random.default_rng(0)
    monkeypatch.setattr(
        PolygonNet, "trace", lambda _, pixels: rng.integers(0, 9, (len(pixels), 4, 6, 2)) * 4.0
    )
    predict(export, "raster=town.tif", "overlap=0.5")
    found = maps.shapes_in(Path("buildings/town.geojson"))
    assert found and all(one.is_valid and one.area for one in found)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["raster=town.tif", "data=tiles"], "not both"),
        (["raster=nothing.tif"], "no such file"),
        (["raster=cut.tif"], "cut.tif: not a readable"),
        (["raster=town.tif", "bands=[1,2,3]"], "from 1 to 1"),
        (["raster=town.tif", "out=.", "overwrite=true"], "holds other files"),
    ],
)
def test_bad_requests_write_nothing(export, tmp_path, arguments, message):
    write("cut.tif", Path("town.tif").read_bytes()[:5000])
    before = files_in(tmp_path)
    with pytest.raises(UserError, match=message):
        predict(export, *arguments)
    assert files_in(tmp_path) == before
