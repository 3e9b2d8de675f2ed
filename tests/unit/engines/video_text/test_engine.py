import pickle

import numpy as np
import pytest
import torch
from torch.nn import functional

from data_tools.errors import BadSample, UserError
from data_tools.reader import Dataset
from data_tools.shards.record import Record
from ds_train.distributed.ranks import Ranks
from ds_train.engines.video_text import losses
from ds_train.engines.video_text.config import PredictOptions
from ds_train.engines.video_text.metrics import retrieval_metrics
from ds_train.engines.video_text.objectives.matching import draw_candidates, match_scores
from ds_train.modeling.first_weights import whole_model
from ds_train.task import Context
from ds_train.training.evaluation import DatasetPass
from tests.support.helpers import dataset_of, picture, record

TRAINING, TESTING = Context(True, "clips"), Context(False, "clips")


def batch_of(engine, dataset, rows, context=TRAINING):
    examples = [engine.prepare(dataset[row], np.random.default_rng(row), context) for row in rows]
    return engine.collate(examples, np.random.default_rng(0), context)


def pass_over(engine, model, dataset):
    return DatasetPass(engine, model, dataset, Ranks(), lambda samples: None)


def test_negatives_are_distinct_others_drawn_uniformly():
    rng = np.random.default_rng(0)
    draws = np.stack([draw_candidates(6, 4, rng) for _ in range(2000)])
    assert (draws[:, :, 0] == np.arange(6)).all()
    assert all(len(set(row)) == 4 for row in draws.reshape(-1, 4))
    assert np.bincount(draws[:, 2, 1:].ravel()) / 2000 == pytest.approx(
        [0.6, 0.6, 0, 0.6, 0.6, 0.6], abs=0.04
    )
    assert draw_candidates(2, 4, rng).tolist() == [[0, 1], [1, 0]]


@pytest.mark.parametrize("probability", [0.15, 0.5])
def test_the_mask_probability_is_honoured_and_spares_special_tokens(make_engine, clips, probability):
    engine = make_engine(f"objective.mask_probability={probability}")
    batch = batch_of(engine, Dataset(clips / "train"), range(200))["texts"]["pretrain"]
    assert len(batch["mlm_labels"]) / (200 * 11) == pytest.approx(probability, abs=0.03)
    assert not {engine.texts.start, engine.texts.end, engine.texts.pad} & set(batch["mlm_labels"].tolist())
    paired = batch["tokens"][batch["candidates"].flatten()].flatten()
    assert (paired[batch["masked_at"]] == engine.texts.mask).all()


def test_a_batch_without_masked_words_has_a_zero_term(make_engine, clips):
    engine = make_engine("objective.mask_probability=0")
    batch = batch_of(engine, Dataset(clips / "train"), range(4))
    assert engine.counts(batch) == {"mlm": 0, "vtm": 4}
    assert engine.losses(whole_model(engine, {}), batch).sums["mlm"] == 0


def test_matching_can_be_switched_off(make_engine, clips):
    engine = make_engine("objective.vtm_weight=0")
    batch = batch_of(engine, Dataset(clips / "train"), range(4))
    assert batch["texts"]["pretrain"]["candidates"].shape == (4, 1)
    assert engine.counts(batch)["vtm"] == 0


def test_a_caption_is_only_text(make_engine):
    texts = pickle.loads(pickle.dumps(make_engine().texts))
    tokens = texts.encode("a [MASK] [SEP] \ud800 RED " * 20).tolist()
    assert len(tokens) == texts.length
    assert texts.mask not in tokens and tokens.index(texts.end) == len(tokens) - 1
    assert texts.id_of("red") in tokens


@torch.no_grad()
def test_the_unified_variant_equals_its_padded_definition(make_engine, tmp_path):
    engine = make_engine("model.variant=unified", "objective.mask_probability=0.4")
    dataset = dataset_of(tmp_path / "d", [record(at, 2, caption="a red star " * (at + 1)) for at in range(3)])
    model = whole_model(engine, {}).eval()
    batch = batch_of(engine, dataset, range(3))
    length = engine.texts.length
    texts = batch["texts"]["pretrain"]
    tokens = functional.pad(texts["tokens"][:, :-1], (0, length + 2 - texts["tokens"].shape[1]))
    tokens[:, length] = engine.texts.mask
    video, text, expected = model.video(batch["frames"]), model.text(tokens), 0
    for at, candidates in enumerate(texts["candidates"]):
        for other in candidates:
            fused = model.fusion(
                video[at, None], text[other, None], tokens[other, None] != 0, keep_video=True
            )
            target = engine.texts.id_of("true" if other == at else "false")
            expected -= model.mlm_head(fused[0, -1]).log_softmax(0)[target]
    assert model.match_head is None
    assert engine.counts(batch)["vtm"] == 9
    assert engine.losses(model, batch).sums["vtm"] == pytest.approx(expected.item(), rel=1e-5)


def test_the_retrieval_loss_sums_rows_and_columns():
    scores, own = torch.tensor([[0.2, 0.1], [0.3, 0.0]]), torch.arange(2)
    rows, columns = np.log1p(np.exp([-2, 6])).sum(), np.log1p(np.exp([2, 2])).sum()
    assert losses.retrieval_sum(scores, own, 0.05) == pytest.approx(rows + columns)


def test_equal_scores_earn_nothing():
    assert losses.matched(torch.zeros(3, 4), torch.zeros(3, dtype=torch.long)) == 0
    for value in (0.0, np.nan):
        assert retrieval_metrics(np.full((3, 20), value), np.arange(3)) == {
            "r@1": 0,
            "r@5": 0,
            "r@10": 0,
            "median": 20,
        }


def test_recall_and_median_rank():
    scores = -np.tile(np.arange(12.0), (4, 1))
    assert retrieval_metrics(scores, np.array([0, 1, 6, 11])) == {
        "r@1": 25,
        "r@5": 50,
        "r@10": 75,
        "median": 4,
    }


@torch.no_grad()
@pytest.mark.parametrize("variant", ["task-specific", "unified"])
def test_retrieval_encodes_each_video_once_and_ranks_as_training_scores(make_engine, tmp_path, variant):
    engine = make_engine("objective.kind=retrieval", f"model.variant={variant}")
    words = ["red", "green star", "moves up", "a blue circle", "left", "white and cyan"] * 2
    videos = [
        Record(
            {"id": str(at)},
            record(at, 3).frames,
            [{"caption": words[at]}, {"caption": words[at + 1] * 2}],
            [0, 1],
        )
        for at in range(6)
    ]
    dataset, model = dataset_of(tmp_path / "d", videos), whole_model(engine, {}).eval()
    outputs = model(batch_of(engine, dataset, range(12), TESTING))["retrieval"]
    scores = match_scores(outputs["match"], engine.texts)[::2].T.numpy()

    encoded = []
    model.video.register_forward_hook(lambda _, __, tokens: encoded.append(len(tokens)))
    assert engine.evaluate(model, pass_over(engine, model, dataset)) == retrieval_metrics(
        scores, np.arange(12) // 2
    )
    assert sum(encoded) == 6
    options = PredictOptions(text="red", data=dataset.path, top=4)
    ranking = engine.predict(model, options, lambda path: pass_over(engine, model, Dataset(path)), None)
    assert [int(entry["id"]) for entry in ranking] == np.argsort(-scores[0])[:4].tolist()


@torch.no_grad()
def test_predict_takes_frames_without_captions(make_engine, tmp_path):
    engine = make_engine()
    dataset = dataset_of(
        tmp_path / "d", [Record({"id": str(at)}, record(at, 1 + at).frames) for at in range(3)]
    )
    model, options = whole_model(engine, {}).eval(), PredictOptions(text="red", data=dataset.path)
    ranking = engine.predict(model, options, lambda _: pass_over(engine, model, dataset), None)
    assert sorted(entry["id"] for entry in ranking) == ["0", "1", "2"]
    with pytest.raises(UserError, match="no sample has a caption"):
        engine.check_dataset(dataset)


@torch.no_grad()
def test_qa_accuracy_counts_an_unlisted_answer_as_wrong(make_engine, tmp_path):
    engine = make_engine("objective.kind=qa")
    records = [record(at, 2, question="what?", answer=answer) for at, answer in enumerate([3, 3, 5, -1])]
    dataset = dataset_of(tmp_path / "d", records, {"answers": engine.answers})
    model = whole_model(engine, {}).eval()
    model.match_head.output.weight.zero_()
    model.match_head.output.bias[3] = 1
    metrics = engine.evaluate(model, pass_over(engine, model, dataset))
    assert metrics["accuracy"] == 0.5
    assert metrics["loss"] == pytest.approx(np.log(15 + np.e) - 2 / 3)
    answers = engine.predict(
        model,
        PredictOptions(text="what?", data=dataset.path),
        lambda _: pass_over(engine, model, dataset),
        None,
    )
    assert [entry["answer"] for entry in answers] == [engine.answers[3]] * 4
    with pytest.raises(UserError, match="list of answers differs"):
        engine.check_dataset(dataset_of(tmp_path / "other", records, {"answers": ["yes", "no"]}))


@torch.no_grad()
def test_multi_clip_testing_averages_tokens_over_every_start(make_engine, clips):
    engine = make_engine("inputs.multi_clip=true")
    model, batch = whole_model(engine, {}).eval(), batch_of(engine, Dataset(clips / "val"), range(2), TESTING)
    assert batch["clip_counts"] == [4, 4]
    torch.testing.assert_close(model.encode_video(batch)[1], model.video(batch["frames"][4:]).mean(0))


@pytest.mark.parametrize(("crop", "distinct"), [("frame", 4), ("clip", 1), ("pad", 1)])
def test_crops_are_drawn_per_frame_or_per_clip(make_engine, tmp_path, crop, distinct):
    engine = make_engine(f"inputs.crop={crop}", "inputs.frames=4")
    frozen = Record({"id": "a"}, [("jpg", picture(0, (400, 32)))] * 4, [{"caption": "a"}], [0])
    (clip,) = batch_of(engine, dataset_of(tmp_path / "d", [frozen]), [0])["frames"]
    assert clip.dtype == torch.uint8 and clip.shape == (4, 32, 32, 3)
    assert len(clip.unique(dim=0)) == distinct


def test_stills_have_one_frame_and_short_clips_repeat_theirs(make_engine, tmp_path):
    engine = make_engine("inputs.frames=4")
    dataset = dataset_of(tmp_path / "d", [record(0, 2), record(1, 1)])
    assert [batch_of(engine, dataset, [row])["frames"].shape[1] for row in (0, 1)] == [4, 1]


def test_a_broken_frame_or_missing_caption_is_never_replaced(make_engine, tmp_path):
    broken = Record({"id": "a"}, [("jpg", picture(0)[:700])], [{"caption": "a"}], [0])
    dataset = dataset_of(tmp_path / "d", [broken, record(1, caption="")])
    for row, cause in enumerate(["does not decode", "has no caption"]):
        with pytest.raises(BadSample, match=cause):
            batch_of(make_engine(), dataset, [row])


def test_weight_decay_follows_the_published_rule(make_engine):
    engine = make_engine("model.video.lr_scale=0.5")
    groups = {name: engine.parameter_group(name) for name, _ in engine.build_model().named_parameters()}
    block = "video.swin.layers.0.blocks.0"
    for name in (
        f"{block}.attn.relative_position_bias_table",
        f"{block}.norm1.bias",
        "text.LayerNorm.weight",
    ):
        assert not groups[name].decay
    for name in (
        f"{block}.norm1.weight",
        "video.norm.weight",
        "video.class_token",
        "mlm_head.decoder.weight",
    ):
        assert groups[name].decay
    assert {name for name, group in groups.items() if group.lr_scale == 0.5} == {
        name for name in groups if "swin" in name
    }


@pytest.mark.parametrize("context", [TRAINING, TESTING])
def test_the_frames_that_are_fetched_ahead_are_those_decoded(make_engine, clips, context, monkeypatch):
    engine, dataset, decoded = make_engine("inputs.frames=2"), Dataset(clips / "train"), []
    decode = type(dataset[0]).pictures
    monkeypatch.setattr(
        type(dataset[0]), "pictures", lambda *given: decoded.append(given[1]) or decode(*given)
    )
    batch_of(engine, dataset, range(6), context)
    assert decoded == [
        engine.frames_needed(dataset[row], np.random.default_rng(row), context) for row in range(6)
    ]
