import copy
import io
import json

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_masks

from data_tools.errors import UserError
from data_tools.media import rle
from tests.support.datasets import as_stored, by_id, encoded, pack, write
from tests.support.helpers import picture

RING = [2, 3, 12, 3, 12, 9, 2, 9]
COCO = {
    "annotations": [
        {"id": 2**40, "image_id": "1", "category_id": 90, "segmentation": [RING], "bbox": [2, 3, 10, 6]},
        {"id": 2, "image_id": 1.0, "category_id": "7", "segmentation": RING, "bbox": [0, 0, 1, 1]},
    ],
    "images": [{"id": at, "file_name": f"{at}.jpg", "width": 40, "height": 32} for at in (1, 2)],
    "categories": [{"id": 90, "name": "brush"}, {"id": 7, "name": 1.0}],
}


@pytest.fixture(autouse=True)
def pictures(in_tmp_path):
    for at in (1, 2):
        write(f"val/{at}.jpg", picture(at))


def coco(content, *options, out="out"):
    text = content if isinstance(content, str) else json.dumps(content)
    return pack("coco", write("annotations/instances_val.json", text), *options, out=out)


def test_instances_join_their_images_whatever_the_type_of_their_ids(caplog):
    dataset = coco("\ufeff" + json.dumps(COCO, indent=1).replace("\n", "\r\n"))
    found = by_id(dataset, "instances")
    assert found["2"] == [] and by_id(dataset) == {"1": [picture(1)], "2": [picture(2)]}
    assert [(one["id"], one["category"], one["label"]) for one in found["1"]] == [
        (2**40, "brush", 1),
        (2, "1", 0),
    ]
    assert [one["category_id"] for one in found["1"]] == [90, 7]
    assert [(one["segmentation"], one["bbox"]) for one in found["1"]] == [([RING], [2, 3, 10, 6])] * 2
    assert (
        dataset.manifest.attributes == {"classes": ["1", "brush"]} and "1 boxes did not hold" in caplog.text
    )


def test_captions_come_from_a_second_file(caplog):
    said = [{"image_id": 1, "caption": text} for text in (" one\n", "two")]
    write("annotations/captions_val.json", json.dumps({"images": COCO["images"], "annotations": said}))
    first = coco(COCO, "--captions=annotations/captions_val.json")
    assert by_id(first, "caption") == {"1": "one", "2": None} and "images row 2" in caplog.text
    every = pack("coco", ".", "--all-captions", out="all")
    assert sorted(str(sample.fields.get("caption")) for sample in every) == ["None", "one", "two"]
    assert every.manifest.records == 2 and len(by_id(every, "instances")["1"]) == 2


def labelled(orientation, drawn_on, size):
    """A picture with one white box, and that box in every form, as seen upright or as stored."""
    upright = Image.new("L", size)
    upright.paste(255, (4, 8, 20, 16))
    stored = as_stored(upright, orientation)
    write("val/1.jpg", encoded(stored, "JPEG", orientation, quality=100))
    seen = stored if drawn_on == "stored" else upright
    left, top, right, bottom = seen.getbbox()
    compressed = coco_masks.encode(np.asfortranarray(np.asarray(seen) // 255))
    outlines = [
        [[left, top, right, top, right, bottom, left, bottom]],
        {**compressed, "counts": compressed["counts"].decode()},
        rle.encode(np.asarray(seen) > 0),
    ]
    common = {"image_id": 1, "bbox": [left, top, right - left, bottom - top], "area": 128}
    common["keypoints"] = [(left + right) / 2, (top + bottom) / 2, 2, 0, 0, 0]
    write("mask.png", encoded(seen))
    return {
        "images": [{"id": 1, "file_name": "1.jpg", "width": seen.width, "height": seen.height}],
        "annotations": [{**common, "segmentation": outline} for outline in outlines],
    }


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("drawn_on", ["upright", "stored"])
@pytest.mark.parametrize(("size", "scale"), [((48, 32), 1), ((48, 32), 2), ((32, 32), 1)])
def test_labels_stay_on_their_pixels_through_rotation_and_resizing(orientation, drawn_on, size, scale):
    sizes_tell = orientation >= 5 and size[0] != size[1]
    options = [f"--resize={32 // scale}", *[f"--drawn-on={drawn_on}"] * (not sizes_tell)]
    if orientation > 1 and not sizes_tell:
        with pytest.raises(UserError, match=r"images row 1.*pass --drawn-on"):
            coco(labelled(orientation, drawn_on, size), "--skip-bad=9")
    (sample,) = coco(labelled(orientation, drawn_on, size), *options)
    white = sample.pictures([0])[0][..., 0] > 127
    assert Image.fromarray(white).getbbox() == tuple(edge // scale for edge in (4, 8, 20, 16))
    assert white.shape == (sample.fields["height"], sample.fields["width"])
    for instance in sample.fields["instances"]:
        outline = instance["segmentation"]
        if isinstance(outline, list):
            outline = coco_masks.frPyObjects(outline, *white.shape)[0]
            outline["counts"] = outline["counts"].decode()
        assert np.array_equal(rle.decode(outline), white)
        assert (
            instance["bbox"] == [value / scale for value in (4, 8, 16, 8)] and instance["area"] == white.sum()
        )
        assert instance["keypoints"] == [12 / scale, 12 / scale, 2, 0, 0, 0]

    (sample,) = pack("table", write("t.csv", "image,mask\nval/1.jpg,mask.png"), *options, out="masks")
    assert np.array_equal(np.asarray(Image.open(io.BytesIO(*sample.read(sample.masks)))) > 0, white)


@pytest.mark.parametrize(
    ("section", "change", "message"),
    [
        ("images", {"file_name": "gone.jpg"}, r"images row 1: .*gone.jpg: No such file"),
        ("images", {"width": 80}, r"images row 1: labelled at 80×32, but the picture is 40×32"),
        ("annotations", {"image_id": 9}, r"annotations row 1: no image has the id 9"),
        ("annotations", {"category_id": 9}, r"annotations row 1: no category has the id 9"),
        ("annotations", {"segmentation": [[1, 2, 3]]}, r"annotations row 1: a polygon must be"),
        ("annotations", {"segmentation": "<b>"}, r"annotations row 1: a polygon must be"),
        ("annotations", {"bbox": [1, None, 3, 4]}, r"annotations row 1: 'bbox' must be"),
        (
            "annotations",
            {"segmentation": {"size": [32, 40], "counts": [5]}},
            r"annotations row 1: an RLE's runs",
        ),
        (
            "annotations",
            {"segmentation": {"size": [2, 2], "counts": [4]}},
            r"images row 1: its size and those of",
        ),
    ],
)
def test_a_bad_row_is_named_and_may_be_skipped(section, change, message):
    content = copy.deepcopy(COCO)
    content[section][0].update(change)
    with pytest.raises(UserError, match=f"instances_val.json, {message}"):
        coco(content)
    assert "2" in by_id(coco(content, "--skip-bad=1"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            {**COCO, "images": [*COCO["images"], {"id": "1", "file_name": "2.jpg"}]},
            "row 3: the id '1' is already used",
        ),
        ({"annotations": []}, "not a COCO file"),
        ({"images": [{"id": 1, "file_name": "gone.jpg"}]}, "name their folder with --images"),
        (json.dumps(COCO)[:-40], "line 1: invalid JSON"),
        ('{"images": [' + "[" * 100_000, "nested more than 32 levels"),
    ],
)
def test_mistakes_name_their_place(content, message):
    with pytest.raises(UserError, match=message):
        coco(content)


def test_a_long_entry_is_refused_but_not_a_long_file(monkeypatch):
    monkeypatch.setattr("data_tools.util.json_stream.MAX_ENTRY_LENGTH", 1 << 20)
    assert len(coco({**COCO, "licenses": ["x" * 100_000] * 20})) == 2
    with pytest.raises(UserError, match="line 1: an entry is over the 1 MiB limit"):
        coco({**COCO, "licenses": ["x" * 5_000_000]}, "--overwrite")


def test_categories_that_differ_in_letter_case_are_one_class():
    write("a.jpg", picture(0))
    content = {
        "images": [{"id": 1, "file_name": "a.jpg"}],
        "annotations": [{"image_id": 1, "category_id": number} for number in (1, 2, 3)],
        "categories": [{"id": 1, "name": "Cat"}, {"id": 2, "name": "dog"}, {"id": 3, "name": "cat"}],
    }
    dataset = pack("coco", write("c.json", json.dumps(content)))
    assert dataset.manifest.attributes == {"classes": ["dog", "cat"]}
    assert [instance["label"] for instance in dataset[0].fields["instances"]] == [1, 0, 1]
    apart = pack("coco", "c.json", "--classes", write("names.txt", "Cat\ncat\ndog\n"), out="apart")
    assert [instance["label"] for instance in apart[0].fields["instances"]] == [0, 2, 1]
