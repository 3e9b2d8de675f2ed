import json
import os
import shutil
import subprocess
from collections import Counter
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from data_tools.errors import UserError
from data_tools.inspect.verify import problems
from data_tools.media import rle
from data_tools.reader import Dataset
from data_tools.shards.record import Record
from tests.support.datasets import by_id, encoded, files_in, pack, shard, tar_of, video, write
from tests.support.helpers import dataset_of, flip_byte, picture, record

HOSTILE = '</p><script>document.title="ran"</script><img src=x onerror=alert(1)>"&amp;\x1b[2J'


def test_info_gives_counts_and_distributions(tmp_path):
    records = [
        record(at, 1 + at % 2, caption="a b c"[: 1 + 2 * at], kind=["x", HOSTILE][at == 2]) for at in range(3)
    ]
    dataset_of(tmp_path / "d", records)
    found = json.loads(shard("info", "d", "--json"))
    assert (found["samples"], found["groups"], found["bytes"]) == (
        3,
        {"clips": 1, "stills": 2},
        Path("d/shard-000000.tar").stat().st_size,
    )
    spread = found["distributions"]
    assert spread["kind"]["common"] == {"x": 2, HOSTILE: 1} and spread["frames"]["common"] == {"1": 2, "2": 1}
    assert [spread["caption (words)"][name] for name in ("min", "median", "max")] == [1, 2, 3]
    assert spread["picture width"]["max"] == 40 and "\x1b" not in shard("info", "d")


@pytest.mark.parametrize("name", ["index-rows.npy", "index-members.npy"])
def test_verify_notices_a_changed_index(tmp_path, name):
    dataset_of(tmp_path / "d", list(map(record, range(9))))
    opened = Dataset("d")
    flip_byte(Path("d", name), 0.9)
    assert list(problems(opened, decode=True, workers=1)) == [f"d/{name}: does not match its checksum"]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.texts = Counter(), [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self.links += [
            value for name, value in attributes if name in ("src", "href") or name.startswith("on")
        ]

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture
def page(tmp_path):
    """A blue picture, with a polygon, an RLE mask and a mask file over three of its quarters."""
    quarter = np.zeros((100, 100), bool)
    quarter[:50, 50:] = True
    instances = [
        {"segmentation": [[0, 0, 50, 0, 50, 50, 0, 50]], "bbox": [0, 0, 1, 1], "category": HOSTILE},
        {"segmentation": rle.encode(quarter)},
    ]
    fields = {"id": HOSTILE, HOSTILE: 1, "caption": HOSTILE, "instances": instances}
    blue, mask = (
        ("png", encoded(image))
        for image in (Image.new("RGB", (100, 100), "blue"), Image.fromarray(quarter.T * np.uint8(5)))
    )
    others = [Record({"id": "v"}, [], video=("mp4", video())), Record({"id": "bad"}, [("jpg", b"")])]
    dataset_of(tmp_path / "d", [Record(fields, [blue], masks=[mask]), *others])
    shard("preview", "d", "page.html")
    return tmp_path / "page.html"


def test_the_preview_is_self_contained_and_text_stays_text(page):
    parsed = Page(page.read_text())
    assert [parsed.tags[tag] for tag in ("article", "img", "polygon", "image", "script")] == [3, 5, 1, 2, 0]
    assert all(link.startswith("data:image/") for link in parsed.links) and parsed.texts.count(HOSTILE) == 3
    assert any("key 000000002: not a JPEG" in text for text in parsed.texts)
    with pytest.raises(UserError, match="pass --overwrite"):
        shard("preview", "d", "page.html")


def test_a_real_browser_draws_the_labels_where_they_belong(page):
    if not (
        browser := shutil.which("chromium")
        or shutil.which("chromium-browser")
        or shutil.which("google-chrome")
    ):
        pytest.skip("needs Chromium")
    quiet = "disable-gpu disable-quic disable-sync no-first-run"
    quiet += " disable-background-networking disable-component-update"
    options = [*(f"--{name}" for name in quiet.split()), *["--no-sandbox"] * (os.geteuid() == 0)]
    options += [
        "--host-resolver-rules=MAP * ~NOTFOUND",
        "--no-proxy-server",
        f"--user-data-dir={page.parent / 'profile'}",
    ]
    options += [
        "--headless",
        "--window-size=1200,900",
        f"--screenshot={page.parent / 'shot.png'}",
        "--dump-dom",
    ]
    shown = subprocess.run(
        [browser, *options, page.as_uri()], capture_output=True, text=True, timeout=120, check=True
    )
    assert "<title>d</title>" in shown.stdout and Page(shown.stdout).texts.count(HOSTILE) == 3

    pixels = np.asarray(Image.open("shot.png").convert("RGB")).astype(int)
    plain = np.argwhere((np.abs(pixels - (0, 0, 255)) < 8).all(-1))
    (top, left), (bottom, right) = np.percentile(plain, [0.5, 99.5], axis=0).astype(int)
    side = bottom - top
    assert side > 150 and abs(right - left - side) < 6  # Only the bottom right quarter is left plain.
    polygon, by_rle, by_file = (
        pixels[top + y * side // 2, left + x * side // 2] for x, y in ((-1, -1), (1, -1), (-1, 1))
    )
    assert polygon[0] > 80 and 20 < by_rle[1] < 90 and by_file[1] > 100


def test_unpacking_restores_a_folder():
    files = {"cat/a.JPG": picture(0), "cat/deep/é b.png": picture(1, kind="PNG"), "dog/v.mp4": video()}
    for name, content in files.items():
        write(f"in/{name}", content)
    pack("imagefolder", "in")
    shard("unpack", "out", "files")
    assert {name: data for name, data in files_in("files").items() if "/" in name} == files
    with pytest.raises(UserError, match="pass --overwrite"):
        shard("unpack", "out", "files")


def test_no_member_name_escapes_the_output_folder(tmp_path):
    names = ["../../up", f"{tmp_path}/absolute", "a/../../b", "x\\..\\..\\c", "metadata.jsonl/x", "d" * 300]
    tar_of(
        "in/0.tar",
        {
            f"{name}.{ending}": data
            for name in names
            for ending, data in (("jpg", picture(0)), ("x.npy", "n"))
        },
    )
    shard("index", "in", "in")
    before = set(files_in(tmp_path))
    shard("unpack", "in", "one/two/files")
    added = set(files_in(tmp_path)) - before
    assert len(added) == 2 * len(names) + 2 and all(name.startswith("one/two/files/") for name in added)


NAMES = st.text(min_size=1, max_size=300).map(str.strip).filter(bool) | st.sampled_from(
    ["a", "a.jpg", "a/b", "a.jpg/b", "../a", "/a", "."]
)
VALUES = st.recursive(st.integers() | st.text(min_size=1) | st.booleans(), st.lists, max_leaves=3)
SAMPLES = st.tuples(
    st.integers(1, 3),
    st.booleans(),
    st.sets(st.text(min_size=1).map(str.strip).filter(bool), min_size=1, max_size=3),
    VALUES,
)


@pytest.mark.parametrize("examples", [10, pytest.param(60, marks=pytest.mark.full)])
def test_any_dataset_survives_unpacking_and_packing(tmp_path_factory, examples):
    @settings(max_examples=examples)
    @given(st.dictionaries(NAMES, SAMPLES, min_size=1, max_size=5))
    def check(contents):
        check_round_trip(tmp_path_factory.mktemp("trip"), contents)

    check()


def check_round_trip(root, contents):
    def content(dataset):
        return sorted(
            (json.dumps(one.fields, sort_keys=True), one.read(one.frames), one.read(one.masks))
            for one in dataset
        )

    records = [
        Record(
            {"id": name, "value": value},
            [("jpg", picture((at, frame))) for frame in range(frames)],
            [{"caption": caption} for caption in captions],
            range(len(captions)),
            masks=[("png", picture(frame, kind="PNG")) for frame in range(frames * has_masks)],
        )
        for at, (name, (frames, has_masks, captions, value)) in enumerate(contents.items())
    ]
    first = dataset_of(root / "first", records, shard_records=2)
    shard("unpack", first.path, root / "files")
    again = pack("table", root / "files" / "metadata.jsonl", out=root / "again")
    assert content(again) == content(first) and again.manifest.records == len(records)

    shard("index", again.path, root / "adopted", "--key-ends=first-dot", "--optional=frames")
    assert by_id(Dataset(root / "adopted")) == by_id(first)
