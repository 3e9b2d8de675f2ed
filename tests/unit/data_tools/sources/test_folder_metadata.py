"""What a folder says about its pictures, besides their classes."""

import json

import pyarrow as pa
import pyarrow.parquet
import pytest
from PIL import Image

from data_tools.errors import UserError
from data_tools.reader import Dataset
from tests.support.datasets import by_id, encoded, pack, shard, write
from tests.support.helpers import picture

CAPTIONS = {"0.jpg": "a boat on a lake", "1.jpg": "a kite in the sky"}
ROWS = [{"file_name": name, "text": text} for name, text in CAPTIONS.items()]
CSV = "file_name,text\n" + "".join(f"{name},{text}\n" for name, text in CAPTIONS.items())
MASK = encoded(Image.new("L", (40, 32), 1))


def folder(*pictures, **files):
    for number, name in enumerate(pictures):
        write(f"in/{name}", picture(number))
    for name, content in files.items():
        write(f"in/{name}", content)
    return "in"


def parquet(rows):
    file = pa.BufferOutputStream()
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), file)
    return file.getvalue().to_pybytes()


@pytest.mark.parametrize(
    "files",
    [
        {"metadata.jsonl": "\n".join(map(json.dumps, ROWS))},
        {"Metadata.CSV": CSV},
        {"metadata.parquet": parquet(ROWS)},
        {"captions.txt": CSV.replace("file_name,text", "image,caption")},
        {"my export.json": json.dumps(CAPTIONS)},
        {"0.txt": CAPTIONS["0.jpg"], "1.jpg.caption": CAPTIONS["1.jpg"]},
        {
            "0.json": json.dumps({"text": CAPTIONS["0.jpg"]}),
            "1.json": json.dumps({"Text": CAPTIONS["1.jpg"]}),
        },
    ],
    ids=lambda files: next(iter(files)),
)
def test_captions_are_kept_under_defaults(files):
    dataset = pack("imagefolder", folder(*CAPTIONS, **files))
    assert by_id(dataset, "caption") == CAPTIONS and not dataset.manifest.skipped
    assert by_id(pack("imagefolder", "in", "--no-metadata", out="bare"), "caption") == dict.fromkeys(CAPTIONS)


@pytest.mark.parametrize("prefix", ["", "train/", "train/cat/"])
def test_a_table_at_any_level_joins_the_splits_and_classes(prefix):
    names = ["train/cat/0.jpg", "train/dog/0.jpg", "val/dog/0.jpg"]
    tables = {}
    for name in names:
        top = "".join(f"{part}/" for part in name.split("/")[: prefix.count("/")])
        tables.setdefault(f"{top}metadata.csv", ["file_name,text"]).append(f"{name.removeprefix(top)},{name}")
    shard(
        "pack",
        "imagefolder",
        folder(*names, **{name: "\n".join(rows) for name, rows in tables.items()}),
        "out",
    )
    assert by_id(Dataset("out/val"), "caption", "label", "class") == {"dog/0.jpg": (names[2], 1, "dog")}
    assert len(Dataset("out/train")) == 2


def test_a_picture_that_the_table_lacks_is_not_dropped():
    folder(*CAPTIONS, "2.jpg", **{"metadata.csv": CSV})
    with pytest.raises(UserError, match=r"2.jpg: has no caption; .* --optional caption"):
        pack("imagefolder", "in")
    assert by_id(pack("imagefolder", "in", "--optional=caption"), "caption") == CAPTIONS | {"2.jpg": None}


def test_the_other_files_of_a_row_are_no_samples_and_their_folders_no_classes():
    table = "image_file_name,mask_file_name,depth_file_name\nrgb/0.jpg,truth/0.png,far/0.jpg\n"
    (sample,) = dataset = pack(
        "imagefolder", folder("rgb/0.jpg", "far/0.jpg", **{"truth/0.png": MASK, "metadata.csv": table})
    )
    assert sample.read([*sample.frames, *sample.masks, sample.fields["depth"]]) == [
        picture(0),
        MASK,
        picture(1),
    ]
    assert not dataset.manifest.attributes


@pytest.mark.parametrize(
    ("image", "mask", "name"),
    [
        ("images/0.jpg", "masks/0.png", "0.jpg"),
        ("JPEGImages/0.jpg", "Annotations/0_mask.png", "0.jpg"),
        ("0.jpg", "0_mask.png", "0.jpg"),
        ("cat/images/0.jpg", "cat/masks/0.png", "cat/0.jpg"),
    ],
)
def test_masks_beside_the_pictures_are_masks(image, mask, name):
    (sample,) = pack("imagefolder", folder(image, **{mask: MASK}))
    assert (sample.fields["id"], sample.read(sample.masks)) == (name, [MASK])
    assert sample.fields.get("class") == ("cat" if "cat" in name else None)


def test_a_picture_is_known_by_its_content_and_boxes_are_no_caption():
    dataset = pack(
        "imagefolder", folder("0.jpg", "photo", "1.jpg?w=300", "1.jpg.part", **{"0.txt": "0 0.5 0.5 1 1"})
    )
    assert by_id(dataset, "caption") == dict.fromkeys(["0.jpg", "photo", "1.jpg?w=300"])
    assert dataset.manifest.skipped == {"not a picture or video": 2}


def test_folders_that_are_all_splits_are_no_classes():
    shard("pack", "imagefolder", folder("val2017/0.jpg", "test2017/0.jpg"), "out")
    assert by_id(Dataset("out/val2017"), "label") == {"0.jpg": None}


def test_a_class_has_one_label_in_any_letter_case():
    shard("pack", "imagefolder", folder("train/ant/0.jpg", "train/bee/0.jpg", "val/Bee/0.jpg"), "out")
    assert by_id(Dataset("out/val"), "label", "class") == {"Bee/0.jpg": (1, "bee")}


@pytest.mark.parametrize(
    ("pictures", "files", "message"),
    [
        (["cat/0.jpg", "1.jpg"], {}, "1.jpg: is not in a class's folder"),
        (["train/0.jpg", "val/0.jpg", "1.jpg"], {}, "1.jpg: is in none of the splits"),
        (["cat/0.jpg", "Cat/0.jpg"], {}, "'Cat' and 'cat' differ only in letter case"),
        (["0.jpg", "1.HEIC"], {}, "1.HEIC: this format cannot be read"),
        (["images/0.jpg"], {"masks/1.png": MASK}, "1.png: is a mask, and no picture has its name"),
        (["0.jpg"], {"metadata.csv": CSV}, r"metadata.csv, row 3.*1.jpg: No such file"),
        (["0.jpg"], {"metadata.csv": "name,text\n0.jpg,x\n"}, "--field media=COLUMN"),
        (["0.jpg"], {"metadata.csv": "file_name,text\n"}, "metadata.csv: has no rows"),
        (["0.jpg"], {"metadata.jsonl": ""}, "metadata.jsonl: has no rows"),
        (["0.jpg"], {"a.csv": CSV, "b.csv": CSV}, "both describe these pictures"),
        (["0.jpg"], {"c.json": '{"images": [{"file_name": "0.jpg"}], "annotations": []}'}, "use `pack coco`"),
    ],
)
def test_nothing_is_left_out_in_silence(pictures, files, message):
    with pytest.raises(UserError, match=message):
        pack("imagefolder", folder(*pictures, **files))
