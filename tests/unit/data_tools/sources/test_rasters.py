"""`pack rasters`."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyogrio
import pytest
import rasterio
import shapely
from PIL import Image
from shapely import affinity

from data_tools.errors import UserError
from data_tools.geo import outlines
from data_tools.geo.rasters import window_starts
from data_tools.reader import Dataset
from tests.support import maps
from tests.support.datasets import files_in, pack, shard, write
from tests.support.maps import BUILDINGS, COURT, UTM, collection, mask_of, on_map, raster

PIXELS = np.random.default_rng(0).integers(1, 256, (80, 100, 3), np.uint8)
# A main road that is drawn in two parts, and a side road with a bend that overshoots their junction.
STREETS = [
    shapely.LineString(points)
    for points in ([(-9, 10), (12, 10)], [(12, 10), (120, 10)], [(30, 9), (30, 50), (50, 50)])
]
STREETS_IN_FIRST_TILE = [[[0, 10], [30, 10]], [[30, 10], [30, 50], [50, 50]], [[30, 10], [64, 10]]]


@pytest.fixture(autouse=True)
def town(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    raster("town.tif", PIXELS)
    collection("town.geojson", [on_map(one) for one in BUILDINGS], UTM)


def tiles(*options, images="town.tif", out="out"):
    labels = (
        []
        if any(str(one).startswith(("--masks", "--outlines", "--roads")) for one in options)
        else ["--outlines=town.geojson"]
    )
    dataset = pack("rasters", images, "--tile=64", *labels, *options, out=out)
    return {(sample.fields["left"], sample.fields["top"]): sample for sample in dataset}


def buildings_in(samples):
    """In their raster's pixels."""
    return [
        affinity.translate(building, sample.fields["left"], sample.fields["top"])
        for sample in samples
        for instance in sample.fields["instances"]
        for building in outlines.assembled(map(outlines.open_ring, instance["segmentation"]))
    ]


def causes(folder="out"):
    return {json.loads(line)["cause"] for line in Path(folder, "skipped.jsonl").read_text().splitlines()}


def test_the_last_tile_is_flush_with_the_edge():
    assert [window_starts(length, 224, 34) for length in (100, 224, 414, 571)] == [
        [0],
        [0],
        [0, 190],
        [0, 190, 347],
    ]


@pytest.mark.parametrize(
    ("crs", "stated", "options"),
    [
        (UTM, "urn:ogc:def:crs:EPSG::32616", []),
        ("EPSG:4326", None, []),
        ("EPSG:4326", "urn:ogc:def:crs:OGC:1.3:CRS84", []),
        ("EPSG:3857", None, ["--crs=epsg:3857"]),
    ],
)
def test_outlines_in_any_system_land_on_their_pixels(crs, stated, options):
    collection("town.geojson", [on_map(one, crs) for one in BUILDINGS], stated)
    found = tiles(*options)
    assert set(found) == {(0, 0), (36, 0), (0, 16), (36, 16)}
    assert np.array_equal(found[36, 16].pictures([0])[0], PIXELS[16:, 36:])
    assert maps.iou(buildings_in(found.values()), BUILDINGS[:2]) > 0.999
    assert [len(ring) for ring in found[0, 0].fields["instances"][0]["segmentation"]] == [8, 8]
    assert causes() == {"outlines of 5 pixels or less across"}


def gis_file(path, shapes, crs=UTM, layer=None):
    """Write shapes in pixels to a shapefile or a GeoPackage."""
    placed = [shapely.geometry.shape(on_map(one, crs or UTM)) for one in shapes]
    options = {"crs": crs and rasterio.CRS.from_user_input(crs).to_wkt(), "layer": layer}
    pyogrio.raw.write(path, shapely.to_wkb(placed), [], [], geometry_type=placed[0].geom_type, **options)
    return Path(path)


def roads_in(sample):
    """Each line's points, whichever way it runs."""
    paths = (
        np.reshape(one["segmentation"][0], (-1, 2)).round(2).tolist() for one in sample.fields["instances"]
    )
    return sorted(min(path, path[::-1]) for path in paths)


@pytest.mark.filterwarnings("ignore:'crs' was not provided")
@pytest.mark.parametrize(
    ("name", "crs", "options"),
    [
        ("town.shp", "+proj=tmerc +lon_0=-84.5 +ellps=WGS84", []),
        ("town.gpkg", "EPSG:4326", []),
        ("town #2!.GPKG", None, [f"--crs={UTM}"]),
        ("my town!.shp", None, [f"--crs={UTM}"]),
    ],
)
def test_shapefiles_and_geopackages_read_like_geojson(name, crs, options):
    gis_file("made" + Path(name).suffix.lower(), BUILDINGS, crs)
    for file in Path().glob("made.*"):
        file.rename(Path(name).stem + file.suffix.replace("gpkg", Path(name).suffix[1:]))
    found = tiles(f"--outlines={name}", *options)
    assert maps.iou(buildings_in(found.values()), BUILDINGS[:2]) > 0.999
    assert [len(ring) for ring in found[0, 0].fields["instances"][0]["segmentation"]] == [8, 8]


def test_a_geopackages_layer_is_chosen_by_its_geometry_or_its_name():
    gis_file("town.gpkg", STREETS, layer="streets")
    gis_file("town.gpkg", [COURT], layer="houses")
    assert roads_in(tiles("--roads=town.gpkg", out="roads")[0, 0]) == STREETS_IN_FIRST_TILE
    gis_file("town.gpkg", BUILDINGS[1:2], layer="fields")
    with pytest.raises(UserError, match=r"--layer NAME; .*houses \(Polygon\), fields"):
        tiles("--outlines=town.gpkg")
    assert maps.iou(buildings_in(tiles("--outlines=town.gpkg", "--layer=houses").values()), [COURT]) > 0.999


def test_pyogrio_is_not_imported_for_geojson():
    program = "import sys, data_tools.cli.main, data_tools.geo.tiling; sys.exit('pyogrio' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


def test_roads_are_split_at_junctions_and_tile_edges_only():
    untidy = [shapely.MultiLineString(STREETS[:2]), *STREETS[2:], STREETS[0].reverse(), COURT]
    collection("roads.geojson", [on_map(one) for one in untidy], UTM)
    found = tiles("--roads=roads.geojson")
    assert roads_in(found[0, 0]) == STREETS_IN_FIRST_TILE and found[0, 0].fields["corners"] == 7
    assert roads_in(found[36, 16]) == [[[0, 34], [14, 34]]]
    assert Dataset("out").manifest.attributes["shapes"] == "lines" and causes() == {"features without a line"}
    shard("preview", "out", "page.html")
    assert "<polyline" in Path("page.html").read_text() and "<polygon" not in Path("page.html").read_text()


def test_labels_in_pixels_go_with_the_picture_of_their_name():
    for name, shapes in (("a", STREETS), ("b", [])):
        Image.fromarray(PIXELS[:64, :64]).save(write(f"images/{name}.png", ""))
        collection(f"labels/{name}.geojson", [one.__geo_interface__ for one in shapes])
    dataset = pack("rasters", "images", "--tile=64", "--roads=labels", "--crs=pixels")
    assert {one.fields["raster"]: roads_in(one) for one in dataset} == {"a": STREETS_IN_FIRST_TILE, "b": []}


def test_masks_are_traced_with_their_holes_for_any_number_of_workers():
    mask = mask_of(BUILDINGS)
    mask[8:10, 10:12] = 0
    raster("images/a/Town.TIF", PIXELS)
    Image.fromarray(255 * mask).save(write("masks/a/Town.png", ""))
    found = tiles("--masks=masks", images="images")
    assert maps.iou(buildings_in(found.values()), BUILDINGS[:2]) > 0.96
    assert buildings_in([found[0, 0]])[0].equals(COURT) and found[0, 0].fields["corners"] <= 13
    tiles("--masks=masks", "--workers=2", images="images", out="two")
    assert files_in("two") == files_in("out")


def test_untidy_geometries_read_like_clean_ones():
    court, slanted = (json.loads(json.dumps(on_map(one)["coordinates"])) for one in BUILDINGS[:2])
    unclosed = [[[*point, 7.5] for point in ring[:-1]] for ring in court]
    bow = on_map(shapely.Polygon([(56, 20), (96, 36), (96, 20), (56, 36)]))
    untidy = [
        {"type": "multipolygon", "coordinates": [unclosed, [], slanted]},
        None,
        on_map(shapely.Point(5, 5)),
    ]
    collection("town.geojson", [*untidy, {"type": "GeometryCollection", "geometries": [bow]}], "EPSG:32616")
    wings = [shapely.Polygon([(x, 20), (76, 28), (x, 36)]) for x in (56, 96)]
    assert maps.iou(buildings_in(tiles().values()), [*BUILDINGS[:2], *wings]) > 0.999
    assert "features without an area" in causes()


def test_16_bits_are_stretched_alike_in_all_tiles_and_no_data_is_left_out():
    values = np.tile(np.linspace(1000, 1990, 100).astype(np.uint16), (150, 1))
    values[60:] = 0
    raster("town.tif", np.stack([values * 0, values], axis=-1), nodata=0)
    found = tiles("--bands=2")
    left, right = (found[at, 0].pictures([0])[0] for at in (0, 36))
    assert np.array_equal(left[:, 36:], right[:, :28]) and not left[60:].any()
    assert (
        left[0, 0].tolist() == [0] * 3 and right[0, -1].tolist() == [255] * 3 and 120 < left[0, 50, 0] < 136
    )
    assert shapely.total_bounds(buildings_in(found.values()))[3] == 60 and "tiles without data" in causes()


def test_empty_and_crowded_tiles_are_reported(caplog):
    huts = [shapely.box(x, y, x + 6, y + 6) for x in range(1, 60, 8) for y in range(1, 60, 8)]
    raster("town.tif", np.ones((64, 128), np.uint8))
    collection("town.geojson", [on_map(one) for one in [*huts, shapely.box(500, 0, 520, 20)]], UTM)
    assert [sample.fields["corners"] for _, sample in sorted(tiles("--overlap=0").items())] == [256, 0]
    assert "1 tiles have over 192 corners" in caplog.text and "1 outlines lie on no raster" in caplog.text
    assert len(tiles("--overlap=0", "--drop-empty", out="full")) == 1 and causes("full") == {
        "tiles without buildings"
    }


def test_validation_takes_whole_rasters():
    for name, pixels in {"a": PIXELS, "b": PIXELS // 2, "c": PIXELS // 3, "copy": PIXELS}.items():
        raster(f"images/{name}.tif", pixels)
    held = set()
    for seed in range(2):
        options = ["--outlines=town.geojson", "--tile=64", "--val=4", f"--seed={seed}", "--overwrite"]
        shard("pack", "rasters", "images", "out", *options)
        held.add(tuple(sorted(sample.fields["raster"] for sample in Dataset("out/val"))))
    assert held <= {("b",) * 4, ("c",) * 4, ("a",) * 4 + ("copy",) * 4}


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda: collection("town.geojson", [on_map(COURT)]), [], "not longitudes and latitudes; pass --crs"),
        (
            lambda: collection("town.geojson", [on_map(COURT)], "EPSG:32617"),
            [],
            "no outline lies on a raster",
        ),
        (lambda: collection("town.geojson", [], "crs.prj"), [], "not a known coordinate system"),
        (
            lambda: collection("town.geojson", [{"type": "Polygon", "coordinates": [[1, 2]]}]),
            [],
            "feature 1: its geometry",
        ),
        (lambda: write("town.geojson", "{}"), [], "has no 'features'"),
        (lambda: write("town.tif", Path("town.tif").read_bytes()[:9000]), [], "town.tif: not a readable"),
        (
            lambda: write(
                "town.tif", '<VRTDataset rasterXSize="9" rasterYSize="9"><VRTRasterBand/></VRTDataset>'
            ),
            [],
            "not a readable",
        ),
        (lambda: raster("town.tif", PIXELS, crs=None), [], "has no georeference"),
        (
            lambda: raster("mask.tif", PIXELS[:9]),
            ["--masks=mask.tif"],
            "mask.tif: is 100×9, but its raster is 100×80",
        ),
        (lambda: raster("masks/other.tif", PIXELS), ["--masks=masks"], "has no mask of that name"),
        (lambda: None, ["--roads=town.geojson"], "has no LineString features; did you mean --outlines"),
        (lambda: gis_file("a.shp", STREETS), ["--outlines=a.shp"], "did you mean --roads"),
        (lambda: write("a.gpkg", "<OGRVRTDataSource/>"), ["--roads=a.gpkg"], "a.gpkg: is not a GeoPackage"),
        (lambda: gis_file("a.shp", STREETS).with_suffix(".shx").unlink(), ["--roads=a.shp"], r"a\.shx"),
        (lambda: write("a.shp", gis_file("a.shp", STREETS).read_bytes()[:-30]), ["--roads=a.shp"], "a.shp: "),
        (
            lambda: write("a.gpkg", gis_file("a.gpkg", STREETS).read_bytes()[:9000]),
            ["--roads=a.gpkg"],
            "a.gpkg: ",
        ),
        (lambda: gis_file("a.gpkg", STREETS), ["--roads=a.gpkg", "--layer=b"], "has no layer 'b'"),
        (lambda: collection("b.geojson", []), ["--roads=b.geojson", "--crs=pixels"], "no file of lines has"),
        (lambda: None, ["--bands=4"], "from 1 to 3"),
        (lambda: None, ["--overlap=64"], "less than --tile"),
    ],
)
def test_bad_input_says_why(change, options, message):
    change()
    with pytest.raises(UserError, match=message):
        tiles(*options)


def test_real_masks_and_outlines_agree(shared):
    folder = shared / "data" / "buildings"
    photos = folder / "orthophotos"
    image, mask = (sorted((photos / kind).rglob("*.tif"))[0] for kind in ("images", "polygon_masks"))
    traced, drawn = (
        buildings_in(pack("rasters", image, option, out=option[2:7]))
        for option in (f"--masks={mask}", f"--outlines={photos / 'buildings.geojson'}")
    )
    assert maps.iou(traced, drawn) > 0.9

    image = folder / "spacenet" / "sample_geotiff.tif"
    dataset = pack("rasters", image, f"--outlines={folder / 'spacenet' / 'geotiff_labels.geojson'}")
    known = json.loads((folder / "spacenet" / "coco_sample_2.json").read_text())["annotations"]
    assert (
        maps.iou(
            buildings_in(dataset),
            [shapely.Polygon(np.reshape(one["segmentation"], (-1, 2))) for one in known],
        )
        > 0.95
    )
    with rasterio.open(image) as file:
        assert file.dtypes == ("uint16",) and dataset[0].pictures([0])[0].std() > 30
