import base64
import datetime
import gzip
import json
from pathlib import Path

import pyarrow.parquet
import pytest

from data_tools.errors import UserError
from data_tools.reader import Dataset
from tests.support.datasets import by_id, pack, shard, write
from tests.support.helpers import SHARED, picture

REAL = SHARED / "data" / "chat"
WIDE, TALL = picture(0), picture(1, size=(24, 48), kind="PNG")
TALL_URL = "data:image/png;base64," + base64.b64encode(TALL).decode()


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


SYSTEM = {"role": "system", "content": "Be brief."}
TALK = [user("Héllo"), assistant("Hi")]
ASKED = {"prompt": "Héllo", "completion": "Hi"}
CLEAN = json.dumps({"messages": TALK}, ensure_ascii=False) + '\n{"text": "Plain."}\n'
AS_LIST = json.dumps([{"messages": TALK}, {"text": "Plain."}], indent=2)


@pytest.fixture(autouse=True)
def pictures(in_tmp_path):
    write("img/wide.jpg", WIDE)
    write("img/tall.png", TALL)


def jsonl(*rows):
    return write("c.jsonl", "".join(json.dumps(row) + "\n" for row in rows))


def packed(row, *options):
    (sample,) = pack("chat", jsonl(row), *options)
    return sample


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("c.jsonl", CLEAN),
        ("c.json", "\ufeff\r\n" + CLEAN.replace("\n", "\r\n \r\n")),
        ("c.jsonl", CLEAN.encode("utf-16")),
        ("c.jsonl", CLEAN.replace("messages", "Messages").replace('"role": "user', '"ROLE": " User')),
        ("c.jsonl.gz", gzip.compress(CLEAN.encode(), mtime=0)),
        ("c.json", "\ufeff\r\n" + AS_LIST.replace("\n", "\r\n").replace("text", "Text")),
        ("c.json.gz", gzip.compress(AS_LIST.encode(), mtime=0)),
    ],
    ids=["clean", "windows", "utf-16", "case", "gzip", "list", "gzipped list"],
)
def test_files_as_people_save_them(name, content):
    dataset = pack("chat", write(name, content))
    assert by_id(dataset, "messages", "text") == {"1": (TALK, None), "2": (None, "Plain.")}


@pytest.mark.parametrize(
    ("row", "options", "messages"),
    [
        ({"messages": json.dumps(TALK), "prompt": "Héllo"}, [], TALK),
        ({"messages": [user([{"type": "text", "text": "Héllo"}]), TALK[1]]}, [], TALK),
        (
            {
                "conversations": [{"from": "human", "value": "Héllo"}, {"from": "GPT", "value": "Hi"}],
                "system": "Be brief.",
                "tools": "[]",
            },
            [],
            [SYSTEM, *TALK],
        ),
        (
            {"instruction": "Add", "input": "1 2", "output": 3, "history": [["Héllo", "Hi"]], "text": "…"},
            [],
            [*TALK, user("Add\n\n1 2"), assistant("3")],
        ),
        ({"prompt": [SYSTEM, TALK[0]], "completion": [TALK[1]]}, [], [SYSTEM, *TALK]),
        ({"question": "Héllo", "answer": "Hi", "input": ""}, [], TALK),
        ({"Q": "Héllo", "a": "Hi", "answer": "7"}, ["--field=prompt=Q", "--field=output=a"], TALK),
        ({"prompt": "Héllo", "chosen": TALK, "rejected": TALK}, ["--field=completion=chosen"], TALK),
        (
            {"prompt": "<image> tag?", "completion": "SVG"},
            ["--text-only"],
            [user("<image> tag?"), assistant("SVG")],
        ),
    ],
)
def test_each_form_gives_the_same_messages(row, options, messages):
    fields = packed(row, *options).fields
    assert fields["messages"] == messages
    assert not fields.keys() & {"text", "tools"}


def test_tool_calls_are_stored_as_templates_read_them():
    schema = {"name": "add", "parameters": {"properties": {"A": {"type": "number"}}}}
    call = {"type": "function", "function": {"name": "add", "arguments": {"A": 1}}}
    result = {"role": "tool", "content": "2", "tool_call_id": "c1", "name": "add"}
    sharegpt = [
        {"from": "human", "value": "Héllo"},
        {"from": "function_call", "value": json.dumps(call["function"])},
        {"from": "observation", "value": {"url": "a"}},
    ]
    as_text = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": '{"A": 1}'}}
    tools = [{"type": "function", "function": schema}]
    file = jsonl(
        {"conversations": sharegpt, "tools": json.dumps([schema])},
        {"messages": [TALK[0], assistant(None, tool_calls=[as_text]), result], "tools": tools},
    )
    assert by_id(pack("chat", file), "messages", "tools") == {
        "1": (
            [TALK[0], assistant("", tool_calls=[call]), {"role": "tool", "content": '{"url": "a"}'}],
            tools,
        ),
        "2": ([TALK[0], assistant("", tool_calls=[{"id": "c1", **call}]), result], tools),
    }


@pytest.mark.parametrize(
    ("content", "columns", "text", "frames"),
    [
        ("<image>\nWho?", {"image": "wide.jpg"}, "<image>\nWho?", [WIDE]),
        ("Or <image>?", {"images": [{"path": "wide.jpg"}, TALL_URL]}, "<image>Or <image>?", [WIDE, TALL]),
        (
            [{"type": "image_url", "image_url": {"url": TALL_URL}}, "or", {"type": "image"}],
            {"images": ["wide.jpg"]},
            "<image>or<image>",
            [TALL, WIDE],
        ),
        ([{"type": "image", "image": "tall.png"}], {}, "<image>", [TALL]),
    ],
)
def test_pictures_are_frames_in_the_order_of_their_marks(content, columns, text, frames):
    sample = packed({"messages": [user(content), TALK[1]], **columns}, "--root=img")
    assert sample.fields == {"id": "1", "messages": [user(text), TALK[1]]}
    assert sample.read(sample.frames) == frames


def test_parquet_with_embedded_pictures_and_padded_objects():
    def row(arguments, **columns):
        call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
        return {"messages": [user("<image>"), assistant("", tool_calls=[call])], **columns}

    rows = [
        row({"a": 1}, id=7, image={"bytes": TALL, "path": "gone.png"}, day=datetime.date(2020, 1, 2)),
        row({"b": 2}, id=8, image={"bytes": None, "path": "img/wide.jpg"}),
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "c.parquet")
    dataset = pack("chat", "c.parquet")
    assert by_id(dataset) == {"7": [TALL], "8": [WIDE]}
    assert by_id(dataset, "messages", "day") == {
        "7": (rows[0]["messages"], "2020-01-02"),
        "8": (rows[1]["messages"], None),
    }
    assert not [path for path in Path().rglob("*") if path.is_file() and "scratch" in path.parts]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": [{"role": "usr", "content": "a"}, TALK[1]]}, "message 1: has the unknown role 'usr'"),
        ({"messages": [TALK[0]]}, "has no answer"),
        ({"messages": [TALK[1]]}, "has no prompt"),
        ({"messages": [TALK[0], assistant(" ")]}, "message 2: has no answer"),
        ({"messages": [TALK[0], assistant("a", weight=0)]}, "not to be trained on"),
        ({"messages": [user([{"type": "audio"}]), TALK[1]]}, "neither text nor a picture"),
        ({"messages": [TALK[0], {"from": "function_call", "value": "{"}]}, "invalid JSON"),
        ({"messages": [SYSTEM, *TALK], "system": "Other."}, "which differ"),
        ({"instruction": "a", "output": "", "text": "b"}, "has no answer"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "preference pair"),
        ({"problem": "a", "solution": "b", "answer": "c"}, "--field completion=COLUMN"),
        ({"q": "a"}, r"its columns are \['q'\]"),
        ({"text": "a", "image": "img/wide.jpg"}, "pictures but no conversation"),
        ({"text": "a\ud83d"}, "half of a Unicode character"),
        ({**ASKED, "label": False}, "bad answer"),
        ({**ASKED, "prompt": "<image>"}, r"marks \(1\) than pictures \(0\)"),
        ({**ASKED, "prompt": "<image><image>", "image": "img/wide.jpg"}, r"marks \(2\) than pictures \(1\)"),
        ({**ASKED, "completion": "<image>", "image": "img/wide.jpg"}, "mark in an answer"),
        ({**ASKED, "photo": "img/wide.jpg"}, "--field images=photo"),
        ({**ASKED, "image": "https://example.invalid/a.jpg"}, "not downloaded"),
        ({**ASKED, "image": "gone.jpg"}, "gone.jpg: No such file"),
        ({**ASKED, "image": "img"}, "is a folder"),
        ({**ASKED, "image": "data:image/png;base64,AAAA"}, "an embedded picture: not a JPEG"),
    ],
)
def test_a_bad_row_is_named(row, cause):
    with pytest.raises(UserError, match=f"c.jsonl, row 2: .*{cause}"):
        pack("chat", jsonl(ASKED, row))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("c.json", AS_LIST[:-20], "invalid JSON"),
        ("c.json", AS_LIST + AS_LIST, "invalid JSON"),
        ("c.json", json.dumps(ASKED, indent=2), "spans several lines"),
        ("c.jsonl.gz", gzip.compress(CLEAN.encode())[:-9], "not a whole gzip file"),
        ("c.parquet", CLEAN, "not a readable Parquet file"),
    ],
    ids=["cut", "two lists", "one object", "cut gzip", "not parquet"],
)
def test_a_bad_file_is_named(name, content, cause):
    with pytest.raises(UserError, match=f"{name}.*{cause}"):
        pack("chat", write(name, content), "--skip-bad=9")


def test_bad_rows_can_be_skipped_and_ids_may_repeat():
    row = {**ASKED, "id": "a", "score": 0.5, "tags": ["x"]}
    dataset = pack("chat", jsonl(row, {"prompt": "a"}, row), "--skip-bad=1")
    assert [sample.fields for sample in dataset] == [{"id": "a", "messages": TALK, "score": 0.5}] * 2


def test_copies_and_shared_pictures_stay_in_one_split():
    rows = [{"prompt": str(number % 8), "completion": "a", "tie": number % 8} for number in range(24)]
    for number, image in enumerate(["img/tall.png", TALL_URL] * 4):
        rows.append({"prompt": f"Picture {number}", "completion": "a", "image": image, "tie": "tall"})
    for seed in range(3):
        shard("pack", "chat", jsonl(*rows), seed, "--val=0.5", f"--seed={seed}")
        train, val = (set(by_id(Dataset(f"{seed}/{split}"), "tie").values()) for split in ("train", "val"))
        assert train and val and not train & val


def test_the_other_commands_read_a_mixed_dataset():
    two = {"prompt": "<b>", "completion": "Hi", "images": ["img/wide.jpg", "img/tall.png"], "topic": "art"}
    dataset = pack("chat", jsonl(ASKED, {"text": "Plain."}, two), "--resize=30")
    assert "messages (in 2)" in shard("info", "out")
    assert "all 3 samples" in shard("verify", "out", "--decode")
    shard("preview", "out")
    page = Path("preview.html").read_text()
    assert "<b>user</b>\n&lt;image&gt;&lt;image&gt;&lt;b&gt;" in page and "Plain." in page
    shard("subset", "out", "art", "--where", "topic = art")
    assert list(by_id(Dataset("art"))) == ["3"]
    shard("unpack", "out", "files")
    again = pack("chat", "files/metadata.jsonl", out="again")
    assert by_id(again) == by_id(dataset)
    assert by_id(again, "messages", "text", "topic") == by_id(dataset, "messages", "text", "topic")


@pytest.mark.skipif(not REAL.is_dir(), reason="needs the shared chat data")
@pytest.mark.parametrize(
    ("name", "options", "count", "start"),
    [
        ("alpaca_en_demo.json", [], 100, "Describe a process"),
        ("c4_demo.jsonl", [], 30, "Don\u2019t think"),
        ("glaive_toolcall_en_demo.json", [], 30, "Hi, I have some"),
        ("gsm8k-train.jsonl", [], 1000, "Natalia sold clips"),
        ("gsm8k-test.jsonl", ["--field=prompt=question", "--field=completion=answer"], 200, "Janet"),
        ("mllm_demo.json", [], 6, "<image>Who are they?"),
    ],
)
def test_published_files_pack(name, options, count, start):
    dataset = pack("chat", REAL / name, *options)
    first = next(sample.fields for sample in dataset if sample.fields["id"] == "1")
    assert len(dataset) == count
    assert (first.get("text") or first["messages"][0]["content"]).startswith(start)


def test_generated_questions_are_held_out():
    shard("generate", "chat", "made", "--train=400", "--val=100", "--workers=1")
    questions = []
    for split in ("train", "val"):
        talks = by_id(Dataset(f"made/{split}"), "messages").values()
        assert all(60 <= sum(len(turn["content"]) for turn in talk) <= 300 for talk in talks)
        assert {talk[0]["role"] for talk in talks} == {"system", "user"}
        questions.append({turn["content"] for talk in talks for turn in talk if turn["role"] == "user"})
    assert not questions[0] & questions[1]
