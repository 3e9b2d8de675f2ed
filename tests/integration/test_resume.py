"""Stop a run on one layout and finish it on another."""

import itertools
import shutil
from functools import partial

import numpy as np
import pytest

from tests.support.helpers import at_most, curve, tensors
from tests.support.many_runs import train_all
from tests.support.toy_config import toy_recipe

STAGES = ["zero0", "zero1", "zero2", "zero3"]
OFFLOAD = ["zero2-offload", "zero3-offload"]
# A step has three micro-batches, so two ranks need a filler.
WORLDS = sorted({at_most(world) for world in (1, 2, 3)})
LAYOUTS = list(itertools.product(WORLDS, STAGES))
ALL_LAYOUTS = list(itertools.product(WORLDS, STAGES + OFFLOAD))
# Every layout before and after, and every change of world size; and one unchanged layout at each size.
COVERING = [
    *(
        ("fp32", (world, STAGES[at]), (WORLDS[(row + at) % len(WORLDS)], STAGES[(at + 1) % 4]))
        for row, world in enumerate(WORLDS)
        for at in range(4)
    ),
    *(("fp32", layout, layout) for layout in zip(WORLDS, STAGES[::-1], strict=False)),
]
# All pairs in fp32. With offload or 16 bits, each layout goes to itself and to another stage and world size.
EVERYTHING = [
    *itertools.product(["fp32"], LAYOUTS, LAYOUTS),
    *(
        (precision, layout, ALL_LAYOUTS[(at + shift) % len(ALL_LAYOUTS)])
        for precision in ("fp32", "bf16", "fp16")
        for at, layout in enumerate(ALL_LAYOUTS)
        for shift in (0, 8)
    ),
]
# The design's tolerance for fp32. For 16 bits, as far as test_rules.py lets such a run lie from fp32.
TOLERANCE = {"fp32": 1e-4, "bf16": 0.03, "fp16": 0.003}
STOP = 7


def name_of(*parts):
    return "_".join("-".join(map(str, part)) if isinstance(part, tuple) else part for part in parts)


def run_matrix(clips, root, moves):
    def recipe(precision, layout, folder, **changes):
        settings = {"deepspeed": layout[1], "precision": precision, "checkpoint": {"keep_lowest": "loss"}}
        return toy_recipe(clips, root / folder, **settings, eval={"every": 5}, **changes)

    # Ranks start for each world size in turn, and again for those that follow a larger one.
    plans = {(turn, world): [] for turn in (0, 1) for world in WORLDS}
    for precision, before in dict.fromkeys(move[:2] for move in moves):
        plans[0, before[0]].append(
            recipe(precision, before, name_of("half", precision, before), run={"stop_after": STOP})
        )
        plans[0, before[0]].append(recipe(precision, before, name_of("whole", precision, before)))
    for precision, before, after in moves:
        half = root / name_of("half", precision, before)
        resumed = name_of("resumed", precision, before, after)
        plans[after[0] < before[0], after[0]] += [
            partial(shutil.copytree, half, root / resumed),
            recipe(precision, after, resumed),
        ]
        if before != after:  # A branch saves at once, which shows what the new layout was given.
            branch = {"init": {"branch": str(half)}, "run": {"stop_after": STOP}}
            plans[after[0] < before[0], after[0]].append(
                recipe(precision, after, f"loaded-{resumed}", **branch)
            )
    for (_, world), plan in plans.items():
        assert not plan or not any(report["error"] for report in train_all(world, plan))
    return root


@pytest.fixture(scope="module")
def covering(clips, tmp_path_factory):
    return run_matrix(clips, tmp_path_factory.mktemp("covering"), COVERING)


@pytest.fixture(scope="module")
def everything(clips, tmp_path_factory):
    return run_matrix(clips, tmp_path_factory.mktemp("everything"), list(dict.fromkeys(EVERYTHING)))


def assert_same_run(root, precision, before, after):
    whole = root / name_of("whole", precision, before)
    resumed = root / name_of("resumed", precision, before, after)
    for key in ("step", "lr/rare", "loss_scale") if precision == "fp16" else ("step", "lr/rare"):
        assert curve(resumed, key) == curve(whole, key), key
    keys = ("loss", "grad_norm", "epoch_mean/loss", "eval/val/loss")
    if before == after:
        assert [curve(resumed, key) for key in keys] == [curve(whole, key) for key in keys]
        np.testing.assert_equal(tensors(resumed), tensors(whole))
    else:
        loaded = resumed.with_name(f"loaded-{resumed.name}")
        np.testing.assert_equal(tensors(loaded), tensors(root / name_of("half", precision, before)))
        for key in keys if precision == "fp32" else ("loss", "eval/val/loss"):
            assert curve(resumed, key) == pytest.approx(curve(whole, key), rel=TOLERANCE[precision]), key
    best = 5 * (1 + np.argmin(curve(resumed, "eval/val/loss")))
    assert (resumed / "checkpoints" / "best-val-loss").read_text() == f"step-{best:08d}"


def test_the_subset_covers_every_layout_and_change_of_world_size():
    assert {move[1] for move in COVERING} == {move[2] for move in COVERING} == set(LAYOUTS)
    assert {(before[0], after[0]) for _, before, after in COVERING} == set(itertools.product(WORLDS, WORLDS))


@pytest.mark.parametrize("move", COVERING, ids=lambda move: name_of(*move))
def test_a_moved_run_is_the_uninterrupted_one(covering, move):
    assert_same_run(covering, *move)


@pytest.mark.full
@pytest.mark.parametrize("move", list(dict.fromkeys(EVERYTHING)), ids=lambda move: name_of(*move))
def test_every_move(everything, move):
    assert_same_run(everything, *move)
