import json

import numpy as np
import pytest
from PIL import Image

from data_tools.errors import UserError
from data_tools.sources.table import rows as table_rows
from tests.support.datasets import by_id, encoded, pack, video, write
from tests.support.helpers import picture

EXPECTED = {"007": ('say "hi", then; go', 0), "é": ("two", 1)}
CLEAN = 'id,image,caption,label\n007,img/a.jpg,"say ""hi"", then; go",cat\né,img/é.JPG,two,dog\n'


@pytest.fixture(autouse=True)
def pictures(in_tmp_path):
    write("img/a.jpg", picture(0))
    write("img/é.JPG", picture(1))


def table(content, *options, name="t.csv", out="out"):
    return pack("table", write(name, content), *options, out=out)


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r").rstrip(),
        CLEAN.encode("utf-16"),
        "\n" + CLEAN.replace("\n", "\n,,,\n \n"),
        "Video\nMy set, exported today\n\n"
        + CLEAN.replace("id,image,caption,label", "ID, Image ,Caption,LABEL"),
        'sep=;\nid;image;caption;label;\n007;img\\a.jpg;"say ""hi"", then; go";cat;\n'
        "é;img/e\u0301.jpg;two;dog;\n",
        'id\timage\tcaption\tlabel\n007\timg/a.jpg\tsay "hi", then; go\tcat\né\timg/é.JPG\ttwo\tdog\n',
        ",id,image,caption,label\n"
        + "".join(f"{at},{row}\n" for at, row in enumerate(CLEAN.splitlines()[1:])),
        CLEAN.replace("\né", "\nid,image,caption,label\né"),
        '\ufeff{"id": "007", "image": "img/a.jpg", "caption": "say \\"hi\\", then; go", "label": "cat"}'
        '\r\n\r\n{"ID": "é", "Image": "img/é.JPG", "caption": "two", "label": "dog"}',
    ],
    ids=[
        "clean",
        "bom-crlf",
        "cr",
        "utf-16",
        "blanks",
        "title",
        "excel",
        "tabs",
        "pandas",
        "joined",
        "jsonl",
    ],
)
def test_tables_as_people_save_them(saved):
    dataset = table(saved)
    assert by_id(dataset, "caption", "label") == EXPECTED
    assert by_id(dataset) == {"007": [picture(0)], "é": [picture(1)]}
    assert set(dataset.manifest.fields) == {"id", "caption", "label", "class"}


@pytest.mark.parametrize("caption_first", [False, True])
def test_quotes_span_lines_but_swallow_no_row(caption_first):
    cells = [
        ("img/a.jpg", '"Open', "1"),
        ("img/a.jpg", 'a 5 inch"', "2"),
        ("img/a.jpg", '"Hi" she said', "3"),
    ]
    cells += [("img/a.jpg", '"two\nlines"', "4")]
    rows = [
        (text, path, key) if caption_first else (path, text, key)
        for path, text, key in [("image", "caption", "id"), *cells]
    ]
    if caption_first:
        del rows[2]  # It would close the quote above in the way that a real second line does.
    found = by_id(table("".join("\t".join(row) + "\n" for row in rows)), "caption")
    assert found == {"1": '"Open', "3": '"Hi" she said', "4": "two\nlines"} | (
        {} if caption_first else {"2": 'a 5 inch"'}
    )


def test_rows_about_one_file_share_a_record():
    dataset = table(
        "file,text,speaker\nimg/a.jpg,one,x\nimg/é.JPG,two,y\nimg/a.jpg,three,x\n", "--field=caption=Text"
    )
    assert (dataset.manifest.records, len(dataset)) == (2, 3)
    assert sorted(
        tuple(sample.fields[name] for name in ("id", "caption", "speaker")) for sample in dataset
    ) == [
        ("img/a.jpg", "one", "x"),
        ("img/a.jpg", "three", "x"),
        ("img/é.JPG", "two", "y"),
    ]


def test_a_table_without_a_header_and_with_numbered_labels():
    dataset = table("a.jpg,14\né.JPG,3.0\n", "--columns=image,label", "--root=img")
    assert by_id(dataset, "label") == {"a.jpg": 14, "é.JPG": 3} and not dataset.manifest.attributes


def test_one_mistyped_number_does_not_turn_labels_into_names():
    with pytest.raises(UserError, match="row 4: the label '1O' is not a number"):
        table("id,image,label\n1,img/a.jpg,2\n2,img/a.jpg,10\n3,img/a.jpg,1O\n")


def test_the_instances_of_each_sample_follow_a_resize():
    rows = [{"image": "img/a.jpg", "instances": found} for found in ([{"bbox": [2, 4, 6, 8]}], [1, 2])]
    dataset = table("\n".join(map(json.dumps, rows)), "--resize=16")
    assert [sample.fields["instances"] for sample in dataset] == [[{"bbox": [1, 2, 3, 4]}], [1, 2]]


def test_class_names_that_look_alike(caplog):
    dataset = table(
        "id,image,class,caption,\n1,img/a.jpg,été,,x\n2,img/a.jpg,e\u0301té,,\n3,img/a.jpg,Été,,\n"
    )
    assert by_id(dataset, "label", "column 5") == {"1": (0, "x"), "2": (0, None), "3": (0, None)}
    assert dataset.manifest.attributes == {"classes": ["été"]}
    assert "'été' and 'Été' are taken to be one class" in caplog.text


def test_clips_come_from_folders_lists_and_videos():
    for number in (1, 2, 10):
        write(f"clip/f{number}.jpg", picture(number))
        write(f"masks/f{number}.png", encoded(Image.new("L", (40, 32), number)))
    write("clip/.hidden.jpg", "junk")
    write("v.mp4", video())
    rows = [
        {"id": 1, "frames": "clip", "mask": "masks", "score": 0.5},
        {"id": 2.0, "frames": ["img/é.JPG", "img/a.jpg"]},
        {"id": "3", "video": "v.mp4"},
    ]
    dataset = table("\n".join(map(json.dumps, rows)), "--no-shuffle", name="t.jsonl")
    assert by_id(dataset) == {
        "1": [picture(1), picture(2), picture(10)],
        "2": [picture(1), picture(0)],
        "3": [],
    }
    assert [sample.frame_count for sample in dataset] == [3, 2, 24] and dataset[0].fields["score"] == 0.5
    assert dataset[0].read(dataset[0].masks)[2] == encoded(Image.new("L", (40, 32), 10))


def test_masks_keep_their_values_when_resized():
    mask = Image.fromarray(np.kron([[0, 1], [255, 2]], np.ones((16, 20))).astype(np.uint8))
    mask.putpalette([9, 8, 7] * 256)
    write("m.png", encoded(mask))
    (sample,) = table("image,mask\nimg/a.jpg,m.png\n", "--resize=16")
    resized = Image.open(write("small.png", *sample.read(sample.masks)))
    assert resized.mode == "P" and resized.getpalette()[:3] == [9, 8, 7]
    assert np.array_equal(resized, np.asarray(mask)[::2, ::2]) and sample.pictures([0])[0].shape == (
        16,
        20,
        3,
    )


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("3,img/gone.jpg,x,cat", r"img/gone.jpg: No such file"),
        ("3,img/a.jpg,,cat", "has no caption; if some rows have none, pass --optional caption"),
        ("3,,x,cat", "names no file"),
        ("007,img/é.JPG,x,cat", r"the id is already used by t.csv, row 2"),
        ("é,img/é.JPG,two,dog", "the id 'é' is already used by row 3"),
        ("3,img/a.jpg,one, two,cat", "has 5 cells for 4 columns"),
        ("3,http://localhost/a.jpg,x,cat", "URLs are not downloaded"),
        ("3,t.csv,x,cat", "t.csv: not a JPEG"),
        ("3,a\0b,x,cat", "null"),
    ],
)
def test_a_bad_row_is_named_and_may_be_skipped(row, message):
    with pytest.raises(UserError, match=f"t.csv, row 4.*{message}"):
        table(f"{CLEAN}{row}\n")
    dataset = table(f"{CLEAN}{row}\n", "--skip-bad=1")
    assert by_id(dataset, "caption", "label") == EXPECTED and dataset.manifest.skipped == {"bad row": 1}


def test_optional_fields_may_be_missing():
    assert by_id(table(f"{CLEAN}3,img/a.jpg,,cat\n", "--optional=caption"), "caption")["3"] is None


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", [], "is empty"),
        ("a,b\n1,2\n", [], "no header has a column of files"),
        ("image,Image\n", [], "two columns are named 'image'"),
        (CLEAN, ["--field=caption=text"], "has no column 'text'"),
        (CLEAN, ["--field=caption"], "expected NAME=SOURCE"),
        (CLEAN.encode("latin-1"), [], "not UTF-8"),
        ('{"image": "img/a.jpg"\n', [], "row 1: invalid JSON"),
        ('{"image": "img/a.jpg", "x": ' + "[" * 40 + "]" * 40 + "}", [], "row 1: nested more than 32"),
        ("image\n" + "x" * 2000, [], "row 2: over the .* limit"),
        ("image,mask\nimg/a.jpg,img\n", [], "é.JPG: no frame has this mask's name"),
    ],
)
def test_mistakes_name_their_place(monkeypatch, content, options, message):
    monkeypatch.setattr(table_rows, "MAX_FIELD_BYTES", 1000)
    with pytest.raises(UserError, match=message):
        table(content, *options)
