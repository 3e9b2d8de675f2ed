"""--val keeps records that share a picture or a video in one split."""

import base64
import json

import pytest

from data_tools.errors import UserError
from data_tools.reader import Dataset
from tests.support.datasets import shard, tar_of, video, write
from tests.support.helpers import picture

# Each of ten pictures comes three times.
PICTURES = [picture(at % 10) for at in range(30)]


def table():
    write("t.csv", "id,Image,caption\n" + "".join(f"{at},in/{at % 10}.jpg,text {at}\n" for at in range(30)))
    return "t.csv"


def coco():
    images = [{"id": at, "file_name": f"in/{at % 10}.jpg"} for at in range(30)]
    return write("c.json", json.dumps({"images": images, "annotations": []}))


def tsv():
    return write(
        "x.tsv", b"".join(b"%d\t%s\n" % (at, base64.b64encode(one)) for at, one in enumerate(PICTURES))
    )


def touch():
    rows = "".join(f"in/{at}.jpg,digit,item {at}\n" for at in range(30))
    return write("lab.csv", "touch,sensor,item\n" + rows)


SOURCES = {
    "table": table,
    "imagefolder": lambda: "in",
    "coco": coco,
    "tsv": tsv,
    "touch": touch,
    "webdataset": lambda: tar_of("0.tar", {f"{at}.jpg": one for at, one in enumerate(PICTURES)}),
}


@pytest.fixture(autouse=True)
def pictures(in_tmp_path):
    for at, payload in enumerate(PICTURES):
        write(f"in/{at}.jpg", payload)


def split(layout, source, *options):
    """The size of val, after checking that it shares no picture or video with train."""
    shard("pack", layout, source, "out", "--overwrite", *options)
    train, val = (Dataset(f"out/{name}") for name in ("train", "val"))
    trained, held = ({part for one in data for part in one.read(one.roles.media)} for data in (train, val))
    assert not trained & held
    return len(val)


@pytest.mark.parametrize("layout", SOURCES)
@pytest.mark.parametrize("options", [[], ["--group-by=image"]])
def test_a_picture_stays_in_one_split(layout, options):
    assert split(layout, SOURCES[layout](), "--val=0.3", *options) == 9


def test_so_does_a_video_and_its_column_can_be_named():
    for at in range(4):
        write(f"in/{at}.mp4", video(frames=3 + at))
    write("t.csv", "id,clip,start\n" + "".join(f"{at},in/{at % 4}.mp4,{at}\n" for at in range(20)))
    assert split("table", "t.csv", "--field=media=clip", "--group-by=Clip", "--val=0.25") == 5


@pytest.mark.parametrize("seed", range(3))
def test_overlapping_clips_and_groups_are_followed_through_any_chain(seed):
    for at in range(60):
        write(f"in/{at}.jpg", picture(at))
    # Three chains of 19 clips, and the first two are of one scene at one point.
    rows = [
        {"frames": [f"in/{at}.jpg", f"in/{at + 1}.jpg"], "scene": 0 if at in (7, 31) else at + 1}
        for at in range(59)
        if at % 20 < 19
    ]
    write("t.jsonl", "\n".join(map(json.dumps, rows)))
    assert split("table", "t.jsonl", "--val=0.2", "--group-by=scene", f"--seed={seed}") == 19


def test_every_row_of_a_record_counts_for_its_groups():
    rows = [f"in/{at}.jpg,author {(at + step) % 5 + at // 5 * 5}\n" for at in range(10) for step in (0, 1)]
    write("t.csv", "image,author\n" + "".join(rows))
    assert split("table", "t.csv", "--val=0.2", "--group-by=author") == 10


def test_one_picture_cannot_be_split():
    write("t.csv", "id,image\n1,in/0.jpg\n2,in/10.jpg\n")
    with pytest.raises(UserError, match="tied together by pictures that they share"):
        split("table", "t.csv", "--val=0.5")
