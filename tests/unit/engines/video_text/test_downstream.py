"""The objectives that go through the MLM head, and runs that train several of them."""

import base64
import json

import numpy as np
import pytest
import torch

from data_tools.errors import BadSample, UserError
from data_tools.packing.writer import PackOptions, write_dataset
from data_tools.reader import Dataset
from data_tools.sources import tsv
from ds_train.data.loader import training_batches
from ds_train.data.mixture import Mixture
from ds_train.distributed.ranks import Ranks
from ds_train.engines.video_text import fields, losses
from ds_train.engines.video_text.objectives.matching import Caption, hardest_candidates
from ds_train.modeling.first_weights import whole_model
from ds_train.recipe.loading import dump_recipe, load_recipe
from ds_train.task import Context
from tests.support.helpers import dataset_of, picture, record
from tests.unit.engines.video_text.test_engine import TESTING, batch_of, pass_over

EVERY_KIND = "objective.kind=[pretrain,retrieval,caption,open-qa,choice,choice-by-matching]"


def spelt(texts, tokens):
    return " ".join(texts._tokenizer.id_to_token(int(token)) for token in tokens)


def with_options(*options):
    return {f"option_{number}": option for number, option in enumerate(options)}


def test_prompts_are_worded_as_published_and_lose_no_mask_or_option(make_engine):
    texts = make_engine("objective.kind=[open-qa,choice]").texts
    assert spelt(texts, texts.question("what shape?", 24)) == "[CLS] what shape ? answer : [MASK] [SEP]"
    assert spelt(texts, texts.question("what shape is red?", 7)) == "[CLS] what shape answer : [MASK] [SEP]"
    for blank in ("___", "_____", "[MASK]"):
        assert spelt(texts, texts.question(f"a {blank} star", 24)) == "[CLS] a [MASK] star [SEP]"
    long = "a red star moves up and a blue circle moves ___ and"
    assert spelt(texts, texts.question(long, 7)) == "[CLS] blue circle moves [MASK] and [SEP]"
    assert spelt(texts, texts.choice("what?", ["a red star moves up", "blue"], 16)) == (
        "[CLS] what ? [SEP] option 0 : a red [SEP] option 1 : blue [MASK] [SEP]"
    )
    with pytest.raises(BadSample, match="needs 14 tokens or more"):
        texts.choice("what?", ["red", "blue"], 13)
    with pytest.raises(BadSample, match="has 2 blanks"):
        texts.question("a ___ ___", 24)


@pytest.mark.parametrize(
    ("answer", "listed", "right"),
    [
        (2, None, 2),
        ("up", None, 1),
        ("1", None, 1),
        (0, ["up", "left"], 1),
        (3, None, None),
        ("x", None, None),
    ],
)
def test_the_right_option_is_given_by_number_or_by_text(tmp_path, answer, listed, right):
    one = record(0, answer=answer, **with_options("left", "up", "left"))
    sample = dataset_of(tmp_path / "d", [one], {"answers": listed} if listed else {})[0]
    if right is None:
        with pytest.raises(BadSample, match="is none of the sample's 3 options"):
            fields.right_option(sample)
    else:
        assert fields.right_option(sample) == right


def saying(engine, logits):
    """A model whose MLM head always gives these words these logits, and all others 0."""
    model = whole_model(engine, {}).eval()
    with torch.no_grad():
        model.mlm_head.decoder.weight.zero_()
        for word, logit in logits.items():
            model.mlm_head.decoder.bias[engine.texts.id_of(word)] = logit
    return model


def test_open_qa_ranks_all_words_and_the_listed_ones(make_engine, tmp_path):
    engine = make_engine("objective.kind=open-qa")
    answers = ["Red", "blue", "red star", "up"]
    records = [record(at, 2, question="what?", answer=answer) for at, answer in enumerate([0, 0, 1, 2, -1])]
    dataset = dataset_of(tmp_path / "d", records, {"answers": answers})
    logits = {"moves": 7, "red": 6, "a": 5, "and": 4, "the": 3, "blue": 2}
    metrics = engine.evaluate(saying(engine, logits), pass_over(engine, saying(engine, logits), dataset))
    normalizer = np.log(np.exp(list(logits.values())).sum() + engine.bert.vocab_size - 6)
    assert metrics["loss"] == pytest.approx(normalizer - (6 + 6 + 2) / 3)
    assert (metrics["open_qa_accuracy"], metrics["open_qa_top5"]) == (0, 0.4)
    assert (metrics["open_qa_listed_accuracy"], metrics["open_qa_listed_top5"]) == (0.4, 0.6)
    assert losses.within_top(torch.zeros(2, 9), torch.tensor([0, 8]), 5) == 0


def test_choice_takes_the_largest_digit_among_a_samples_own_options(make_engine, tmp_path):
    engine = make_engine("objective.kind=choice")
    records = [
        record(0, 2, question="what?", answer=1, **with_options("red", "blue")),
        record(1, 2, question="what?", answer=2, **with_options("red", "blue", "up")),
        record(2, 2, answer=0, **with_options("red", "blue", "up")),
    ]
    model = saying(engine, {"0": -9, "1": -5, "2": -2})  # Dividing by their sum would reverse the order.
    metrics = engine.evaluate(model, pass_over(engine, model, dataset_of(tmp_path / "d", records)))
    assert metrics["choice_accuracy"] == pytest.approx(2 / 3)


@torch.no_grad()
@pytest.mark.parametrize("variant", ["task-specific", "unified"])
def test_choice_by_matching_equals_scoring_each_option_alone(make_engine, tmp_path, variant):
    engine = make_engine("objective.kind=choice-by-matching", f"model.variant={variant}")
    options = [("a red star", "blue"), ("up", "left", "moves down")]
    records = [record(at, 2, question="what?", answer=1, **with_options(*options[at])) for at in range(2)]
    model = whole_model(engine, {}).eval()
    batch = batch_of(engine, dataset_of(tmp_path / "d", records), range(2), TESTING)
    expected = 0
    for video, choices in zip(model.encode_video(batch), options, strict=True):
        logits = []
        for option in choices:
            text = engine.texts.batch_to_match([engine.texts.encode(f"what? {option}")])
            logits.append(
                model.match(model.fusion(video[None], model.encode_text(text), text["text_mask"]))[0]
            )
        if variant == "unified":
            words = [engine.texts.id_of(word) for word in ("false", "true", "false")]
            expected -= sum(row.log_softmax(0)[word] for row, word in zip(logits, words, strict=False))
        else:
            expected -= (torch.cat(logits) / 0.3).log_softmax(0)[1]
    assert engine.losses(model, batch).sums["choice_by_matching"] == pytest.approx(expected.item(), rel=1e-5)
    assert engine.counts(batch) == {"choice_by_matching": 5 if variant == "unified" else 2}


def test_hard_negatives_share_most_words_but_are_not_true():
    words = [[1, 2, 3, 4], [7, 8, 9], [1, 2, 3, 5], [4, 3, 2, 1], [1, 2, 3, 4, 6], [1, 2, 8]]
    videos = [0, 1, 2, 3, 0, 5]
    captions = [Caption(np.array(row), ("d", video)) for row, video in zip(words, videos, strict=True)]
    candidates = hardest_candidates(captions, 4, np.random.default_rng(0))
    assert candidates[:, 0].tolist() == list(range(6))
    assert candidates[0].tolist() == [0, 2, 5, 1]


def test_each_dataset_has_its_own_objective_length_and_batch(make_engine, clips, tmp_path):
    choices = [record(at, 2, question="what?", answer=0, **with_options("red", "blue")) for at in range(8)]
    datasets = {"clips": Dataset(clips / "val"), "choices": dataset_of(tmp_path / "choices", choices)}
    engine = make_engine(
        "objective.kind=[retrieval,caption,open-qa,choice]",
        "objective.datasets=[{name: clips, kind: [caption, retrieval], text_tokens: 6, micro_batch: 3}]",
        f"data.train={{clips: {clips / 'val'}, choices: {tmp_path / 'choices'}}}",
        "train.global_batch=4",
        "train.micro_batch=2",
    )
    seen = set()
    for first, _ in training_batches(engine, Mixture(engine.recipe, datasets), range(1, 6), Ranks()):
        terms = tuple(engine.weights(first.job.context))
        assert terms == tuple(first.counts)
        seen.add((terms, *first.batch["texts"][terms[0]]["tokens"].shape))
    assert seen == {(("retrieval", "caption"), 3, 6), (("choice",), 2, 15)}
    (tmp_path / "saved.yaml").write_text(dump_recipe(engine.recipe))
    assert load_recipe(tmp_path / "saved.yaml") == engine.recipe
    with pytest.raises(UserError, match="no sample has a caption, which retrieval needs"):
        engine.check_dataset(dataset_of(tmp_path / "none", [record(0, 2, label=1)]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["objective.kind=[qa,caption]"], "trains alone"),
        (["objective.kind=captions"], "'caption'"),
        (["objective.datasets=[{name: a, kind: caption}]"], "add it to objective.kind"),
        (["objective.datasets=[{name: a, kind: pretrain}]", "data.train=b"], "names a, but data.train has b"),
        (["objective.datasets=[{name: a, kind: pretrain}]", "data.train={a: x, b: x}"], "listed twice"),
        (["objective.datasets=[{name: a, kind: pretrain, micro_batch: 1}]"], "micro_batch of a must be 2"),
        (["objective.hard_negatives=true"], "objective.kind=retrieval"),
    ],
)
def test_objectives_that_cannot_work_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        load_recipe("video-text/tiny", settings)


@pytest.mark.parametrize("variant", ["task-specific", "unified"])
def test_a_step_of_every_objective_needs_nothing_from_the_device(make_engine, clips, variant):
    engine = make_engine(EVERY_KIND, f"model.variant={variant}", "inputs.text_tokens=32")
    batch = batch_of(engine, Dataset(clips / "train"), range(4))
    with torch.device("meta"):
        model = engine.build_model()
    on_meta = torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), batch)
    outcome = engine.losses(model, on_meta)
    sum(outcome.sums.values()).backward()
    assert outcome.sums.keys() == engine.counts(batch).keys() == engine.weights(TESTING).keys()
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.parametrize(
    ("name", "kind", "text"),
    [
        ("msrvtt-retrieval", "caption", "caption"),
        ("msvd-qa", "open-qa", "question"),
        ("tgif-action", "choice", "option_4"),
    ],
)
def test_the_real_label_files_pack_and_make_batches(make_engine, shared, tmp_path, name, kind, text):
    """Their videos are not at hand, so each gets generated frames."""
    labels = shared / "data" / "video-text-labels" / f"txt_{name}.json"
    listed = json.loads(labels.read_text())
    records = listed["train"]
    frames = "\t".join(base64.b64encode(picture(frame)).decode() for frame in range(2))
    (tmp_path / "img.tsv").write_text(
        "".join(f"{video}\t{frames}\n" for video in {one["video"] for one in records})
    )
    write_dataset(tsv.source([tmp_path / "img.tsv"], labels, "train"), tmp_path / "d", PackOptions())
    dataset = Dataset(tmp_path / "d")
    assert sorted(sample.fields[text] for sample in dataset) == sorted(one[text].strip() for one in records)

    engine = make_engine("objective.kind=[caption,open-qa,choice]", "inputs.text_tokens=100", dataset=dataset)
    engine.check_dataset(dataset)
    context = Context(True, engine.recipe.group_in(dataset))
    ((trained, texts),) = batch_of(engine, dataset, range(200), context)["texts"].items()
    assert trained == kind
    if kind != "caption":
        names = listed.get("vocab", "01234")
        answers = [engine.texts.decode([token]) for token in texts["mlm_labels"].tolist()]
        assert sorted(answers) == sorted(names[one["answer"]] for one in records)


def test_options_pack_without_a_question(tmp_path):
    (tmp_path / "img.tsv").write_text(f"a\t{base64.b64encode(picture(0)).decode()}\n")
    one = {"video": "a", "answer": "1", **with_options("a dog", "a cat")}
    (tmp_path / "mc.json").write_text(json.dumps({"test": [one]}))
    write_dataset(tsv.source([tmp_path / "img.tsv"], tmp_path / "mc.json"), tmp_path / "d", PackOptions())
    assert Dataset(tmp_path / "d")[0].fields == {"id": "a", "answer": 1, **with_options("a dog", "a cat")}
