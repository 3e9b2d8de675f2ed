"""A branch with another batch goes on with each sample once in that epoch."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ds_train.data.mixture import Mixture
from ds_train.data.order import StreamOrder
from ds_train.data.rebatching import continued
from ds_train.run.branch import _mixture_start
from ds_train.run.folder import Run
from ds_train.run.recipe_changes import changes
from tests.support.toy_config import toy_recipe

BATCHES = st.tuples(st.integers(1, 4), st.integers(1, 6))


@given(st.integers(24, 150), st.lists(st.tuples(BATCHES, st.integers(0, 12)), max_size=3), BATCHES)
def test_an_epoch_has_each_row_once_however_often_the_batch_changes(size, earlier, last):
    orders = [
        StreamOrder(size, lanes * width, lanes, 5, 2) for lanes, width in [*(b for b, _ in earlier), last]
    ]
    lengths = [*(steps for _, steps in earlier), 2 * orders[-1].steps_per_epoch]
    order, position, epochs, largest_batch = orders[0], 0, {}, max(one.batch for one in orders)
    for after, steps in zip(orders, lengths, strict=True):
        order, position = continued(order, position, after)
        for step in range(position, position + steps):
            epochs.setdefault(step // order.steps_per_epoch, []).extend(order.rows(step, range(order.batch)))
        position += steps
    assert all(len(set(rows)) == len(rows) for rows in epochs.values())
    assert all(size - len(rows) < largest_batch for rows in list(epochs.values())[:-1])


def mixture_of(recipe, start=None):
    return Mixture(recipe, Run(recipe).train, start)


def branched(parent, step, recipe, start=None):
    """The branch's mixture, and its `mixture_start`."""
    header = {
        "step": step,
        "state": {"mixture_start": start},
        "stream_steps": parent.stream_steps(step),
        "identity": Run(parent.recipe).identity,
    }
    start = _mixture_start(header, changes(header["identity"], Run(recipe).identity))
    return mixture_of(recipe, start), start


def picks(mixture, first, last):
    found = []
    for step in range(first, last + 1):
        stream, own_step = mixture.draw(step)
        for index in range(mixture.recipe.train.micro_batches):
            found += stream.picks(own_step, index)
    return found


def test_epochs_end_where_the_samples_do(clips, tmp_path):
    def recipe(batch):
        return toy_recipe(clips, tmp_path, train={"steps": None, "epochs": 2, "global_batch": batch})

    parent = mixture_of(recipe(12))
    child, start = branched(parent, 8, recipe(8))  # 104 of 200 samples are left: 13 steps.
    assert sorted(pick.row for pick in picks(parent, 1, 8) + picks(child, 9, 21)) == list(range(200))
    assert [step for step in range(9, 47) if child.is_due("1 epochs", step)] == [21, 46]
    assert (child.epoch(8), child.epoch(21), child.total_steps) == (0.48, 1, 46)

    grandchild, _ = branched(child, 11, recipe(40), start)  # 80 are left.
    rows = [pick.row for pick in picks(parent, 1, 8) + picks(child, 9, 11) + picks(grandchild, 12, 13)]
    assert sorted(rows) == list(range(200))
    assert (grandchild.epoch(13), grandchild.total_steps) == (1, 18)
    assert sorted(pick.row for pick in picks(grandchild, 14, 18)) == list(range(200))


@pytest.mark.parametrize("mix", ["sequential", "pooled", "weighted"])
def test_each_dataset_of_a_mixture_goes_on_where_it_was(clips, tmp_path, mix):
    def recipe(batch):
        data = {"train": [str(clips / "val"), str(clips / "train")], "mix": mix}
        return toy_recipe(clips, tmp_path, data=data, train={"global_batch": batch, "micro_batch": 2})

    parent = mixture_of(recipe(4))
    child, _ = branched(parent, 3, recipe(2))
    assert child.epoch(108) == 1  # Of 222 samples, 210 were left.
    counts = Counter(picks(parent, 1, 3) + picks(child, 4, 108))
    assert len(counts) == 222 and set(counts.values()) == {1}
