"""Roads: open lines as targets, their metrics, and their network across windows."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage
from shapely import LineString, affinity

from data_tools.errors import UserError
from data_tools.generators import roads
from data_tools.geo import lines, rasters
from data_tools.packing.writer import PackOptions, write_dataset
from data_tools.reader import Dataset
from ds_train.checkpoint.saved import SavedModel
from ds_train.distributed.ranks import Ranks
from ds_train.engines.polygon import metrics, mosaic, road_network
from ds_train.engines.polygon.model import PolygonNet
from ds_train.engines.polygon.sequences import Coding, lines_in_reading_order
from ds_train.inference import evaluate_saved
from tests.support import maps
from tests.support.engines import batch_of, engine_of, export_of
from tests.support.helpers import SMALL_POLYGON
from tests.unit.engines.polygon.test_using import predict, use_tracer

LINES = st.lists(st.tuples(st.floats(0, 224), st.floats(0, 224)), min_size=2, max_size=5).map(np.array)
# A crossing, a T, a fork, a dead end, a loop, and a road along the edge of some windows.
NETWORK = [
    LineString(points)
    for points in (
        [(0, 100), (250, 100), (400, 100), (600, 100)],
        [(100, 0), (100, 330), (330, 560), (330, 600)],
        [(250, 100), (250, 260)],
        [(400, 100), (600, 200)],
        [(380, 300), (520, 300), (520, 480), (380, 480), (380, 300)],
        [(0, 403), (60, 403)],
    )
]


@pytest.fixture(scope="module")
def streets(tmp_path_factory):
    out = tmp_path_factory.mktemp("streets") / "data"
    write_dataset(roads.source("val", 12, 0), out, PackOptions())
    return out


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    settings = [*SMALL_POLYGON, "inputs.shapes=lines"]
    return engine_of("polygon/tiny-roads", settings, None, tmp_path_factory.mktemp("assets"))


@pytest.fixture(scope="module")
def export(engine, tmp_path_factory):
    return export_of(engine, tmp_path_factory.mktemp("export") / "model")


def degrees(network):
    """How many points have each number of lines ending at them."""
    return Counter(Counter(line.coords[end] for line in network for end in (0, -1)).values())


@given(st.lists(LINES, max_size=5))
def test_lines_come_back_from_their_tokens_with_both_ends(paths):
    coding = Coding(224, 25, has_lines=True)
    ordered = lines_in_reading_order([path] for path in paths)
    for found, (path,) in zip(coding.rings(*coding.target(ordered)[:2]), ordered, strict=True):
        np.testing.assert_allclose(found, path, atol=0.503, rtol=0)
    np.testing.assert_equal(ordered, lines_in_reading_order([path[::-1]] for path in paths[::-1]))
    assert all(path[0, 1] <= path[-1, 1] for (path,) in ordered)


def test_a_loop_keeps_its_closing_point():
    points = np.array([(0, 0), (0, 0), (9, 0), (9, 9), (9, 9), (0, 0)], float)
    assert lines.without_repeats(points).tolist() == [[0, 0], [9, 0], [9, 9], [0, 0]]


def test_augmented_tokens_lie_on_the_generated_roads(streets, tmp_path):
    settings = [*SMALL_POLYGON, "inputs.shapes=lines", "inputs.size=96", "inputs.recolour=false"]
    engine = engine_of("polygon/tiny-roads", settings, None, tmp_path)
    batch = batch_of(engine, streets, range(12))
    for row, pixels in enumerate(batch["pixels"].numpy()):
        found = engine.coding.rings(batch["tokens"][row].numpy(), batch["successors"][row].numpy())
        assert [len(path) for path in found] == [len(path) for (path,) in batch["tiles"][row].instances]
        on_road = pixels[lines.mask_of(list(map(LineString, found)), (96, 96), 1)]
        assert np.median(on_road) > 100 and np.median(np.ptp(on_road, axis=1)) < 15


def test_roads_are_scored_as_lines_five_pixels_thick():
    def score(predicted, true, as_original=False):
        return metrics.road_metrics(predicted, true, (50, 40), as_original=as_original)

    road = LineString([(-9, 20), (60, 20)])
    assert score([affinity.translate(road, 0, 2)], [road]) == {
        "topology/iou": [pytest.approx(3 / 7)],
        "topology/f1": [pytest.approx(3 / 5)],
        "topology/accuracy": [pytest.approx(36 / 40)],
    }
    assert score([], [road])["topology/iou"] == [0] and score([], [])["topology/iou"] == [1]
    assert score([], [road], as_original=True) == {}
    bent = LineString([(3.3, 4.1), (41.7, 13.2), (20.9, 35.6)])
    distances = shapely.distance(shapely.points(*(np.mgrid[:40, :50][::-1] + 0.5)), bent)
    assert (lines.mask_of([bent], (50, 40), 5) != (distances < 2.5)).sum() <= 2
    assert ndimage.label(~lines.mask_of([bent], (50, 40), 5))[1] == 1  # No edge closes it.


@pytest.mark.parametrize("noise", [0, 0.7])
@pytest.mark.parametrize("seed", range(4))
def test_windows_that_disagree_a_little_give_each_road_once_and_connected(noise, seed):
    rng, side = np.random.default_rng(seed), 224 - 20 * seed
    starts, results = rasters.window_starts(600, side, side // 5), []
    for window in (shapely.box(left, top, left + side, top + side) for top in starts for left in starts):
        seen = lines.stretches(lines.lines_in(shapely.MultiLineString(NETWORK) & window))
        moved = [shapely.transform(line, lambda xy: xy + rng.normal(0, noise, xy.shape)) for line in seen]
        results.append(mosaic.WindowResult(window, moved))
    found, true = road_network.merge_windows(results, 1), lines.stretches(NETWORK)
    assert degrees(found) == degrees(true) == {1: 8, 2: 1, 3: 2, 4: 1}
    assert sum(shapely.length(found)) == pytest.approx(sum(shapely.length(true)), rel=0.01)
    apart = shapely.hausdorff_distance(shapely.MultiLineString(found), shapely.MultiLineString(true), 0.01)
    assert apart < (5 if noise else 1)


def test_roads_that_cross_windows_land_on_the_map_as_whole_lines(export, tmp_path, monkeypatch):
    true = [LineString([(0, 30), (41, 30)]), LineString([(41, 30), (100, 30)])]
    true.append(LineString([(41, 30), (41, 66), (90, 66)]))

    def trace(pixels):
        windows = (shapely.box(x, y, x + 32, y + 32) for y, x, _ in pixels[:, 0, 0].tolist())
        return [
            [
                np.subtract(line.coords, one.bounds[:2])
                for line in lines.lines_in(shapely.union_all(true) & one)
            ]
            for one in windows
        ]

    monkeypatch.chdir(tmp_path)
    use_tracer(monkeypatch, trace)
    maps.raster("town.tif", np.dstack([*np.mgrid[:80, :100], np.ones((80, 100))]).astype(np.uint8))
    assert predict(export, "raster=town.tif", "crs=raster")[0]["roads"] == 3
    found = maps.shapes_in(Path("roads/town.geojson"))
    for line in (shapely.geometry.shape(maps.on_map(one)) for one in true):
        assert sum(line.normalize().equals_exact(one.normalize(), 1e-6) for one in found) == 1
    assert Image.open("roads/town.png").getpixel((70, 30)) == (255, 0, 255)


def test_scores_are_those_of_the_written_lines(export, streets, tmp_path, monkeypatch):
    cross = [np.array([(0.0, 16), (32, 16)]), np.array([(16.0, 0), (16, 32)])]
    monkeypatch.setattr(PolygonNet, "trace", lambda _, features: [cross] * len(features))
    scores = evaluate_saved(SavedModel.find(export), [f"data.val={streets}"], Ranks())["data"]
    assert predict(export, f"data={streets}", f"out={tmp_path / 'out'}")[0]["roads"] == 24
    found = maps.shapes_in(tmp_path / "out" / "results.geojson")[:2]
    assert found[0].equals(LineString([(0, 48), (96, 48)]))
    true = [
        [LineString(np.reshape(one["segmentation"][0], (-1, 2))) for one in sample.fields["instances"]]
        for sample in Dataset(streets)
    ]
    assert maps.shapes_in(tmp_path / "out" / "truth.geojson") == [line for tile in true for line in tile]
    bands = [[shapely.buffer(one, 2.5) & shapely.box(0, 0, 96, 96) for one in (found, tile)] for tile in true]
    assert scores["topology/iou"] == pytest.approx(np.mean([maps.iou(*pair) for pair in bands]), rel=0.05)
    assert scores["dropped_roads"] == 0 and "ap" not in scores


def test_buildings_and_roads_are_not_taken_for_each_other(engine, streets, tiles, tmp_path):
    with pytest.raises(UserError, match=r"holds polygons, but inputs.shapes is lines"):
        engine.check_dataset(Dataset(tiles / "val"))
    with pytest.raises(UserError, match=r"holds lines, .* polygon/roads"):
        engine_of("polygon/tiny", SMALL_POLYGON, None, tmp_path).check_dataset(Dataset(streets))
