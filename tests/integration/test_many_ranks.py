"""What thousands of ranks ask of shared storage and of rank 0, by benchmarks/many_ranks."""

import json
import os

import pytest

from tests.support.helpers import ROOT, command


@pytest.mark.full
def test_nothing_grows_with_the_square_of_the_ranks():
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    printed = command(
        "python", "-m", "benchmarks.many_ranks", "--json", cwd=ROOT, env=environment, timeout=1800
    )
    for stage, by_world in json.loads(printed.stdout.splitlines()[-1]).items():
        small, large = by_world["512"], by_world["4096"]
        assert 1 < large["reads"] <= 2, stage
        # Rank 0 may do something for each rank, and no other may. The rest is for what goes by the clock.
        for who, growth, by_the_clock in (("rank 0", 8.1, 500), ("other", 1.05, 30)):
            for phase, counts in large[who].items():
                for kind, count in counts.items():
                    allowed = growth * small[who][phase].get(kind, 0) + by_the_clock
                    assert count <= allowed, (stage, who, phase, kind)
