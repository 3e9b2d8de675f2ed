"""`predict` on files of prompts, and on folders of pictures."""

import json
from pathlib import Path

import pytest

import ds_train
from data_tools.errors import UserError
from ds_train.engines.chat.config import PredictOptions
from ds_train.engines.chat.prompts import read_prompts
from tests.support.datasets import write
from tests.support.engines import engine_of, export_of
from tests.support.helpers import SMALL_CHAT, picture

HI = {"role": "user", "content": "Hi"}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def loaded(chats, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    return ds_train.load(export_of(engine_of("chat/tiny", SMALL_CHAT, chats / "val", folder), folder / "out"))


def prompts_of(**options):
    return read_prompts(PredictOptions(**options), "Describe it.", Path("scratch"))


def test_each_prompt_of_a_file_gets_the_answer_that_it_would_alone(loaded):
    texts = ["Spell cat backwards.", "Où est le 猫?", "1"]
    alone = [{"prompt": text} | loaded.predict(prompt=text)[0] for text in texts]
    assert len({row["answer"] for row in alone}) > 1
    assert loaded.predict(prompts=write("a.TXT", "\ufeff" + "\r\n\r\n".join(texts))) == alone
    rows = [{"id": str(at), "prompt": text} for at, text in enumerate(texts)]
    found = loaded.predict(prompts=write("a.jsonl", "\n".join(map(json.dumps, rows))))
    assert found == [row | answer for row, answer in zip(rows, alone, strict=True)]


@pytest.mark.parametrize(
    "row",
    [
        {"Question": "Hi", "answer": "Hello"},
        {"instruction": "Hi", "input": "", "output": ""},
        {"text": "Hi"},
        {"prompt": [HI]},
        {"messages": [HI]},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]},
    ],
)
def test_a_row_in_any_training_layout_is_read_up_to_its_last_answer(row):
    (prompt,) = prompts_of(prompts=write("a.json", json.dumps([row])), system="Be brief.")
    assert prompt.messages == [{"role": "system", "content": "Be brief."}, HI]


def test_earlier_turns_and_a_rows_own_system_message_and_picture_are_kept():
    turns = [{"role": "system", "content": "Own."}, HI, {"role": "assistant", "content": "Hello"}]
    turns.append({"role": "user", "content": "<image>And this?"})
    write("in/a.jsonl", json.dumps({"messages": turns, "image": "b.jpg"}))
    (prompt,) = prompts_of(prompts="in/a.jsonl", system="Be brief.")
    assert prompt.messages == turns and prompt.images == [Path("in/b.jpg").absolute()]


def test_a_folders_pictures_are_asked_about_one_by_one_and_a_lists_together():
    files = [write(f"in/{name}.jpg", picture(0)).absolute() for name in "ab"]
    found = prompts_of(image="in")
    assert [prompt.images for prompt in found] == [files[:1], files[1:]]
    assert found[1].shown == {"image": str(files[1])} and found[1].messages[0]["content"] == "Describe it."
    assert [prompt.images for prompt in prompts_of(image=files, prompt="Which?")] == [files]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "\n", "a.txt: has no prompts"),
        ("a.csv", "prompt\nHi", "a.csv: give prompts as .txt"),
        ("a.jsonl", '{"prompt": "Hi"}\n{"prompt": "H', "a.jsonl, row 2"),
        ("a.jsonl", '{"ask": "Hi"}', r"row 1: has no prompt, messages or text; its columns are \['ask'\]"),
        (
            "a.jsonl",
            '{"prompt": "Hi", "image": "b.jpg"}',
            "row 1: has images, but this model reads only text",
        ),
    ],
)
def test_a_bad_file_is_refused_with_its_place(loaded, name, content, message):
    with pytest.raises(UserError, match=message):
        loaded.predict(prompts=write(name, content))
