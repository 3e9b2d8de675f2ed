"""Parquet and Arrow as Hugging Face writes them, from a disk, a web server and the Hub."""

import gzip
import json
import os
from pathlib import Path

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
from PIL import Image

from benchmarks.store import Ranges, Store
from data_tools.errors import UserError
from data_tools.reader import Dataset
from data_tools.sources.table import rows as table_rows
from data_tools.storage.location import locate
from tests.support import hub
from tests.support.datasets import by_id, encoded, files_in, pack, shard, video, write
from tests.support.helpers import picture

NAMES = ["zebra", "10", "ant"]
FEATURES = {"img": {"_type": "Image"}, "fine": {"_type": "ClassLabel", "names": NAMES}}
ROWS = [{"img": {"bytes": picture(number), "path": None}, "fine": number} for number in range(3)]


def save(path, rows=ROWS, features=FEATURES, **options):
    table = pa.Table.from_pylist(rows, metadata={"huggingface": json.dumps({"info": {"features": features}})})
    path = write(path, "")
    if path.suffix == ".arrow":
        with pa.ipc.new_stream(str(path), table.schema) as stream:
            stream.write_table(table, max_chunksize=2)
    elif path.suffix == ".feather":
        pyarrow.feather.write_feather(table, str(path))
    else:
        pyarrow.parquet.write_table(table, path, **options)
    return path


def labelled(dataset):
    return sorted(
        (*sample.read(sample.frames), sample.fields.get("label"), sample.fields.get("class"))
        for sample in dataset
    )


EXPECTED = sorted((picture(number), number, name) for number, name in enumerate(NAMES))


@pytest.mark.parametrize("name", ["t.parquet", "t.arrow", "t.feather", "download"])
def test_pictures_keep_their_bytes_and_labels_their_names(name):
    dataset = pack("table", save(name))
    assert labelled(dataset) == EXPECTED and dataset.manifest.attributes == {"classes": NAMES}
    assert not Path("out/.unfinished").exists()


def test_no_column_is_lost():
    mask = encoded(Image.new("L", (40, 32), 1))
    write("a.jpg", picture(0))
    row = {
        "image": {"bytes": None, "path": "a.jpg"},
        "annotation": {"bytes": mask, "path": None},
        "edges": {"bytes": picture(1), "path": None},
        "vector": b"\1\2",
        "objects": {"category": [1, 0]},
        "instances": {"bbox": [[0.0, 2.0, 4.0, 8.0]], "label": [1]},
    }
    kinds = {"_type": "List", "feature": {"_type": "ClassLabel", "names": ["a", "b"]}}
    dataset = pack(
        "table", save("t.parquet", [row], {"objects": {"category": kinds}, "instances": {"label": kinds}})
    )
    (sample,) = dataset
    members = [*sample.frames, *sample.masks, sample.fields["edges"], sample.fields["vector"]]
    assert sample.read(members) == [picture(0), mask, picture(1), b"\1\2"]
    shard("unpack", "out", "files")
    (again,) = pack("table", "files/metadata.jsonl", out="again")
    assert again.fields == sample.fields and again.read(members) == sample.read(members)
    assert sample.fields["instances"] == [{"bbox": [0, 2, 4, 8], "label": 1}]
    assert dataset.manifest.attributes == {
        "classes": ["a", "b"],
        "class_names": {"objects.category": ["a", "b"]},
    }


def test_embedded_files_may_share_a_name_and_be_videos():
    contents = [picture(0), picture(1), picture(1), video(4)]
    dataset = pack(
        "table", save("t.parquet", [{"file": {"bytes": one, "path": "0"}} for one in contents], {})
    )
    assert (dataset.manifest.records, sorted(sample.frame_count for sample in dataset)) == (3, [1, 1, 1, 4])


def test_a_float32_keeps_the_value_that_was_written():
    table = pa.table({"jpg": [picture(0)], "score": pa.array([0.7], pa.float32())})
    pyarrow.parquet.write_table(table, "t.parquet")
    assert by_id(pack("table", "t.parquet"), "score") == {"1": 0.7}


def repository(top):
    save(f"{top}/data/train-00000-of-00002.parquet", ROWS[:2])
    save(f"{top}/data/train-00001-of-00002.parquet", ROWS[2:])
    save(f"{top}/data/test-00000-of-00001.parquet", [{**ROWS[0], "fine": -1}])
    write(f"{top}/README.md", "A dataset")
    return top


def test_a_folder_gives_its_splits_and_names_a_missing_file():
    shard("pack", "table", repository("in"), "out")
    assert labelled(Dataset("out/train")) == EXPECTED
    assert labelled(Dataset("out/test")) == [(picture(0), None, None)]
    assert labelled(pack("table", "in/data/train-*", out="one")) == EXPECTED
    Path("in/data/train-00001-of-00002.parquet").unlink()
    with pytest.raises(UserError, match="has no file train-00001-of-00002"):
        shard("pack", "table", "in", "cut")


def test_several_configurations_are_not_mixed():
    save("in/en/train.parquet")
    save("in/fr/train.parquet")
    with pytest.raises(UserError, match="may hold several datasets"):
        pack("table", "in")


def test_parts_make_the_shards_that_one_command_would():
    options = [save("t.parquet"), "--shard-records=1"]
    pack("table", *options, out="whole")
    for part in ("0/2", "1/2"):
        shard("pack", "table", options[0], "out", options[1], f"--part={part}")
    made = sorted(path.stat().st_mtime_ns for path in Path("out").rglob("*.tar"))
    pack("table", *options)
    assert sorted(path.stat().st_mtime_ns for path in Path("out").rglob("*.tar")) == made
    assert files_in("out") == files_in("whole")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: write("t.parquet", "version https://git-lfs"), "t.parquet: is not a readable Parquet file"),
        (
            lambda: save("t.parquet", [{**ROWS[0], "fine": 3}]),
            "row 1: its fine, 3, is not one of the file's 3",
        ),
        (
            lambda: save("t.parquet", [{"img": picture(0)[:-40]}]),
            "row 1.*its img: the picture does not decode",
        ),
    ],
)
def test_damage_is_named(damage, message):
    with pytest.raises(UserError, match=message):
        pack("table", damage())


class Counting(Ranges):
    """Counts the bytes of every file, and takes any signature."""

    def do_GET(self):
        self.path = self.path.partition("?")[0]
        super().do_GET()

    def send_range(self, path, start, stop):
        self.server.count(stop - start)
        super().send_range(path, start, stop)


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path / "site", handler=Counting).running() as server:
        yield server


def test_a_url_packs_as_its_file_does(store):
    repository("site")
    pack("table", "site/data/train-*", out="local")
    pack("table", f"{store.url}/data/train-0000{{0..1}}-of-00002.parquet?signature=s3cret", "--workers=2")
    assert files_in("out") == files_in("local")


def test_a_remote_file_is_read_as_its_rows_are_needed(store):
    rows = [{"img": os.urandom(1 << 16)} for _ in range(512)]
    save("site/t.parquet", rows, {}, row_group_size=64, compression="none")
    assert next(table_rows.read_rows(locate(f"{store.url}/t.parquet"), ["img"])) == (1, rows[0])
    # Of its 32 MiB: one row group of 4, at most 8 ahead, and the footer.
    assert 4 << 20 < store.take_counts()[1] < 13 << 20
    write("site/t.csv", "img,caption\n" + f"a.jpg,{'x' * 1000}\n" * 2000)
    assert len(list(table_rows.read_rows(locate(f"{store.url}/t.csv"), ["img"]))) == 2000
    assert store.take_counts()[0] < 8


def test_a_remote_table_names_only_files_below_its_root(store, caplog):
    for name in ("site/set/a b.jpg", "site/set/c.jpg", "site/secret.jpg"):
        write(name, picture(len(name)))
    names = [
        "a b.jpg",
        f"{store.url}/set/c.jpg",
        "gone.jpg",
        "../secret.jpg",
        f"{store.url}/secret.jpg",
    ]
    write(
        "site/set/t.csv.gz",
        gzip.compress("\n".join(["image", *names, str(Path("site/secret.jpg").resolve())]).encode()),
    )
    dataset = pack("table", f"http://me:pa55word@{store.url[7:]}/set/t.csv.gz", "--skip-bad=4")
    assert by_id(dataset) == {"a b.jpg": [picture(16)], names[1]: [picture(14)]}
    skipped = Path("out/skipped.jsonl").read_text()
    assert skipped.count("is not below") == 3 and "pa55word" not in skipped + caplog.text


def test_conversations_come_from_a_url(store):
    write("site/a.jpg", picture(0))
    write("site/c.jsonl", json.dumps({"prompt": "What?", "completion": "This.", "image": "a.jpg"}))
    assert by_id(pack("chat", f"{store.url}/c.jsonl")) == {"1": [picture(0)]}


def test_repositories_of_the_hub_pack_by_their_names(tmp_path):
    repository("hub/datasets/lab/private")
    repository("hub/datasets/lab/gated")
    for number in (1, 2):
        write(f"hub/datasets/lab/clips/one/{number}.jpg", picture(number))
    write("hub/datasets/lab/clips/metadata.csv", "file_name,text\none/1.jpg,a still\none,a clip\n")
    sources = {
        "all": "private",
        "one": "private@v1/data/train-*",
        "clips": "clips",
        "a": "gated",
        "b": "other",
    }
    with Store(tmp_path / "hub", handler=hub.Hub).running() as server:
        errors = hub.pack_tables(server, {out: f"hf://datasets/lab/{name}" for out, name in sources.items()})
    assert (
        labelled(Dataset("all/train")) == labelled(Dataset("one")) == EXPECTED
        and len(Dataset("all/test")) == 1
    )
    assert by_id(Dataset("clips")) == {"one/1.jpg": [picture(1)], "one": [picture(1), picture(2)]}
    assert by_id(Dataset("clips"), "caption")["one"] == "a clip"
    assert errors.keys() == {"a", "b"} and "403" in errors["a"] and "still fails" not in errors["a"]
    assert errors["b"].startswith("hf://datasets/lab/other: does not exist")
