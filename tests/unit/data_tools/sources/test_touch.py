"""Touch layouts, built from their descriptions."""

import json
import os
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch

from data_tools.errors import UserError
from data_tools.media import pictures
from data_tools.reader import Dataset
from data_tools.util.sensors import sensor_name
from tests.support.datasets import by_id, pack, shard, video, write
from tests.support.helpers import picture


def files(*names):
    """Each picture is different, so its bytes say which file it was."""
    for name in names:
        write(name, picture(list(name.encode()), kind="PNG" if name.endswith("png") else "JPEG"))


def token_file(name, word):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    ids = torch.tensor([[49406, word, 49407, *[49407] * 74]])
    torch.save((ids[0], (torch.arange(77) < 3).long()), name)


def samples_of(dataset, kind):
    """By its last frame's file: all its frames' files, its photo's, and its text."""
    names = {path.read_bytes(): str(path) for path in Path().rglob("*") if path.suffix in (".jpg", ".png")}
    found = {}
    for sample in dataset.samples(dataset.groups.get(kind, ())):
        frames = [names[payload] for payload in sample.read(sample.frames)]
        text = sample.fields["tokens"][1] if "tokens" in sample.fields else sample.fields.get("caption")
        found[frames[-1]] = (frames, sample.photo and names[sample.read([sample.photo])[0]], text)
    return found


# For frame n: the index file, its row, the touch frame, the photo, the token file and the sensor.
PUBLISHED = [
    (
        "contact_text_tag_notest.csv",
        "a,{n},{n},0",
        "a/gelsight_frame/{n:010}.jpg",
        "a/video_frame/{n:010}.jpg",
        "tag_{n}",
        0,
    ),
    (
        "contact_text_tag_notest.csv",
        "a,{n},{n},1",
        "a/gelsight_frame/{n:010}.jpg",
        "a/video_frame/{n:010}.jpg",
        None,
        0,
    ),
    ("label.txt", "a/{n:010}.jpg,-1", "a/gelsight_frame/{n:010}.jpg", None, None, 0),
    (
        "contact_text_obj.csv",
        "1/t/gelsight/{n}.png,1/v/{n}.png,{n}",
        "1/t/gelsight/{n}.png",
        "1/v/{n}.png",
        "obj_{n}",
        2,
    ),
    ("contact_obj.csv", "1/t/gelsight/{n}.png", "1/t/gelsight/{n}.png", None, None, 2),
    (
        "contact_visgel.csv",
        "s/rec_7/frame{n:04}.jpg",
        "images/touch/s/rec_7/frame{n:04}.jpg",
        "images/vision/s/rec_7/frame{n:04}.jpg",
        None,
        0,
    ),
    ("contact_yuan.csv", "c2/gelsight_frame/{n:04}.png", "c2/gelsight_frame/{n:04}.png", None, None, 0),
    (
        "contact_text_tvl.csv",
        "data1/0/tactile/{n}-0.5.jpg,{n}",
        "data1/0/tactile/{n}-0.5.jpg",
        "data1/0/vision/{n}-0.5.jpg",
        "tvl_{n}",
        1,
    ),
    (
        "contact_text_octopi.csv",
        "processed/a/{n:010}.jpg,{n}",
        "processed/a/{n:010}.jpg",
        None,
        "octopi_{n}",
        3,
    ),
    ("contact_octopi.csv", "processed/a/{n:010}.jpg", "processed/a/{n:010}.jpg", None, None, 3),
]


@pytest.mark.parametrize(("index", "row", "touch", "photo", "text", "sensor"), PUBLISHED)
def test_published_indexes(index, row, touch, photo, text, sensor):
    """Frames 1 to 12 are there, so 1 could pass for 10. Clips reach back to frames that are not listed."""
    touch, photo, listed = f"d/{touch}", photo and f"d/{photo}", [11, 2, 4, 12]
    files(*(name.format(n=n) for name in filter(None, (touch, photo)) for n in range(1, 13)))
    for n in listed:
        token_file(f"text/{(text or 'tag_{n}').format(n=n)}.pt", 100 + n)
    dataset = pack(
        "touch", write(f"d/{index}", "\ufeff" + "".join(f"{row.format(n=n)}\r\n\r\n" for n in listed))
    )
    for kind, length in (("stills", 1), ("clips", 4)):
        assert samples_of(dataset, kind) == {
            touch.format(n=n): (
                [touch.format(n=at) for at in range(n + 1 - length, n + 1)],
                photo and photo.format(n=n),
                text and 100 + n,
            )
            for n in listed
            if n >= length
        }
    assert dataset.manifest.attributes["sensors"] == [sensor_name(sensor)] and not dataset.manifest.skipped


def test_tvl_contact_lists_go_into_one_dataset():
    for part in ("data1", "data2"):
        files(*(f"{part}/0/tactile/{n}-0.{n}.jpg" for n in range(4)), f"{part}/0/vision/3-0.3.jpg")
        write(f"{part}/contact.json", json.dumps({"tactile": ["0/tactile/3-0.3.jpg"]}))
    shard("pack", "touch", "data1/contact.json", "data2/contact.json", "out")
    assert by_id(Dataset("out"), "item") == {f"data{n}/0/tactile/3-0.3.jpg": f"data{n}/0" for n in (1, 2)}
    assert Dataset("out").manifest.groups == {"clips": 2, "stills": 2}


def test_ssvtp_has_no_clips_and_may_lack_photos_and_texts():
    files(*(f"d/images_tac/image_{n}_tac.jpg" for n in range(5)), "d/images_rgb/image_4_rgb.jpg")
    token_file("elsewhere/ssvtp_4.pt", 7)
    write("elsewhere/ssvtp_3.txt", "soft and smooth\n")
    dataset = pack("touch", "d", "--texts", "elsewhere")
    rest = [values[1:] for _, values in sorted(samples_of(dataset, "stills").items())]
    assert rest == [(None, None)] * 3 + [(None, "soft and smooth"), ("d/images_rgb/image_4_rgb.jpg", 7)]
    assert dataset.manifest.groups == {"stills": 5}
    assert dataset.manifest.skipped == {"photo that is not there": 4, "caption that is not there": 3}


def test_ycb_slide_clips_take_every_third_frame():
    name = "d/mug/dataset_1/frames/frame_{:07}.jpg".format
    files(*map(name, range(12)))
    clips = samples_of(pack("touch", "d"), "clips")
    assert clips == {name(n): ([name(at) for at in range(n - 9, n + 1, 3)], None, None) for n in (9, 10, 11)}


def test_tacquad_pairs_photos_by_time_and_keeps_clips_inside_a_contact():
    for item in ("cup", "pen"):
        for sensor in ("gelsight", "digit", "duragel"):
            files(*(f"data_outdoor/{item}/{sensor}/{n}.png" for n in range(8)))
            files(*(f"data_outdoor/{item}/img_{sensor}/{n}.png" for n in range(3)))
    token_file("text_tacquad/tacquad_outdoor_0.pt", 50)
    token_file("text_tacquad/tacquad_outdoor_1.pt", 51)
    dataset = pack("touch", write("contact_outdoor.csv", "cup,2,6,0,1,7,7\npen,4,7,3,3,,\n"))
    assert {name: rest[1:] for name, rest in samples_of(dataset, "clips").items()} == {
        "data_outdoor/cup/gelsight/5.png": ("data_outdoor/cup/img_gelsight/1.png", 50),
        "data_outdoor/cup/gelsight/6.png": ("data_outdoor/cup/img_gelsight/2.png", 50),
        "data_outdoor/pen/gelsight/7.png": ("data_outdoor/pen/img_gelsight/2.png", 51),
    }
    assert len(dataset.groups["stills"]) == 13
    assert dataset.manifest.attributes["sensors"] == ["digit", "duragel", "gelsight-mini"]
    with pytest.raises(UserError, match=r"row 1: .*cup/digit has no frame 8"):
        pack("touch", write("contact_outdoor.csv", "cup,2,6,0,99999999999,7,7\n"), out="again")
    with pytest.raises(UserError, match="row 1: has no contact frames"):
        pack("touch", write("contact_outdoor.csv", "Outdoor,,,,,,\ncup,2,6,0,1,7,7\n"), out="again")
    damaged = write("contact_outdoor.csv", "cup," + "1," * 20 + "1\npen,4,7,3,3,,\n")
    assert {
        text
        for *_, text in samples_of(pack("touch", damaged, "--skip-bad", 1, out="again"), "stills").values()
    } == {51}


class Trap:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    "listing", [list, np.array, lambda names: list(np.array(names)), lambda names: np.array(names, object)]
)
def test_feel_has_both_fingers_and_its_own_splits(listing):
    files(*(f"{item}/touch_during/3_{finger}.png" for item in ("can", "ball") for finger in "AB"))
    np.save("split_3.npy", {"train": listing(["can", "bottle"]), "test": listing(["ball"])})
    shard("pack", "touch", write("feel.csv", "can,3,1\nball,3,False\n"), "out")
    assert by_id(Dataset("out/test"), "label", "fingers") == {"ball/touch_during/3": (0, 2)}
    ((frames, *_),) = samples_of(Dataset("out/train"), "clips").values()
    assert frames == ["can/touch_during/3_A.png", "can/touch_during/3_B.png"]


def test_no_pickle_is_run():
    files("can/touch_during/3_A.png")
    np.save("split_3.npy", {"train": Trap()})
    with pytest.raises(UserError, match=r"split_3\.npy: expected a dictionary"):
        pack("touch", write("feel.csv", "can,3,1\n"))
    torch.save((Trap(), Trap()), "a.pt")
    with pytest.raises(UserError, match=r"a\.pt: not a PyTorch file with a pair"):
        pack("touch", write("t.csv", "touch,sensor,item,caption\ncan/touch_during/3_A.png,digit,can,a.pt\n"))
    assert not Path("ran").exists()


@pytest.mark.parametrize(("version", "item"), [(1, 100), (2, 101)])
def test_objectfolder_versions(version, item):
    files(*(f"{number}/{n}.png" for number in (100, 101) for n in (0, 1)))
    write("label.json", json.dumps({"100": 4, "101": 6}))
    splits = {"train": [[100, 0], ["101", "0"]], "val": [[100, 1], [101, 1]]}
    shard(
        "pack", "touch", write("split.json", json.dumps(splits)), "out", "--layout", f"objectfolder-{version}"
    )
    assert by_id(Dataset("out/val"), "label", "sensor") == {f"{item}/1.png": (2 + 2 * version, "universal")}


def test_a_labs_table_takes_folders_videos_and_single_frames():
    files(
        *(f"cup/{n}.jpg" for n in range(8, 14)),
        "seen/0.jpg",
        "seen/1.jpg",
        *(f"{name}.png" for name in "abcde"),
    )
    write("pen.mp4", video(5))
    token_file("pen.pt", 9)
    rows = ["cup;Our Gel;cup;seen;hard, smooth;;metal", "pen.mp4;GelSight_Mini;pen;;pen.pt;;plastic"]
    rows += [f"{name}.png;1;mat;;;take 1;cloth" for name in "abcd"] + ["e.png;DIGIT;mat;e.png;;;cloth"]
    dataset = pack(
        "touch", write("lab.csv", "\n".join(["Touch;Sensor;Item;Photo;Caption;Recording;Class", *rows]))
    )
    assert dataset.manifest.groups == {"clips": 3 + 2 + 1, "stills": 6 + 5 + 5}
    assert dataset.manifest.attributes == {
        "sensors": ["digit", "gelsight-mini", "our-gel"],
        "classes": ["cloth", "metal", "plastic"],
    }
    assert by_id(dataset, "tokens", "label")["pen.mp4#4"] == ([49406, 9, 49407], 2)

    shard("subset", "out", "pictures", "--where", "item != pen")
    assert Dataset("pictures").is_tagged and Dataset("pictures").manifest.records == 3
    clips, stills = (samples_of(Dataset("pictures"), kind) for kind in ("clips", "stills"))
    assert clips["d.png"] == (["a.png", "b.png", "c.png", "d.png"], None, None) and "e.png" not in clips
    assert clips["cup/11.jpg"] == ([f"cup/{n}.jpg" for n in range(8, 12)], "seen/1.jpg", "hard, smooth")
    assert (stills["cup/10.jpg"][1], stills["e.png"][1]) == ("seen/0.jpg", "e.png")


def test_clips_share_their_frames_and_the_other_commands_read_them():
    files(*(f"{item}/{n}.jpg" for item in "ab" for n in range(64)), "a.jpg", "b.jpg")
    table = write("lab.csv", "touch,sensor,item,photo\na,digit,a,a.jpg\nb,digit,b,b.jpg\n")
    shard("pack", "touch", table, "out", "--val", 0.5, "--resize", 16)
    dataset = Dataset("out/val")
    assert (
        dataset.manifest.groups == {"clips": 61, "stills": 64}
        and len(set(by_id(dataset, "item").values())) == 1
    )
    with tarfile.open("out/val/shard-000000.tar") as tar:
        assert sum(".frame" in name for name in tar.getnames()) == 64 + 3 * 3
    assert {pictures.header(payload).size for payload in dataset[0].read(dataset[0].members[1:])} == {
        (20, 16)
    }
    assert "all 125 samples" in shard("verify", "out/val", "--decode")
    shard("preview", "out/val", "page.html", "--samples", 3)
    shard("unpack", "out/val", "files")
    assert Path("page.html").read_text().count('alt="photo"') == 3
    assert len(Path("files/metadata.jsonl").read_text().splitlines()) == 125


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("a.jpg,,cup,", "has no sensor"),
        ("gone.jpg,digit,cup,", "gone.jpg: No such file"),
        ("b.jpg,digit,cup,gone.jpg", "gone.jpg: No such file"),
        ("a.jpg,digit,cup,", "already listed by lab.csv, row 2"),
    ],
)
def test_a_bad_row_is_named_and_can_be_skipped(row, cause):
    files("a.jpg", "b.jpg")
    table = write("lab.csv", f"touch,sensor,item,photo\na.jpg,digit,cup,\n{row}\n")
    with pytest.raises(UserError, match=rf"lab\.csv, row 3: .*{cause}"):
        pack("touch", table)
    assert len(pack("touch", table, "--skip-bad", 1)) == 1


def test_columns_take_other_names():
    files("a.jpg")
    table = write("lab.csv", "img,sensor,thing,kind\na.jpg,digit,cup,metal\n")
    names = ["--field=touch=img", "--field=item=Thing"]
    assert by_id(pack("touch", table, *names, "--field=class=kind"), "item", "class") == {
        "a.jpg": ("cup", "metal")
    }
    with pytest.raises(UserError, match="has no column 'rgb', which --field names"):
        pack("touch", table, *names, "--field=photo=rgb", out="again")


def test_real_touch_and_go_lists(shared):
    index = shared / "data" / "touch" / "indexes" / "touch-and-go-train.txt"
    rows = [line.split(",") for line in index.read_text().split()]
    files(*(name.replace("/", "/gelsight_frame/") for name, _ in rows))
    labels = by_id(pack("touch", index, "--root", "."), "label")
    assert labels == {
        name.replace("/", "/gelsight_frame/"): None if label == "-1" else int(label) for name, label in rows
    }
