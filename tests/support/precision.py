"""Compare a 16-bit run with the same run in fp32.

A few steps hardly change a loss, so losses alone would pass a run that learns nothing. The size of the
gradients and the way that the weights have moved are compared too.
"""

import json

import numpy as np

from ds_train.zero.ds_config import PRESETS
from tests.support.helpers import curve, rows_of, tensors

# For the built-in tasks, with room above the largest gaps measured on a CPU.
# AdamW moves a weight by its gradient's sign alone at first, so that rounding shows
# far more in the update than in the gradient.
LIMITS = {
    "bf16": {"loss": 0.02, "gradient": 0.12, "update": 0.7},
    "fp16": {"loss": 0.004, "gradient": 0.02, "update": 0.25},
}


def with_fp16(preset, path, **fp16):
    """Write a preset with these fp16 settings, and return the file's name."""
    path.write_text(json.dumps(json.loads(PRESETS[preset].read_text()) | {"fp16": fp16}))
    return str(path)


def update_gap(trained, expected, first):
    """The distance between two models, as a share of how far training moved the expected one from `first`.

    It is 1 for a model that has not moved.
    """

    def distance(weights):
        squares = (np.square(np.float64(weights[name]) - np.float64(expected[name])).sum() for name in first)
        return np.sqrt(sum(squares))

    return float(distance(trained) / distance(first))


def gaps_from_fp32(run, exact, start):
    """Relative differences between two runs. `start` is a checkpoint of the fp32 run's first step."""

    def largest(key, count=None):
        ours, theirs = np.array(curve(run, key)), np.array(curve(exact, key))
        assert len(ours) == len(theirs), key
        return float(abs(ours / theirs - 1)[:count].max())

    early = tensors(start)
    first = {name: tensor for name, tensor in early.items() if f"{name}:exp_avg" in early}
    return {
        "loss": max(largest("loss"), largest("eval/val/loss")),
        "first gradient": largest("grad_norm", 1),
        "update": update_gap(tensors(run), tensors(exact), first),
    }


def assert_follows_fp32(run, exact, start, loss, gradient, update):
    assert rows_of(run, "skipped") == []
    gaps = gaps_from_fp32(run, exact, start)
    print(run.name, gaps)
    limits = {"loss": loss, "first gradient": gradient, "update": update}
    assert all(gaps[key] <= limit for key, limit in limits.items()), (run.name, gaps, limits)
