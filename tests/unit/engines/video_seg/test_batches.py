"""From samples to losses."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from data_tools.errors import BadSample, UserError
from data_tools.shards.record import Record
from ds_train.engines.video_seg import data, warps
from ds_train.engines.video_seg.config import Inputs
from ds_train.engines.video_seg.data import mirrored
from ds_train.engines.video_seg.networks.mask_head import mask_logits
from ds_train.engines.video_seg.predict import mask_png
from ds_train.modeling.weight_sources import starting_weights
from ds_train.task import Context
from tests.support import referring
from tests.support.datasets import encoded, pack
from tests.support.engines import batch_of, engine_of, lively_model
from tests.support.helpers import SMALL_SEG, dataset_of, picture


def example(seed, shape, sentence, visible=(1, 1, 1)):
    rng, masks = np.random.default_rng(seed), np.zeros((3, *shape), bool)
    masks[:, 5 : 20 + seed, 8:30] = np.array(visible)[:, None, None]
    return data.Example(rng.integers(0, 256, (3, *shape, 3), np.uint8), masks, sentence)


def collated(engine, *examples):
    return engine.collate(list(examples), np.random.default_rng(0), Context(True, "clips"))


def test_flips_swap_whole_words_half_of_the_time(engine, referred):
    assert (
        mirrored("The Bright one, LEFT of the right-most leftover")
        == "the bright one, right of the left-most leftover"
    )
    plain, flipped = batch_of(engine, referred / "train", [0], False, kind="clips"), 0
    for seed in range(200):
        batch = batch_of(engine, referred / "train", [0], seed=seed, kind="clips")
        is_flipped = (batch["frames"][0, 0, 0] != plain["frames"][0, 0, 0]).any()
        assert is_flipped == (batch["frames"][0, 0, 0].flip(0) == plain["frames"][0, 0, 0]).all()
        flipped += bool(is_flipped)
    assert 80 < flipped < 120
    one = example(0, (40, 50), "left").flipped()
    assert one.sentence == "right" and data.box_of(one.masks[0]) == pytest.approx(
        [30.5 / 50, 12 / 40, 21 / 50, 14 / 40]
    )


@pytest.mark.parametrize(
    ("shape", "wanted"), [((720, 1280), (360, 640)), ((100, 400), (160, 640)), ((64, 48), (480, 360))]
)
def test_the_short_side_is_met_unless_the_long_one_would_pass_its_limit(shape, wanted):
    assert data.input_shape(shape, Inputs()) == wanted


def test_warps_move_masks_with_pixels_and_follow_the_seed():
    mask = np.zeros((120, 160), bool)
    mask[30:90, 40:110] = True
    pixels = np.repeat(mask[..., None] * np.uint8(255), 3, axis=2)
    (frames, masks), (again, _) = (warps.warped_clip(pixels, mask, 8, np.random.default_rng(1)) for _ in "ab")
    assert np.array_equal(frames, again) and [np.array_equal(one, pixels) for one in frames].count(True) == 1
    assert len({one.tobytes() for one in masks}) == 8 and ((frames[..., 0] > 127) == masks).mean() > 0.995


def test_each_kind_of_sample_makes_its_batch(referred, tmp_path):
    engine = engine_of(
        "video-seg/tiny", [*SMALL_SEG, "inputs.frames=8", "model.classes=2"], referred / "val", tmp_path
    )
    referring.expressions(tmp_path, "train", {"short": 3})
    short = batch_of(
        engine, pack("ref-youtube-vos", tmp_path, out=tmp_path / "short").path, [0, 1], False, kind="clips"
    )
    assert short["labels"].tolist() == [1, 0] and short["frames"].shape == (2, 8, 42, 52, 3)
    assert (short["frames"][:, 2:] == short["frames"][:, 2:3]).all()
    assert engine.losses(lively_model(engine), short).sums["label"] > 0

    engine = engine_of("video-seg/tiny", [*SMALL_SEG, "inputs.frames=8"], referred / "val", tmp_path)
    stills = pack("refcoco", referring.refcoco(tmp_path), "--no-shuffle", out=tmp_path / "stills").path
    assert batch_of(engine, stills)["masks"].shape == (4, 8, 42, 64)
    still = batch_of(engine, stills, training=False)
    assert still["sizes"].tolist() == [[52, 42]] * 2 + [[64, 42]] * 2
    # From the first mask pixel to the last, once resized: columns 5 to 20 and rows 11 to 25.
    assert still["boxes"][0, 0].tolist() == pytest.approx([12.5 / 52, 18 / 42, 15 / 52, 14 / 42])

    referring.a2d(tmp_path)
    keyed = batch_of(
        engine,
        pack("a2d", tmp_path, "--split=test", out=tmp_path / "a2d").path,
        range(3),
        False,
        kind="keyframes",
    )
    bars = (keyed["frames"][:, :, 0, :, 0] > 150).float().argmax(dim=-1) * 64 / 56 / 2
    wanted = torch.tensor([1, 14, 22])[:, None] + torch.arange(-4, 4)
    assert torch.equal(bars.round().long(), wanted.clamp(0, 23))
    assert engine.counts(keyed)["dice"] == 3 and lively_model(engine)(keyed)[0].logits.shape[2] == 1


@torch.no_grad()
def test_a_clip_does_not_depend_on_its_neighbours(engine):
    model = lively_model(engine)
    small = example(0, (40, 50), "the star")
    large = example(1, (70, 66), "the red star")
    others = [
        example(2, (70, 66), "a long one: the blue thing that goes up", (0, 1, 0)),
        example(3, (33, 60), "the", (0, 0, 0)),
    ]

    def outputs(at, *examples):
        tracks, sentences = model(collated(engine, *examples))
        masks = mask_logits(tracks.features, tracks.kernels, tracks.centres)
        return sentences[at], *(one[:, at] for one in (tracks.logits, tracks.boxes, masks))

    torch.testing.assert_close(outputs(0, large), outputs(2, *others, large), atol=1e-3, rtol=1e-4)
    torch.testing.assert_close(outputs(0, small, large), outputs(1, others[0], small), atol=1e-3, rtol=1e-4)

    together = engine.losses(model, collated(engine, large, others[0])).sums
    apart = [engine.losses(model, collated(engine, one)).sums for one in (large, others[0])]
    torch.testing.assert_close(
        together, {term: apart[0][term] + apart[1][term] for term in together}, atol=1e-4, rtol=1e-4
    )
    assert all(one.isfinite() for one in engine.losses(model, collated(engine, *others)).sums.values())


def test_every_parameter_learns_at_its_group_s_rate(referred, tmp_path):
    for frozen in (True, False):
        settings = [
            *SMALL_SEG,
            f"model.text.frozen={frozen}",
            "model.video.lr_scale=0.1",
            "model.text.lr_scale=0.05",
        ]
        engine = engine_of("video-seg/tiny", settings, referred / "train", tmp_path)
        model = lively_model(engine)
        sum(engine.losses(model, collated(engine, example(0, (70, 66), "the star"))).sums.values()).backward()
        for name, parameter in model.named_parameters():
            part = name.partition(".")[0]
            assert (parameter.grad is None) == (frozen and part == "text"), name
            assert engine.parameter_group(name).lr_scale == {"backbone": 0.1, "text": 0.05}.get(part, 1)


def test_fine_tuning_keeps_all_but_the_class_heads(export, referred, tmp_path):
    settings = [*SMALL_SEG, f"init.weights={export}", "model.classes=65"]
    with pytest.raises(UserError, match=r"(?s)class_heads.*init\.replace"):
        starting_weights(engine_of("video-seg/tiny", settings, referred / "val", tmp_path))
    engine = engine_of("video-seg/tiny", [*settings, "init.replace=class_heads"], referred / "val", tmp_path)
    fresh = engine.build_model().state_dict().keys() - starting_weights(engine).keys()
    assert fresh and all(name.startswith("class_heads.") for name in fresh)


@pytest.mark.parametrize(
    ("fields", "masks", "message"),
    [
        ({"caption": " "}, [mask_png(referring.objects_at(0))], "no sentence"),
        (
            {"caption": "it", "object": "first"},
            [mask_png(referring.objects_at(0))],
            "object must be a whole number",
        ),
        ({"caption": "it"}, [encoded(Image.new("L", (9, 9)))], "a mask is 9×9, but its frame is 40×32"),
        ({"caption": "it"}, [], "no mask"),
    ],
)
def test_a_bad_sample_says_why(engine, tmp_path, fields, masks, message):
    record = Record(fields, [("jpg", picture(0))], masks=[("png", mask) for mask in masks])
    with pytest.raises(BadSample, match=message):
        batch_of(engine, dataset_of(Path(tmp_path, "data"), [record]).path, [0])
