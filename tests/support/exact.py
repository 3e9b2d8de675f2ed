"""Compare two runs to the bit."""

import numpy as np

from tests.support.helpers import rows_of, tensors

# These tell of the machine, and not of the run.
_TIMINGS = ("seconds", "per_second", "tflops", "utilization", "memory", "slowest_rank")


def changed(recipe, **sections):
    """A copy of a recipe with some keys of its sections changed."""
    values = recipe.model_dump()
    for key, value in sections.items():
        values[key] = values[key] | value if isinstance(value, dict) else value
    return type(recipe).model_validate(values)


def results_of(run):
    """Every logged row, without its timings."""
    return [
        {key: value for key, value in row.items() if not any(word in key for word in _TIMINGS)}
        for row in rows_of(run, "step")
    ]


def assert_same_bits(run, reference):
    """Both logged the same figures and fingerprints, and end with the same weights, buffers and moments."""
    rows, expected_rows = results_of(run), results_of(reference)
    assert len({row.get("fingerprint") for row in expected_rows}) > 2, "the weights did not move"
    for row, expected in zip(rows, expected_rows, strict=True):
        different = {key: (row.get(key), expected.get(key)) for key in row | expected}
        different = {key: pair for key, pair in different.items() if pair[0] != pair[1]}
        assert not different, f"{run.name}, step {row['step']}: {different}"
    found, expected = tensors(run), tensors(reference)
    assert found.keys() == expected.keys()
    different = [
        name for name in found if np.asarray(found[name]).tobytes() != np.asarray(expected[name]).tobytes()
    ]
    assert not different, f"{run.name}: {different}"
