import base64
import json
import os
import pickle
from itertools import accumulate

import pytest
import yaml
from typer.testing import CliRunner

from data_tools.cli.main import app
from data_tools.errors import UserError
from data_tools.reader import Dataset
from data_tools.sources.tsv import rows as tsv_rows
from tests.support.helpers import picture

FRAMES = {name: [picture((at, frame)) for frame in range(3)] for at, name in enumerate(["007", "a.b", "é"])}


def line(name, *columns):
    return b"\t".join(
        [name.encode(), *(c.encode() if isinstance(c, str) else base64.b64encode(c) for c in columns)]
    )


LINES = [line(name, *frames) for name, frames in FRAMES.items()]


def write_tsv(path, lines=LINES, index=None):
    path.write_bytes(b"".join(row + b"\n" for row in lines))
    offsets = [0, *accumulate(len(row) + 1 for row in lines)][:-1]
    if index == "lineidx":
        path.with_suffix(".lineidx").write_text("".join(f"{offset}\n" for offset in offsets))
    if index == "8b":
        path.with_suffix(".lineidx.8b").write_bytes(
            b"".join(offset.to_bytes(8, "little") for offset in offsets)
        )
    return offsets


@pytest.fixture
def pack(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def packed(*arguments, captions=None, out="out"):
        if captions is not None:
            (tmp_path / "txt.json").write_bytes(
                captions if isinstance(captions, bytes) else json.dumps(captions).encode()
            )
            arguments += ("--captions", "txt.json")
        first, *rest = arguments
        result = CliRunner().invoke(
            app, ["pack", "tsv", "--workers=1", first, *rest, out], catch_exceptions=False
        )
        assert result.exit_code == 0, result.output
        return Dataset(tmp_path / out)

    return packed


def frames_of(dataset):
    return {sample.fields["id"]: sample.read(sample.frames) for sample in dataset}


def values_of(dataset, *names):
    return sorted(tuple(sample.fields.get(name) for name in names) for sample in dataset)


@pytest.mark.parametrize("index", [None, "lineidx", "8b"])
@pytest.mark.parametrize("metadata", [[], ['{"fps": 3}'], [""], ["clip0001"]])
def test_frames_alone_in_each_dialect(pack, tmp_path, index, metadata, caplog):
    write_tsv(tmp_path / "x.tsv", [line(name, *metadata, *frames) for name, frames in FRAMES.items()], index)
    dataset = pack("x.tsv")
    assert frames_of(dataset) == FRAMES
    assert ("metadata" in dataset[0].fields) == bool(metadata)
    assert not caplog.text


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbf" + b"\r\n".join(LINES) + b"\r\n",
        b"\n".join(LINES),
        b"\n" + b"\n \n\t\t\n".join(LINES) + b"\n\n",
        b"".join(row + b"\t\n" for row in LINES),
        b"".join(b'"' + row.replace(b"\t", b'"\t"') + b'"\n' for row in LINES),
        b"\n".join(LINES).replace(b"\t", b";"),
        b"\n".join(row.replace(b"\t", b',"{""a"": 1, ""b"": 2}",', 1).replace(b"\t", b",") for row in LINES),
    ],
    ids=["bom-crlf", "no-final-newline", "blank-rows", "trailing-tab", "quoted", "semicolons", "commas"],
)
def test_files_as_people_save_them(pack, tmp_path, saved):
    (tmp_path / "X.TSV").write_bytes(saved)
    assert frames_of(pack(".")) == FRAMES


@pytest.mark.parametrize("stretch", [7, len(LINES[0]), len(LINES[0]) + 1, len(LINES[0]) + 2])
def test_parallel_scans_meet_each_row_once(tmp_path, monkeypatch, stretch):
    monkeypatch.setattr(tsv_rows, "_SCAN_BYTES", stretch)
    offsets = write_tsv(tmp_path / "x.tsv")
    assert [row.offset for row in tsv_rows.scanned_rows(tmp_path / "x.tsv", 1)] == offsets


@pytest.mark.parametrize("stale", ["0\n5\n", "0\n", "0\nx\n", "0\n99999999\n", f"{len(LINES[0]) + 1}\n"])
def test_a_stale_index_is_reported_and_loses_nothing(pack, tmp_path, caplog, stale):
    write_tsv(tmp_path / "x.tsv")
    (tmp_path / "x.lineidx").write_text(stale)
    assert frames_of(pack("x.tsv")) == FRAMES
    assert "x.lineidx, " in caplog.text


def test_an_index_that_skips_a_long_row_is_an_error(pack, tmp_path):
    offsets = write_tsv(tmp_path / "x.tsv")
    (tmp_path / "x.lineidx").write_text(f"0\n{offsets[2]}\n")
    with pytest.raises(UserError, match=r"x.tsv, row 1 .* skips the next row"):
        pack("x.tsv")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_pretraining_parts_take_their_split_and_first_captions(pack, tmp_path, encoding):
    write_tsv(tmp_path / "web_train_0.tsv", LINES[:2])
    write_tsv(tmp_path / "web_train_1.tsv", LINES[2:])
    train = {"007": ["one", "two"], "a.b": [], "é": ["", "ünï"], "lost": ["x"]}
    captions = json.dumps({"val": {"007": ["wrong"]}, "train": train}, ensure_ascii=False).encode(encoding)
    dataset = pack("web_train_*.tsv", captions=captions)
    assert values_of(dataset, "id", "caption") == [("007", "one"), ("é", "ünï")]
    assert dataset.manifest.skipped == {"no caption": 1, "no frames": 1}
    assert "web_train_0.tsv, row 2: id 'a.b'" in (dataset.path / "skipped.jsonl").read_text()

    everything = pack("web_train_0.tsv", "web_train_1.tsv", "--all-captions", captions=captions, out="all")
    assert values_of(everything, "caption") == [("one",), ("two",), ("ünï",)]
    assert everything.manifest.records == len(everything.record_rows()) == 2


@pytest.mark.parametrize("names", [{"ans2label": {"dog": 1, "cat": 0}}, {"vocab": ["cat", "dog"]}])
def test_downstream_records_and_the_id_map(pack, tmp_path, names):
    offsets = write_tsv(
        tmp_path / "img_x.tsv", [line(name, "{}", *frames) for name, frames in FRAMES.items()]
    )
    (tmp_path / "img_x.id2lineidx.pkl").write_bytes(pickle.dumps({12: offsets[0], "é": offsets[2]}))
    test = [
        {"video": 12, "question": "who?", "answer": 1},
        {"video": "é", "caption": ["One.", "Two."], "id": 5},
        {"video": "12", "question": "what?", "answer": "0"},
    ]
    dataset = pack("img_x.tsv", "--split=TEST", captions={"train": test[:1], "test": test, **names})
    found = {
        (f["id"], f.get("caption") or f["question"], f.get("answer"))
        for f in (sample.fields for sample in dataset)
    }
    assert found == {("12", "who?", 1), ("12", "what?", 0), ("é", "One. Two.", None)}
    assert frames_of(dataset)["12"] == FRAMES["007"]
    assert dataset.manifest.attributes == {"answers": ["cat", "dog"]}
    assert dataset.manifest.skipped == {}


def test_a_stale_id_map_is_ignored_only_if_column_1_has_its_ids(pack, tmp_path):
    write_tsv(tmp_path / "x.tsv")
    (tmp_path / "x.id2lineidx.pkl").write_bytes(pickle.dumps({"007": 0, "other": 3}))
    with pytest.raises(UserError, match=r"x.id2lineidx.pkl: .* this map is stale"):
        pack("x.tsv")
    (tmp_path / "x.id2lineidx.pkl").write_bytes(pickle.dumps({"007": 3}))
    assert frames_of(pack("x.tsv")) == FRAMES


def test_an_id_map_cannot_run_code(pack, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    write_tsv(tmp_path / "x.tsv")
    (tmp_path / "x.id2lineidx.pkl").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(UserError, match=r"x.id2lineidx.pkl: expected a plain dictionary"):
        pack("x.tsv")
    assert not (tmp_path / "ran").exists()


@pytest.fixture
def yaml_set(tmp_path):
    clip, still = FRAMES["007"], FRAMES["é"][0]
    for part in "ab":
        write_tsv(
            tmp_path / f"{part}.tsv",
            [line(f"{part}0", "{}", *clip), line(f"{part}1", still), line(f"{part}2", "{}", still)],
        )
        captions = [
            [{"caption": f"{part} first", "start": 1.5, "asr": "hi"}, {"caption": f"{part} second"}],
            {"captions": [f"{part} still", f"{part} again"]},
            [{"caption": f"{part} last"}],
        ]
        write_tsv(
            tmp_path / f"{part}.cap.tsv",
            [line(f"{part}{at}", json.dumps(one)) for at, one in enumerate(captions)],
        )

    def write(line_list=None, **keys):
        if line_list:
            (tmp_path / "list.tsv").write_text(line_list)
            keys["caption_linelist"] = "list.tsv"
        (tmp_path / "set.yaml").write_text(yaml.safe_dump({"img": "a.tsv", "caption": "a.cap.tsv", **keys}))
        return "set.yaml"

    return write


def test_yaml_rows_give_their_first_caption(pack, yaml_set, tmp_path):
    write_tsv(tmp_path / "labels.tsv", [line(f"a{at}", json.dumps([{"class": at}])) for at in range(3)])
    (tmp_path / "coco.json").write_text(
        json.dumps({"images": [], "annotations": [{"image_id": "a1", "caption": "ref"}]})
    )
    dataset = pack(yaml_set(label="labels.tsv", caption_coco_format="coco.json"))
    assert values_of(dataset, "caption", "start", "label", "references") == [
        ("a first", 1.5, [{"class": 0}], None),
        ("a last", None, [{"class": 2}], None),
        ("a still", None, [{"class": 1}], ["ref"]),
    ]
    assert {group: [len(dataset[row].frames) for row in rows] for group, rows in dataset.groups.items()} == {
        "clips": [3],
        "stills": [1, 1],
    }


def test_a_line_list_chooses_and_repeats_samples(pack, yaml_set):
    dataset = pack(yaml_set("0\t1\r\n\r\n1,1\r\n0\t1\r\n"))
    assert values_of(dataset, "caption") == [("a again",), ("a second",), ("a second",)]
    assert dataset.manifest.records == 2


@pytest.mark.parametrize("separator", "\t,;")
def test_a_caption_tsv_saved_by_a_spreadsheet(pack, yaml_set, tmp_path, separator):
    rows = (f'a{at}{separator}"[{{""caption"": ""one, two; {at}""}}]"\n' for at in range(3))
    (tmp_path / "a.cap.tsv").write_text("".join(rows), encoding="utf-16")
    assert values_of(pack(yaml_set()), "caption") == [(f"one, two; {at}",) for at in range(3)]


def test_composite_sets_list_files_inline_or_in_a_file(pack, yaml_set, tmp_path):
    (tmp_path / "captions.txt").write_text("a.cap.tsv\nb.cap.tsv\n")
    dataset = pack(
        yaml_set("1\t0\t1\n0\t2\t0\n", composite=True, img=["a.tsv", "b.tsv"], caption="captions.txt")
    )
    assert values_of(dataset, "id", "caption") == [("a2", "a last"), ("b0", "b second")]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"caption": "b.cap.tsv"}, "b.cap.tsv, line 1: has id 'b0', but row 1 of a.tsv has id 'a0'"),
        ({"line_list": "0\t0\n2\t4\n"}, "list.tsv, line 2: row 2 has no caption 4"),
        ({"line_list": "9\t0\n"}, "list.tsv, line 1: there is no row 9"),
        ({"line_list": "\t1\n"}, "list.tsv, line 1: expected the row and caption index"),
        ({"label": "gone.tsv"}, "set.yaml: 'label' names 'gone.tsv'"),
        ({"labels": "a.cap.tsv"}, "did you mean 'label'"),
        ({"img": ["a.tsv"]}, "needs 'composite: true'"),
    ],
)
def test_yaml_mistakes_name_their_place(pack, yaml_set, keys, message):
    with pytest.raises(UserError, match=message):
        pack(yaml_set(**keys))


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (line("x", "@@@@", *FRAMES["é"]), r"row 4 \(id 'x'\): column 2: invalid base64"),
        (line("x", FRAMES["é"][0], b"plain text"), r"row 4 \(id 'x'\): column 3: not a JPEG"),
        (line("x", FRAMES["é"][0][:-40]), r"row 4 \(id 'x'\): column 2: the picture does not decode"),
        (LINES[0], r"row 4 \(id '007'\): the id is already used by x.tsv, row 1"),
        (b"one column", r"row 4 .*: expected an id and base64 frames"),
    ],
)
def test_a_bad_row_is_an_error_unless_skipping_is_allowed(pack, tmp_path, bad, message):
    write_tsv(tmp_path / "x.tsv", [*LINES, bad])
    with pytest.raises(UserError, match=f"x.tsv, {message}"):
        pack("x.tsv")
    assert [path.name for path in tmp_path.iterdir()] == ["x.tsv"]
    dataset = pack("x.tsv", "--skip-bad=1")
    assert frames_of(dataset) == FRAMES
    assert dataset.manifest.skipped == {"bad row": 1}


@pytest.mark.parametrize(
    ("captions", "message"),
    [
        ({"train": {"007": ["a"]}, "val": {"007": ["b"]}}, "pass --split with one of: train, val"),
        (b'{"train": {"007": ["a"', "txt.json, line 1: invalid JSON"),
        (b'{"train": {"007": ' + b"[" * 100_000, "nested more than 32 levels"),
        ('{"train": {"007": ["é"]}}'.encode("latin-1"), "txt.json: not UTF-8"),
        ({"train": {"007": [5]}}, "train id '007': a caption must be text"),
        (
            {"train": [{"video": "007", "question": "?", "answer": "dog"}]},
            "record 1: 'answer' must be an integer",
        ),
        ({"train": {"other": ["a"]}}, "nothing to pack"),
    ],
)
def test_caption_mistakes_name_their_place(pack, tmp_path, captions, message):
    write_tsv(tmp_path / "x.tsv")
    with pytest.raises(UserError, match=message):
        pack("x.tsv", captions=captions)


def test_existing_output_is_kept(pack, tmp_path):
    write_tsv(tmp_path / "x.tsv")
    write_tsv(tmp_path / "bad.tsv", [b"bad"])
    pack("x.tsv")
    for arguments, out in (
        (["x.tsv"], "out"),
        (["bad.tsv", "--overwrite"], "out"),
        (["x.tsv", "--overwrite"], "."),
    ):
        with pytest.raises(UserError):
            pack(*arguments, out=out)
    assert frames_of(Dataset(tmp_path / "out")) == FRAMES
    assert len(pack("x.tsv", "--overwrite", captions={"train": {"007": ["a"]}})) == 1


def many_rows(path, count):
    write_tsv(path, [line(f"{at:05d}", FRAMES["é"][at % 3]) for at in range(count)], "lineidx")


def test_packing_shuffles_alike_for_any_number_of_workers(pack, tmp_path):
    many_rows(tmp_path / "x.tsv", 200)
    one, two = (pack("x.tsv", f"--workers={count}", "--shard-mb=0.02", out=f"out{count}") for count in (1, 2))
    assert one.manifest == two.manifest and len(one.manifest.shards) > 4
    ids = [sample.fields["id"] for sample in one]
    assert ids != sorted(ids) == [sample.fields["id"] for sample in pack("x.tsv", "--no-shuffle")]


@pytest.mark.parametrize(
    ("name", "tsv", "frames", "count"), [("msrvtt", "msrvtt.tsv", 5, 10), ("cc3m", "img_cc3m_val.tsv", 1, 50)]
)
def test_stock_webdataset_returns_the_real_sources_bytes(pack, shared, name, tsv, frames, count):
    import webdataset

    folder = shared / "data" / f"{name}-tsv"
    dataset = pack(str(folder / tsv), f"--captions={folder / f'txt_{name}.json'}", "--shard-mb=0.2")
    rows = (row.split(b"\t") for row in (folder / tsv).read_bytes().splitlines())
    expected = {row[0].decode(): [base64.b64decode(column) for column in row[1:]] for row in rows}
    captions = {
        key: texts
        for split in json.loads((folder / f"txt_{name}.json").read_text()).values()
        for key, texts in split.items()
    }

    shards = [str(dataset.path / shard.name) for shard in dataset.manifest.shards]
    stock = {
        json.loads(sample["json"])["id"]: [sample[f"frame{at:03d}.jpg"] for at in range(frames)]
        for sample in webdataset.WebDataset(shards, shardshuffle=False)
    }
    assert stock == expected == frames_of(dataset) and len(stock) == count
    assert values_of(dataset, "id", "caption") == sorted((key, captions[key][0].strip()) for key in expected)


def test_the_real_yaml_set_and_downstream_labels(pack, shared):
    stills = pack(str(shared / "data" / "image-tsv" / "train.yaml"))
    assert stills.manifest.groups == {"stills": 3}
    assert stills[0].fields["label"][0]["class"] == "Dog"

    labels = shared / "data" / "video-text-labels" / "txt_msrvtt-retrieval.json"
    (split,) = (
        name for name, records in json.loads(labels.read_text()).items() if "video7016" in str(records)
    )
    videos = pack(
        str(shared / "data" / "msrvtt-tsv"), f"--captions={labels}", f"--split={split}", out="videos"
    )
    assert {key: len(frames) for key, frames in frames_of(videos).items()} == {"video7016": 5}
