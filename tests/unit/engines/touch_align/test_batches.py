"""What reaches the model: triplets, augmentation, missing modalities and the universal tokens."""

import colorsys
from collections import Counter

import numpy as np
import pytest
import torch

from data_tools.errors import BadSample
from data_tools.reader import Dataset, Sample
from data_tools.shards.shard_files import ShardFiles
from ds_train.data.mixture import Mixture
from ds_train.engines.touch_align import colours, data
from ds_train.engines.touch_align.probe import Classifier, Labelled
from ds_train.engines.touch_align.sensor_table import UNIVERSAL_ROW
from ds_train.engines.touch_align.triplets import Partners, anchors
from ds_train.recipe.loading import load_recipe
from ds_train.task import Context
from ds_train.toolkit.contrastive import with_contrasts
from tests.support.datasets import pack, write
from tests.support.engines import batch_of, lively_model
from tests.support.helpers import flip_byte, picture


def recordings(folder, presses):
    """`presses` has each item, sensor and number of frames."""
    for item, sensor, count in presses:
        for at in range(count):
            write(folder / f"{item}-{sensor}" / f"{at}.jpg", picture([*f"{item}{sensor}".encode(), at]))
    rows = "".join(f"{item}-{sensor},{sensor},{item}\n" for item, sensor, _ in presses)
    return pack("touch", write(folder / "table.csv", f"touch,sensor,item\n{rows}"), out=folder / "packed")


@pytest.fixture
def lab(tmp_path):
    presses = [
        ("cup", "a", 6),
        ("cup", "b", 4),
        ("cup", "c", 1),
        ("pen", "a", 5),
        ("mat", "a", 4),
        ("mat", "b", 2),
    ]
    return recordings(tmp_path / "lab", presses)


def ids(dataset, rows):
    return sorted(dataset[int(row)].fields["id"] for row in rows)


def test_anchors_need_another_sensor_and_skip_the_first_three_frames(lab, tmp_path):
    assert not anchors(recordings(tmp_path / "lone", [("cup", "a", 4), ("cup", "b", 4)]))
    found, cup = anchors(lab), ["cup-a#3", "cup-a#4", "cup-a#5", "cup-b#3"]
    assert ids(lab, found["clip-triplets"]) == cup
    assert ids(lab, found["still-triplets"]) == [*cup, "cup-c", "mat-a#3", "mat-b#0", "mat-b#1"]


def test_partners_are_uniform_follow_the_seed_and_read_no_shard(lab, tmp_path, monkeypatch):
    other = recordings(tmp_path / "other", [("cup", "b", 3)])
    anchor = next(sample for sample in lab if sample.fields["id"] == "cup-a#3")
    with monkeypatch.context() as patch:
        patch.delattr(ShardFiles, "read")
        partners = Partners([other, lab], "stills")
        drawn = [partners.draw(anchor, np.random.default_rng(seed)) for seed in [0, *range(1400)]]
    assert [sample.row for sample in drawn[0]] == [sample.row for sample in drawn[1]]
    positives, negatives = (
        Counter((one.dataset is lab, one.fields["id"]) for one in side) for side in zip(*drawn, strict=True)
    )
    assert {name[:5] for _, name in positives} == {"cup-b", "cup-c"} and len(positives) == 5
    assert {(own, name[:3]) for own, name in negatives} == {(True, "pen"), (True, "mat"), (False, "cup")}
    assert len(negatives) == 5 + 6 + 3
    for counts in (positives, negatives):
        assert max(counts.values()) < 1.5 * min(counts.values())


def test_a_damaged_partner_is_drawn_again(make_engine, lab):
    flip_byte(lab.path / "shard-000000.tar", picture([*b"cupc", 0])[-40:])
    engine, context = make_engine(data=lab.path), Context(True, "still-triplets")
    engine.start_training([lab])
    samples = {sample.fields["id"]: sample for sample in lab}
    for seed in range(20):
        assert len(engine.prepare(samples["cup-b#3"], np.random.default_rng(seed), context).touches) == 3
    with pytest.raises(BadSample, match="checksum"):
        engine.prepare(samples["cup-c"], np.random.default_rng(0), context)


def test_stage_2_has_four_streams_with_half_size_triplet_batches(touches, lab):
    def batches(*settings):
        names = [f"data.train=[{touches / 'train'}, {lab.path}]", "data.train.packed.repeat=3"]
        recipe = load_recipe(
            "touch-align/tiny", ["train.global_batch=8", "train.micro_batch=4", *names, *settings]
        )
        mixture = Mixture(recipe, {"train": Dataset(touches / "train"), "packed": lab})
        return {stream.name: (stream.order.size, stream.order.batch) for stream in mixture.streams}

    paired = {"stills": (300 + 3 * 22, 8), "clips": (120 + 3 * 7, 8)}
    assert batches() == paired | {"still-triplets": (120 + 3 * 8, 4), "clip-triplets": (120 + 3 * 4, 4)}
    assert batches("objective.stage=1") == batches("objective.matching=0") == paired


def test_each_kind_decodes_its_own_frames(make_engine, touches, monkeypatch):
    engine, asked, pictures = make_engine(), [], Sample.pictures
    monkeypatch.setattr(Sample, "pictures", lambda sample, at: asked.append(at) or pictures(sample, at))
    expected = {"clips": [0, 1, 2, 3], "clip-triplets": [1, 2, 3], "still-triplets": [3], "clip": [0, 1, 2]}
    for kind, positions in expected.items():
        asked.clear()
        batch = batch_of(engine, touches / "train", [0], kind=kind)
        assert asked[0] == positions and batch["touch"].shape[:2] == (
            3 if "triplets" in kind else 1,
            len(positions),
        )


@pytest.mark.parametrize(
    ("settings", "share"),
    [
        ((), 0.375),
        (("objective.universal_start=0.6", "objective.universal_end=1"), 0.8),
        (("objective.universal=off",), 0),
    ],
)
def test_the_universal_ramp_and_a_triplets_one_draw(make_engine, touches, settings, share):
    engine, sample = make_engine(*settings), Dataset(touches / "train")[0]
    context = Context(True, "still-triplets", progress=0.5)
    batch = engine.collate(
        [engine.prepare(sample, np.random.default_rng(at), context) for at in range(200)], None, context
    )
    universal = batch["sensors"].view(3, -1) == UNIVERSAL_ROW
    assert (universal == universal[0]).all() and universal.float().mean() == pytest.approx(share, abs=0.08)
    measures = engine.losses(lively_model(engine), batch).measures
    assert float(measures["universal_chance"][0]) == pytest.approx(share)
    assert UNIVERSAL_ROW not in batch_of(engine, touches / "train", range(30), False, kind="clips")["sensors"]


def plain_jitter(frame, amounts, order):
    """On [pixels, 3], with the standard library's colour wheel."""
    for change in order:
        amount, grey = amounts[change], frame @ [[0.299], [0.587], [0.114]]
        if change == 3:
            wheel = [colorsys.rgb_to_hsv(*pixel) for pixel in frame]
            frame = np.array([colorsys.hsv_to_rgb((hue + amount) % 1, *rest) for hue, *rest in wheel])
        else:
            frame = ((1 + amount) * frame - amount * (0, grey.mean(), grey)[change]).clip(0, 1)
    return frame


def test_batched_jitter_equals_one_frame_at_a_time():
    rng = np.random.default_rng(0)
    pixels = rng.integers(0, 256, (12, 2, 4, 4, 3), np.uint8)
    jitters = [colours.draw("full", rng) for _ in range(12)]
    pixels[:, :, 0, 0], pixels[:, :, 0, 1] = 0, 77
    images = colours.jittered(colours.to_images(torch.from_numpy(pixels)), colours.collate(jitters))
    expected = [
        [plain_jitter(frame.reshape(-1, 3) / 255, *jitter) for frame in clip]
        for clip, jitter in zip(pixels, jitters, strict=True)
    ]
    np.testing.assert_allclose(images.movedim(2, -1).flatten(2, 3), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("photos", "texts"), [("0000", "0000"), ("0110", "0000"), ("0000", "1001"), ("1100", "0110")]
)
def test_missing_modalities_cost_nothing_and_every_module_still_runs(make_engine, touches, photos, texts):
    engine = make_engine("objective.mae=false")
    context = Context(False, "stills")
    dataset = Dataset(touches / "train")
    whole = (
        sample for sample in dataset if sample.photo and "caption" in sample.fields and sample.row % 5 == 0
    )
    examples = [engine.prepare(next(whole), np.random.default_rng(0), context) for _ in range(4)]
    for example, photo, text in zip(examples, photos, texts, strict=True):
        example.photo, example.tokens = example.photo if int(photo) else None, example.tokens * int(text)
    batch, model = engine.collate(examples, None, context), lively_model(engine)
    assert len(batch["photos"]) == max(1, photos.count("1"))
    assert len(batch["aligned"]) == max(1, bin(int(photos, 2) | int(texts, 2)).count("1"))

    sums, counts = with_contrasts(engine.losses(model, batch)).sums, engine.counts(batch)
    both = bin(int(photos, 2) & int(texts, 2)).count("1")
    assert [counts[term] for term in sums] == [photos.count("1"), both, texts.count("1")]
    assert [bool(total) for total in sums.values()] == [counts[term] > 1 for term in sums]
    sum(sums.values()).backward()
    reached = {name for name, parameter in model.named_parameters() if parameter.grad is not None}
    trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    assert trained - reached == {"matcher.weight", "matcher.bias"}


def test_distinct_captions_pass_the_text_tower_together_whatever_came_before(make_engine):
    captions, calls, cpu = make_engine().captions, [], torch.device("cpu")
    texts = [
        captions.encode(text) for text in ("a small disc on a disc", "A LARGE disc", "disc", "a large disc")
    ]
    alone = torch.cat([captions.embeddings([text], cpu) for text in texts])
    captions.tower.on(cpu).text_projection.register_forward_hook(lambda *call: calls.append(len(call[2])))
    together = captions.embeddings(texts, cpu)
    assert calls == [3] and not torch.allclose(together[0], together[1], atol=1e-3)
    torch.testing.assert_close(together, alone)
    assert torch.equal(together, make_engine().captions.embeddings(texts, cpu))
    with pytest.raises(BadSample, match="40 ids"):
        captions.tokens_of({"tokens": [49406, 320, 49407]})


def test_the_logit_scale_is_bounded(make_engine, touches):
    model = lively_model(engine := make_engine())
    model.log_scale.data.fill_(30)
    pairs = engine.pairs(model, batch_of(engine, touches / "train", kind="clips"))
    assert pairs["touch_text"].scale.item() == pytest.approx(100)


def test_a_long_or_short_clip_gives_four_frames():
    class Clip:
        frame_count = 10

    assert data.window(Clip, None, training=False) == [3, 4, 5, 6]
    assert {data.window(Clip, np.random.default_rng(seed), training=True)[0] for seed in range(60)} == set(
        range(7)
    )
    Clip.frame_count = 3
    assert data.window(Clip, None, training=True) == [0, 1, 2, 2]


def test_a_probe_learns_the_same_bits_on_any_number_of_threads(make_engine):
    config = make_engine().recipe.probe.resolved().model_copy(update={"batch": 2048})
    data = Labelled(torch.randn(4096, 771), [str(row % 45) for row in range(4096)])
    before, learned = torch.get_num_threads(), []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        classifier = Classifier(data, config)
        classifier.train_epoch(data, 0)
        learned.append(classifier.snapshot()[0])
    torch.set_num_threads(before)
    assert learned[0].any() and torch.equal(*learned)
