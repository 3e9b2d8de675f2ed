"""Time rivals in alternation, so that a noisy machine slows them alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass


def race(
    rivals: Mapping[str, Callable[[], object]],
    rounds: int,
    before: Callable[[], object] = lambda: None,
    warm_up: int = 1,
) -> dict[str, list[float]]:
    """Seconds taken in each round, after those that warm up. The order reverses from round to round."""
    seconds: dict[str, list[float]] = {name: [] for name in rivals}
    for turn in range(warm_up + rounds):
        for name in reversed(list(rivals)) if turn % 2 else rivals:
            before()
            start = time.perf_counter()
            rivals[name]()
            seconds[name].append(time.perf_counter() - start)
    return {name: times[warm_up:] for name, times in seconds.items()}


@dataclass
class Comparison:
    name: str
    ours: list[float]
    baseline_name: str
    baseline: list[float]
    # Per round. Without it, the row gives seconds.
    samples: int | None
    target: str = "reported"
    # Whether the ratio is our time over the baseline's, rather than our speed over its speed.
    is_cost: bool = False

    def row(self) -> str:
        pairs = zip(self.ours, self.baseline, strict=True)
        ratios = [ours / theirs if self.is_cost else theirs / ours for ours, theirs in pairs]
        ratio = f"{statistics.median(ratios):.2f}×"
        if len(ratios) > 1:
            low, _, high = statistics.quantiles(ratios, n=4, method="inclusive")
            ratio += f" ({low:.2f}–{high:.2f})"
        baseline = f"{self._figure(self.baseline)} ({self.baseline_name})"
        return "| " + " | ".join([self.name, self._figure(self.ours), baseline, ratio, self.target]) + " |"

    def _figure(self, times: list[float]) -> str:
        seconds = statistics.median(times)
        return _rate(self.samples / seconds) if self.samples else f"{seconds:.3g} s"


HEADER = "| | Ours, samples/s | Baseline, samples/s | Ratio (quartiles) | Target |\n|---|---|---|---|---|"
SECONDS_HEADER = HEADER.replace(", samples/s", "")


def _rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
