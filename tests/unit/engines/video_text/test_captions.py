"""Captioning: its training masks, its cached decoding and its score."""

import json
from collections import defaultdict

import pytest
import torch

from benchmarks.captioning import plain_captions, plain_logits
from data_tools.reader import Dataset
from data_tools.shards.record import Record
from ds_train.engines.video_text.cider import cider_d, treebank_words
from ds_train.engines.video_text.decoding import greedy_captions
from ds_train.engines.video_text.fields import references_of
from ds_train.modeling.first_weights import whole_model
from tests.support.helpers import dataset_of, record
from tests.unit.engines.video_text.test_engine import TESTING, batch_of, pass_over


@torch.no_grad()
def test_cached_decoding_gives_the_plain_ways_tokens(make_engine):
    engine = make_engine("objective.kind=caption", "model.text.layers=3", "model.init_std=0.5")
    model = whole_model(engine, {}).eval()
    video = torch.randn(12, 10, 32, generator=torch.Generator().manual_seed(0))
    model.mlm_head.decoder.bias[engine.texts.end] = 5
    captions = greedy_captions(model, video, engine.texts, 9)
    assert captions == plain_captions(model, video, engine.texts, 9)
    lengths = {len(caption) for caption in captions}
    assert min(lengths) < max(lengths) == 9 and len(set().union(*captions)) > 10


@torch.no_grad()
@pytest.mark.parametrize("setting", ["objective.mask_probability=0.4", "objective.every_token=true"])
def test_training_predicts_each_token_as_decoding_would(make_engine, tmp_path, setting):
    engine = make_engine("objective.kind=caption", setting)
    captions = ["a red star moves up and a blue circle moves left", "a star", "moves left"]
    dataset = dataset_of(tmp_path / "d", [record(at, 2, caption=text) for at, text in enumerate(captions)])
    model = whole_model(engine, {}).eval()
    batch = batch_of(engine, dataset, range(3))
    texts = batch["texts"]["caption"]
    video = model.encode_video(batch)
    logits = model(batch)["caption"]["mlm"]
    assert engine.texts.end in texts["mlm_labels"] and engine.texts.start not in texts["mlm_labels"]
    assert "every" not in setting or len(logits) == 12 + 3 + 3
    for place, label, ours in zip(texts["masked_at"].tolist(), texts["mlm_labels"], logits, strict=True):
        row, column = divmod(place, texts["tokens"].shape[1])
        position = texts["positions"][0, column]
        assert label == engine.texts.encode(captions[row])[position]
        before = texts["tokens"][row, None, :position]
        torch.testing.assert_close(ours, plain_logits(model, video[row, None], before, engine.texts)[0])


def test_all_of_a_videos_captions_are_its_references(tmp_path):
    frames = record(0, 2).frames
    videos = [
        Record({"id": "0"}, frames, [{"caption": "one"}, {"caption": "two"}], [0]),
        Record({"id": "1", "references": ["three", "four"]}, frames, [{"caption": "five"}], [0]),
        Record({"id": "2", "caption": "six"}, frames),
    ]
    found = {sample.fields["id"]: references_of(sample) for sample in dataset_of(tmp_path / "d", videos)}
    assert found == {"0": ["one", "two"], "1": ["three", "four"], "2": ["six"]}


@torch.no_grad()
def test_evaluation_scores_each_videos_caption_against_its_own(make_engine, clips):
    engine = make_engine("objective.kind=caption", "inputs.caption_tokens=4")
    model = whole_model(engine, {}).eval()
    model.mlm_head.decoder.bias[[engine.texts.id_of(word) for word in ("red", "star", "up")]] = 5
    dataset = Dataset(clips / "val")
    video = model.encode_video(batch_of(engine, dataset, range(len(dataset)), TESTING))
    expected = cider_d(engine.predictor(model).captions(video), [[one.fields["caption"]] for one in dataset])
    assert engine.evaluate(model, pass_over(engine, model, dataset))["cider"] == pytest.approx(100 * expected)
    assert expected > 0


# The expected values below are those of pycocoevalcap 1.2, with its PTB tokenizer.
def test_words_are_split_as_by_the_coco_evaluator():
    caption = "A man's dog (brown) isn't on Mr. Lee's t-shirt; it CANNOT pay $1,000.50 at 10:30... \"ok\"?"
    assert (
        " ".join(treebank_words(caption))
        == "a man 's dog -lrb- brown -rrb- is n't on mr. lee 's t-shirt it can not pay $ 1,000.50 at 10:30 ok"
    )


def test_cider_d_clips_repeats_and_penalises_length():
    captions = ["a dog dog dog runs", "a cat sleeps on the red sofa", "", "bird"]
    references = [
        ["a dog runs", "the dog runs fast"],
        ["a cat sleeps on a sofa"],
        ["a man"],
        ["a bird", "bird"],
    ]
    assert cider_d(captions, references) == pytest.approx(2.3881259305571922, rel=1e-12)


@pytest.mark.parametrize(("split", "expected"), [("train", 0.953455225055863), ("val", 0.786300120537278)])
def test_cider_d_of_real_coco_captions(shared, split, expected):
    by_image = defaultdict(list)
    path = shared / "data" / "coco" / "annotations" / f"captions_{split}2017.json"
    for annotation in json.loads(path.read_text())["annotations"]:
        by_image[annotation["image_id"]].append(annotation["caption"])
    firsts = [captions[0] for captions in by_image.values()]
    others = [captions[1:] for captions in by_image.values()]
    assert cider_d(firsts, others) == pytest.approx(expected, rel=1e-12)
    assert cider_d(firsts[::-1], others[::-1]) == cider_d(firsts, others)
