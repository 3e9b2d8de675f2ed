"""`predict` on plain files and on datasets, and previews."""

import json
from fractions import Fraction

import numpy as np
import pytest
import torch
from PIL import Image

from data_tools.errors import UserError
from data_tools.media.video_files import VideoWriter
from data_tools.reader import Dataset
from data_tools.shards.record import Record
from ds_train.distributed.ranks import Ranks
from ds_train.distributed.team import RankTeam
from ds_train.engines.video_text import previews
from ds_train.engines.video_text.config import PredictOptions
from ds_train.modeling.first_weights import whole_model
from ds_train.recipe.validation import validate
from tests.support.helpers import dataset_of
from tests.unit.engines.video_text.test_downstream import saying
from tests.unit.engines.video_text.test_engine import pass_over

MULTITASK = ("objective.kind=[retrieval,caption,open-qa,choice]", "inputs.text_tokens=32")


@pytest.fixture
def files(tmp_path):
    """A folder with a video, a picture, and files that are neither."""
    pytest.importorskip("av")
    folder = tmp_path / "my, files"
    (folder / "more").mkdir(parents=True)
    frames = np.random.default_rng(0).integers(256, size=(6, 40, 48, 3), dtype=np.uint8)
    writer = VideoWriter(folder / "clip.MP4", Fraction(8))
    for frame in frames:
        writer.add(frame)
    writer.close()
    Image.fromarray(frames[0]).save(folder / "more" / "still.png")
    (folder / "notes.txt").touch()
    (folder / "._clip.mp4").touch()
    return folder


@torch.no_grad()
def predict(engine, model, **keys):
    options = validate(PredictOptions, keys, "predict")
    return engine.predict(
        model, options, lambda path: pass_over(engine, model, Dataset(path)), RankTeam(Ranks())
    )


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"question": "what?"},
        {"question": "what?", "options": "red, up"},
        {"options": "[red, up]"},
        {"text": "red"},
    ],
)
def test_plain_files_give_what_they_would_once_packed(make_engine, files, tmp_path, keys):
    engine = make_engine(*MULTITASK)
    model = whole_model(engine, {}).eval()
    paths = [files / "clip.MP4", files / "more" / "still.png"]
    records = [
        Record({"id": str(paths[0])}, [], video=("mp4", paths[0].read_bytes())),
        Record({"id": str(paths[1])}, [("png", paths[1].read_bytes())]),
    ]
    packed = {
        row.pop("id"): row
        for row in predict(engine, model, data=dataset_of(tmp_path / "d", records).path, **keys)
    }
    plain = {row.pop("video"): row for row in predict(engine, model, video=str(files), **keys)}
    assert plain.keys() == set(map(str, paths))
    assert plain == {path: {key: row[key] for key in plain[path]} for path, row in packed.items()}
    assert plain[str(paths[0])] != plain[str(paths[1])]


def test_answers_choices_and_captions_are_what_the_head_says(make_engine, files, tmp_path):
    engine = make_engine(*MULTITASK, "inputs.caption_tokens=2")
    model = saying(engine, {"red": 30, "1": 20})
    clip = str(files / "clip.MP4")
    sure = {"video": clip, "probability": 1.0}
    assert predict(engine, model, video=clip, question="a ___ star") == [sure | {"answer": "red"}]
    assert predict(engine, model, video=[clip], question="what?", options="a, b c") == [
        sure | {"answer": "b c"}
    ]
    out = tmp_path / "captions.json"
    assert predict(engine, model, video=clip, out=out) == [{"video": clip, "caption": "red red"}]
    assert json.loads(out.read_text()) == [{"image_id": "clip", "caption": "red red"}]
    with pytest.raises(UserError, match="already exists"):
        predict(engine, model, video=clip, out=out)


def test_mistakes_name_their_cause(make_engine, files):
    engine = make_engine("objective.kind=retrieval")
    model = whole_model(engine, {}).eval()
    (files / "cut.mp4").write_bytes((files / "clip.MP4").read_bytes()[:200])
    still = files / "more" / "still.png"
    mistakes = {
        r"cannot write captions; it takes options=\.\.\. or text=": {"video": still},
        "cannot answer questions": {"video": still, "question": "what?"},
        "cut.mp4: the video does not decode": {"video": files, "text": "red"},
        "notes.txt: ": {"video": files / "notes.txt", "text": "red"},
        "gone.mp4: no such file": {"video": files / "gone.mp4", "text": "red"},
        "two or more": {"video": still, "options": "red"},
        "pass video=": {"text": "red"},
    }
    for message, keys in mistakes.items():
        with pytest.raises(UserError, match=message):
            predict(engine, model, **keys)


@torch.no_grad()
def test_a_preview_puts_the_models_texts_beside_the_true_ones(make_engine, clips, monkeypatch):
    engine = make_engine(*MULTITASK, "inputs.caption_tokens=2")
    model = saying(engine, {"red": 30, "1": 20})
    dataset = Dataset(clips / "val")
    assert engine.preview(model, pass_over(engine, model, dataset), 2).shape == (
        4 + 2 * 116,
        4 + 2 * 116 + 640,
        3,
    )
    monkeypatch.setattr(previews, "_draw", lambda rows: rows)
    (_, lines), _ = engine.preview(model, pass_over(engine, model, dataset), 2)
    fields = dataset[0].fields
    answer = dataset.manifest.attributes["answers"][fields["answer"]]
    assert lines[:2] == [f"true caption: {fields['caption']}", "written: red red"]
    assert lines[3] == f"answers: red (true: {answer}) to: {fields['question']}"
    assert lines[4].startswith(f"chooses: {fields['option_1']} (true: {answer})")
