"""Tables that are not a plain CSV with a header, and columns that go by other names."""

import base64
import bz2
import gzip
import io
import json
import lzma
import zipfile

import pyarrow as pa
import pytest
from PIL import Image

from data_tools.errors import UserError
from data_tools.reader import Dataset
from tests.support.datasets import by_id, encoded, pack, shard, video, write
from tests.support.helpers import picture

CAPTIONS = {"a.jpg": "a boat on a lake", "b c.jpg": "a kite, high in the sky"}
ROWS = [{"image": name, "caption": text} for name, text in CAPTIONS.items()]
CSV = b'image,caption\na.jpg,a boat on a lake\nb c.jpg,"a kite, high in the sky"\n'
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


@pytest.fixture(autouse=True)
def pictures(in_tmp_path):
    write("a.jpg", picture(0))
    write("b c.jpg", picture(1))


def table(content, *options, name="t.csv", out="out"):
    content = content if isinstance(content, str | bytes) else json.dumps(content, indent=2)
    return pack("table", write(name, content), *options, out=out)


def zipped(**members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


FORMS = {
    "list.json": ROWS,
    "utf16.json": json.dumps(ROWS).encode("utf-16"),
    "lines.json": LINES,
    "wrapped.json": {"version": 1, "tags": ["x"], "data": ROWS},
    "map.json": CAPTIONS,
    "objects.json": {name: {"caption": text} for name, text in CAPTIONS.items()},
    "pairs.json": list(CAPTIONS.items()),
    "columns.json": {"image": list(CAPTIONS), "caption": list(CAPTIONS.values())},
    "pandas.json": {"image": dict(enumerate(CAPTIONS)), "caption": dict(enumerate(CAPTIONS.values()))},
    "split.json": {"columns": ["image", "caption"], "index": [0, 1], "data": list(CAPTIONS.items())},
    "t.csv.gz": gzip.compress(CSV),
    "gzipped.csv": gzip.compress(CSV),
    "t.jsonl.bz2": bz2.compress(LINES.encode()),
    "t.json.xz": lzma.compress(json.dumps(ROWS).encode()),
    "t.csv.zst": pa.compress(CSV, "zstd", asbytes=True),
    "t.zip": zipped(table=CSV),
    "tabs.txt": "".join(f"{name}\t{text}\n" for name, text in CAPTIONS.items()),
    "spaces.txt": "".join(f"{name} {text}\n" for name, text in CAPTIONS.items()),
    "text.csv": CSV.replace(b"caption", b"Text"),
    "open_clip.tsv": "filepath\ttitle\n" + "".join(f"{name}\t{text}\n" for name, text in CAPTIONS.items()),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_captions(name):
    assert by_id(table(FORMS[name], name=name), "caption") == CAPTIONS


@pytest.mark.parametrize(
    ("content", "options", "labels"),
    [
        ("a.jpg 7\r\nb c.jpg  3\r\n", [], [7, 3]),
        ("a.jpg 7\nb c.jpg 3\n", ["--columns=image,label"], [7, 3]),
        ("image label\na.jpg 7\nb c.jpg 3\n", [], [7, 3]),
        ("# made today\nMy list\n\na.jpg,video\n\nb c.jpg,audio\n", [], [1, 0]),
        ('7;"a.jpg"\n3;"b c.jpg"\n', [], [7, 3]),
        ("a.jpg\nb c.jpg", [], [None, None]),
        ('["a.jpg", "b c.jpg"]', [], [None, None]),
    ],
)
def test_a_list_of_paths_and_labels(content, options, labels):
    assert by_id(table(content, *options, name="list.txt"), "label") == dict(
        zip(CAPTIONS, labels, strict=True)
    )


def test_other_columns_are_captions_only_where_there_is_none():
    assert by_id(table("image,title,text\na.jpg,no,yes\n"), "caption", "text") == {"a.jpg": ("yes", "yes")}
    assert by_id(table("image,text,caption\na.jpg,no,yes\n", out="own"), "caption") == {"a.jpg": "yes"}
    assert by_id(table("image,text\na.jpg,no\n", "--field=caption=", out="off"), "caption") == {"a.jpg": None}
    several = table([{"image": "a.jpg", "captions": ["one", "two"]}], name="t.json", out="several")
    assert [sample.fields for sample in several] == [
        {"id": "a.jpg", "caption": text} for text in ("one", "two")
    ]


def test_a_column_of_label_pictures_is_masks_and_not_classes():
    mask = encoded(Image.new("L", (40, 32), 1))
    write("m.png", mask)
    (sample,) = table("image,label\na.jpg,m.png\n")
    assert sample.read(sample.masks) == [mask] and "label" not in sample.fields


def test_base64_cells_are_pictures():
    text = base64.b64encode(picture(2)).decode()
    assert by_id(table(f"image\tcaption\n{text}\tx\ndata:image/jpeg;base64,{text}\ty\n")) == {
        "1": [picture(2)],
        "2": [picture(2)],
    }


def test_numbered_labels_take_their_names_from_the_class_column():
    assert table("image,label,class\na.jpg,1,ant\nb c.jpg,0,bee\n").manifest.attributes == {
        "classes": ["bee", "ant"]
    }


def test_tables_of_several_splits_become_several_datasets():
    write("t/train.csv", "image,class\na.jpg,ant\nb c.jpg,bee\n")
    write("t/val.csv", "image,class\nb c.jpg,Bee\n")
    write("t/test.csv", "image\na.jpg\n")
    shard("pack", "table", "t", "out", "--root=.")
    assert by_id(Dataset("out/val"), "label", "class") == {"b c.jpg": (1, "bee")}
    assert by_id(Dataset("out/test"), "label") == {"a.jpg": None}
    write("t/submission.csv", "image\na.jpg\n")
    with pytest.raises(UserError, match=r"submission.csv: is of no split"):
        shard("pack", "table", "t/*.csv", "again", "--root=.")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.txt", "a.jpg,a boat\nb c.jpg,fire truck\n", "not clear .* --columns image,label"),
        ("t.txt", "a.jpg 300 5\n", "not clear"),
        ("t.csv", "source,target\na.jpg,b c.jpg\n", "no header has a column of files"),
        ("t.csv", "image,text\na.jpg,one\nb c.jpg,\n", "row 3: has no caption"),
        (
            "t.csv",
            "image;label\na.jpg;0,5\nb c.jpg;1,5\n",
            "row 2: the label '0,5' may be one number or several",
        ),
        ("t.csv", "image,label\na.jpg,a\nb c.jpg,A\n", "'a' and 'A' differ only in letter case"),
        ("t.csv", "image,video\na.jpg,v.mp4\n", "row 2: has both 'image' and 'video'"),
        ("t.jsonl", LINES + '{"image": "a.jpg", "id": 3, "caption": NaN}', "row 3: has no caption"),
        ("t.csv.gz", gzip.compress(CSV)[:-12], "not a whole gzip file"),
        ("t.xlsx", zipped(**{"xl/workbook.xml": ""}), "save its sheet as CSV"),
        ("t.json", {"images": [], "annotations": []}, "use `pack coco`"),
        ("t.json", "// made today\n[]", "t.json: invalid JSON"),
        ("t.json", {"train": ROWS, "val": ROWS}, "expected one list of rows"),
        ("t.json", {"image": list(CAPTIONS), "caption": ["one"]}, "row 2: the column 'caption' is shorter"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_what_is_in_doubt_is_refused(name, content, message):
    write("v.mp4", video(2))
    with pytest.raises(UserError, match=message):
        table(content, name=name)


def test_a_list_of_classes_settles_their_case():
    content = "image,label\na.jpg,a\nb c.jpg,A\n"
    assert by_id(table(content, "--classes", write("two.txt", "a\nA\n")), "label") == {
        "a.jpg": 0,
        "b c.jpg": 1,
    }
    one = table(content, "--classes", write("one.txt", "b\nA\n"), out="one")
    assert by_id(one, "label", "class") == {"a.jpg": (1, "A"), "b c.jpg": (1, "A")}


def test_other_near_spellings_are_merged_or_pointed_out(caplog):
    names = ["red fox", "red\xa0fox", "\uff52ed fox", "red fox", "red fox."]
    dataset = table("id,image,class\n" + "".join(f"{at},a.jpg,{name}\n" for at, name in enumerate(names)))
    assert dataset.manifest.attributes == {"classes": ["red fox", "red fox."]}
    assert "'red fox.' and 'red fox' are taken to be different classes" in caplog.text
