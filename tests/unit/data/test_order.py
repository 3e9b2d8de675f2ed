import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import remote
from benchmarks.mixing import clumping, epoch_labels
from benchmarks.packing import sorted_table
from data_tools.packing.writer import PackOptions, write_dataset
from data_tools.reader import Dataset
from data_tools.sources import table
from ds_train.data.order import WINDOW_BLOCKS, Permutation, StreamOrder
from ds_train.run.state import RunState


def epoch_rows(order, epoch, slots=None):
    steps = range(epoch * order.steps_per_epoch, (epoch + 1) * order.steps_per_epoch)
    return [row for step in steps for row in order.rows(step, slots or range(order.batch))]


@st.composite
def orders(draw):
    lanes, width = draw(st.integers(1, 4)), draw(st.integers(1, 9))
    size = draw(st.integers(lanes * width, 100) | st.integers(1000, 2500))
    return StreamOrder(size, lanes * width, lanes, draw(st.integers(0, 2**62)), draw(st.sampled_from([1, 2])))


@given(st.integers(1, 600), st.integers(0, 2**63))
def test_a_permutation_is_one(size, seed):
    assert sorted(Permutation(size, seed)) == list(range(size))


def test_small_permutations_are_even():
    counts = np.zeros((5, 5))
    for seed in range(4000):
        counts[range(5), list(Permutation(5, seed))] += 1
    assert np.abs(counts / 4000 - 0.2).max() < 0.025


@given(orders(), st.integers(0, 10**6))
def test_an_epoch_repeats_nothing_and_drops_other_rows_than_the_next(order, epoch):
    dropped = []
    for rows in (epoch_rows(order, epoch), epoch_rows(order, epoch + 1)):
        assert len(set(rows)) == len(rows)
        dropped.append(set(range(order.size)) - set(rows))
        assert len(dropped[-1]) == order.size - len(rows) < order.batch
    assert not dropped[0] & dropped[1]
    assert set(order.left_out(epoch)) == dropped[0]


@given(orders(), st.integers(0, 10**7))
def test_a_slot_has_its_row_whoever_asks(order, step):
    alone = [row for slot in range(order.batch) for row in order.rows(step, range(slot, slot + 1))]
    assert alone == order.rows(step, range(order.batch))


def test_epochs_and_seeds_differ():
    first, second = StreamOrder(64, 8, 2, 0), StreamOrder(64, 8, 2, 1)
    assert len({tuple(epoch_rows(order, epoch)) for order in (first, second) for epoch in (0, 1)}) == 4


def test_a_lane_reads_whole_blocks_a_window_at_a_time():
    order = StreamOrder(10**9, 8192, 1024, 0, version=2)
    steps = order.block_rows * WINDOW_BLOCKS // 8
    rows = np.array([order.rows(step, range(8)) for step in range(steps)])
    assert (
        len(np.unique((rows - order.left_out(0)[-1] - 1) % order.size // order.block_rows))
        <= WINDOW_BLOCKS + 2
    )
    assert np.median(np.ptp(rows, axis=1)) > 10**8  # Yet each micro-batch spans the dataset.


@pytest.mark.parametrize(
    ("version", "rows"),
    [
        (1, "1239 65773 71836 8516 5508 80938 25469 93209"),
        (2, "57737 59328 61191 55251 72848 33216 21934 79870"),
    ],
)
def test_a_version_of_the_order_never_changes(version, rows):
    # Saved runs resume from a step number alone, so another order would repeat and skip their data.
    assert StreamOrder(100_000, 8, 2, 7, version).rows(12_345_678, range(8)) == list(map(int, rows.split()))


@pytest.mark.parametrize("lane_rows", [4096 + 64, 8192 + 448])
def test_sorted_classes_mix_as_well_at_the_end_of_an_epoch(lane_rows):
    def classes_in_a_batch(version, step):
        batches = (StreamOrder(lane_rows, 32, 1, seed, version).rows(step, range(32)) for seed in range(60))
        return np.mean([len({row * 20 // lane_rows for row in rows}) for rows in batches])

    last = lane_rows // 32 - 1
    assert classes_in_a_batch(2, last) == pytest.approx(classes_in_a_batch(1, last // 2), abs=0.7)
    assert classes_in_a_batch(1, last) < 9 < 15 < classes_in_a_batch(2, last)
    assert sorted(epoch_rows(StreamOrder(lane_rows, 32, 1, 0, version=2), 0)) == list(range(lane_rows))


def test_a_source_sorted_by_class_mixes_as_under_a_full_shuffle(tmp_path, tmp_path_factory):
    packed = tmp_path_factory.mktemp("order") / "packed"
    source = table.source([str(sorted_table(tmp_path, 4000, 20))])
    write_dataset(source, packed, PackOptions())
    labels = epoch_labels(Dataset(packed), batch=64, lanes=2)
    assert [clumping(labels, size) for size in (32, 64, 640)] == pytest.approx([1, 1, 1], abs=0.05)
    assert clumping(np.sort(labels), 64) > 15


@pytest.mark.parametrize("ranks", [2, 64])
def test_ranks_together_fetch_each_byte_once_in_whole_blocks(ranks):
    requests, fetched = remote.simulate(32_768, ranks)
    assert fetched == 32_768 * remote._SAMPLE_BYTES
    assert requests <= 32_768 / (20 if ranks == 2 else 3.9)


def test_a_run_that_was_saved_without_a_version_goes_on_in_the_first():
    header = Path(__file__).parents[2] / "released/files/stage0/checkpoints/step-00000004/ds-train.json"
    released = RunState(**json.loads(header.read_text())["state"])
    assert RunState(**released.to_json()).order_version == 1
    assert RunState(**replace(RunState(), step=4).to_json()).order_version == 2
