"""From outlines to tokens and losses, and back."""

import numpy as np
import pytest
import shapely
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from data_tools.geo import outlines
from data_tools.media import rle
from data_tools.shards.record import Record
from ds_train.engines.polygon import augment
from ds_train.engines.polygon.sequences import Coding, in_reading_order, signed_area
from ds_train.task import Context
from tests.support import maps
from tests.support.datasets import encoded
from tests.support.engines import batch_of, engine_of, lively_model
from tests.support.helpers import SMALL_POLYGON, dataset_of

RINGS = st.lists(st.tuples(st.floats(0, 224), st.floats(0, 224)), min_size=3, max_size=7).map(np.array)


def tile(folder, segmentations, picture=None):
    fields = {"instances": [{"segmentation": one} for one in segmentations]}
    return dataset_of(
        folder, [Record(fields, [("png", encoded(picture or Image.new("RGB", (100, 80))))])]
    ).path


def shapes_of(engine, batch):
    return outlines.assembled(engine.coding.rings(batch["tokens"][0].numpy(), batch["successors"][0].numpy()))


@given(st.lists(st.lists(RINGS, min_size=1, max_size=2), max_size=6), st.integers(3, 40))
def test_polygons_come_back_from_their_tokens(buildings, slots):
    coding, kept = Coding(224, slots), []
    tokens, successors, dropped = coding.target(buildings)
    for rings in buildings:
        kept += [rings] if sum(len(ring) for one in [*kept, rings] for ring in one) <= slots else []
    assert sorted(successors) == list(range(slots)) and dropped == len(buildings) - len(kept)
    for found, ring in zip(
        coding.rings(tokens, successors), [ring for one in kept for ring in one], strict=True
    ):
        np.testing.assert_allclose(found, ring, atol=0.503, rtol=0)


@given(st.lists(st.lists(RINGS, min_size=1, max_size=2), max_size=4))
def test_reading_order_keeps_each_outline(buildings):
    def edges(rings):
        return sorted(
            sorted(pair)
            for ring in rings
            for pair in zip(ring.tolist(), np.roll(ring, 1, 0).tolist(), strict=True)
        )

    ordered = in_reading_order(buildings)
    assert sorted(map(edges, ordered)) == sorted(map(edges, buildings))
    assert [rings[0][0, 1] for rings in ordered] == sorted(rings[0][:, 1].min() for rings in buildings)
    assert all(signed_area(ring) > -1e-6 for rings in ordered for ring in rings)


def test_cycles_skip_slots_past_the_end_and_short_ones_are_dropped():
    tokens = np.array([10, *range(10), 9, 9, 11, 12, 12, 12, 12])
    (ring,) = Coding(10, 8).rings(tokens, np.array([4, 1, 0, 5, 7, 3, 6, 2]))
    assert (ring * 0.9).round().tolist() == [[1, 0], [9, 8], [5, 4]]


@pytest.mark.parametrize("quarters", range(4))
@pytest.mark.parametrize("angle", [0, 0.4, 2.5])
def test_corners_move_exactly_with_the_pixels(angle, quarters):
    y, x = np.mgrid[:90, :120] + 0.5
    spot = (255 * np.exp(-((x - 31) ** 2 + (y - 60) ** 2) / 40)).round().astype(np.uint8)
    pixels, matrix = augment.rotate(np.dstack([spot] * 3), 96, angle, quarters)
    centre = [np.average(axis + 0.5, weights=pixels[..., 0]) for axis in np.mgrid[:96, :96][::-1]]
    assert centre == pytest.approx((31 - 60, 60 - 45) @ matrix + 48, abs=0.03)
    assert abs(np.array([(60, 45), (60, -45)]) @ matrix).max(axis=0) == pytest.approx([48, 48])


def test_augmented_tokens_outline_the_augmented_buildings(tmp_path):
    engine = engine_of(
        "polygon/vit-s8", ["model.encoder.pretrained=null", "inputs.recolour=false"], None, tmp_path
    )
    rings = [[ring.ravel().tolist() for ring in outlines.rings_of(one)] for one in maps.BUILDINGS[:2]]
    path = tile(tmp_path / "tile", rings, Image.fromarray(255 * maps.mask_of(maps.BUILDINGS[:2])))
    batches = [batch_of(engine, path, [0], seed=seed) for seed in range(8)]
    for batch in batches:
        assert (
            maps.iou(shapes_of(engine, batch), outlines.traced(batch["pixels"][0, ..., 0].numpy() > 127))
            > 0.96
        )
    assert len({batch["pixels"].numpy().tobytes() for batch in batches}) > 5


def test_recolouring_follows_the_seed_and_is_grey_four_times_in_ten():
    pixels = np.broadcast_to(np.uint8([200, 90, 40]), (16, 16, 3))
    results = [augment.jitter_colours(pixels, np.random.default_rng(seed)) for seed in [*range(300), 0]]
    assert np.array_equal(results[0], results[-1])
    assert np.mean([np.ptp(one.mean(axis=(0, 1))) < 3 for one in results]) == pytest.approx(0.4, abs=0.07)


def test_every_way_to_write_a_building_gives_its_outline(engine, tmp_path):
    outside, hole = (ring.ravel().tolist() for ring in outlines.rings_of(maps.COURT))
    ways = [
        [[outside, hole]],
        [[outside + outside[:2], hole + hole[:2], [1, 1, 2, 2]], []],
        [rle.encode(maps.mask_of([maps.COURT]) > 0)],
    ]
    batches = [batch_of(engine, tile(tmp_path / str(at), way), [0], False) for at, way in enumerate(ways)]
    (first,), *others = (shapes_of(engine, batch) for batch in batches)
    assert len(first.interiors) == 1 and all(first.equals(other) for (other,) in others)
    assert [engine.counts(batch)["tokens"] for batch in batches] == [17] * 3


def test_empty_and_crowded_tiles_train(engine, tmp_path):
    huts = [[[x, 5, x + 9, 5, x + 9, 20, x, 20]] for x in range(0, 90, 12)]
    for name, way, tokens, dropped in [("empty", [[]], 1, (0, 0)), ("crowded", huts, 25, (5, 8))]:
        batch = batch_of(engine, tile(tmp_path / name, way), [0])
        outcome = engine.losses(lively_model(engine).train(), batch)
        assert engine.counts(batch)["tokens"] == tokens and outcome.measures["dropped_buildings"] == dropped
        assert all(one.isfinite() for one in outcome.sums.values())


def test_all_but_the_biases_before_a_norm_learn(engine, tiles):
    model = lively_model(engine).train()
    sum(engine.losses(model, batch_of(engine, tiles / "train")).sums.values()).backward()
    still = {name for name, parameter in model.named_parameters() if parameter.grad is None}
    assert still == {f"scorers.{scorer}.conv{layer}.bias" for scorer in (0, 1) for layer in (1, 2, 3)}


def test_pixels_are_normalised_only_on_request(tmp_path):
    for setting, wanted in [("false", [1, 1, 1]), ("true", [2.2489, 2.4286, 2.64])]:
        engine = engine_of(
            "polygon/tiny", [*SMALL_POLYGON, f"model.encoder.normalize={setting}"], None, tmp_path
        )
        model, white = lively_model(engine), torch.full((1, 32, 32, 3), 255, dtype=torch.uint8)
        torch.testing.assert_close(
            model.encode(white),
            model.encode(torch.ones(white.shape) * torch.tensor(wanted)),
            atol=1e-3,
            rtol=0,
        )


def test_matching_waits_for_its_epoch_in_training_only(tmp_path):
    engine = engine_of("polygon/tiny", [*SMALL_POLYGON, "objective.matching_from_epoch=2"], None, tmp_path)
    contexts = [Context(True, "stills", 1.99), Context(True, "stills", 2), Context(False, "stills")]
    assert [engine.weights(one)["matching"] for one in contexts] == [0, 10, 10]


@torch.no_grad()
@pytest.mark.parametrize("ending", [-9, 0.5, 1.5])
def test_cached_decoding_gives_the_uncached_tokens(engine, tiles, ending):
    model, coding = lively_model(engine), engine.coding
    model.decoder.output.bias[coding.size :] += ending
    features, steps = model.encode(batch_of(engine, tiles / "val", range(8))["pixels"]), []
    plain = torch.full((8, 1), coding.start)
    for _ in range(2 * coding.slots):
        plain = torch.cat(
            [plain, model.decoder.output(model.decoder(plain, features))[:, -1:].argmax(dim=-1)], dim=1
        )
    model.decoder.output.register_forward_hook(lambda *_: steps.append(1))
    lengths = [[*(row[1:] >= coding.size).tolist(), True].index(True) for row in plain]
    for found, row, length in zip(
        model.decoder.generate(features).tolist(), plain.tolist(), lengths, strict=True
    ):
        assert found == [*row[: length // 2 * 2 + 1], coding.end, *[coding.pad] * len(found)][: len(found)]
    assert len(steps) <= max(lengths) + 4 and (min(lengths) == 2 * coding.slots) == (ending < 0)


@torch.no_grad()
def test_tracing_joins_corners_by_the_best_permutation(engine, tiles):
    model, batch = lively_model(engine), batch_of(engine, tiles / "val")
    scores = torch.eye(engine.coding.slots)[batch["successors"]]
    scores[..., 0] += 5  # Every corner would rather have the first.
    model.decoder.generate, model.score = lambda _: batch["tokens"], lambda _: (scores, None)
    np.testing.assert_equal(
        model.trace(model.encode(batch["pixels"])),
        list(map(engine.coding.rings, batch["tokens"].numpy(), batch["successors"].numpy())),
    )


def test_rings_become_valid_buildings_with_holes():
    boxes = [
        (20, 20, 30, 30),
        (0, 0, 50, 50),
        (10, 10, 40, 40),
        (60, 0, 90, 20),
        (60, 0, 90, 21),
        (0, 60, 5, 70),
    ]
    rings = [outlines.rings_of(shapely.box(*box))[0] for box in boxes] + [
        np.array([(60, 60), (90, 90), (90, 60), (60, 90)])
    ]
    found = outlines.assembled(rings, min_area=50)
    assert all(one.is_valid for one in found) and [one.area for one in found] == [
        1600,
        630,
        600,
        225,
        225,
        100,
    ]
