"""Time rivals in alternation, so that a noisy machine slows them alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field


def race(
    rivals: Mapping[str, Callable[[], object]],
    rounds: int,
    before: Callable[[], object] = lambda: None,
    warm_up: int = 1,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, list[float]]:
    """Time each rival in every round, reversing their order from one round to the next.

    Args:
        rivals: The work to time, by name.
        rounds: How many rounds count.
        before: Runs before each rival's turn, and is not timed.
        warm_up: How many rounds run first, and do not count.
        clock: What to time by. `time.process_time` suits work that only uses this process's CPU.

    Returns:
        Each rival's seconds, for each round that counts.
    """
    seconds: dict[str, list[float]] = {name: [] for name in rivals}
    for turn in range(warm_up + rounds):
        for name in reversed(list(rivals)) if turn % 2 else rivals:
            before()
            start = clock()
            rivals[name]()
            seconds[name].append(clock() - start)
    return {name: times[warm_up:] for name, times in seconds.items()}


@dataclass
class Comparison:
    """Our seconds and a baseline's, for each round of a race."""

    name: str
    ours: list[float]
    baseline_name: str
    baseline: list[float]
    # How many samples a round handles. If it is None, the row gives seconds and not rates.
    samples: int | None
    # Whether the ratio is our time over the baseline's, rather than our speed over its speed.
    is_cost: bool = field(default=False, kw_only=True)

    def row(self) -> str:
        """Format a Markdown row with both medians, and the median ratio with its quartiles."""
        pairs = zip(self.ours, self.baseline, strict=True)
        ratios = [ours / theirs if self.is_cost else theirs / ours for ours, theirs in pairs]
        ratio = f"{statistics.median(ratios):.2f}×"
        if len(ratios) > 1:
            low, _, high = statistics.quantiles(ratios, n=4, method="inclusive")
            ratio += f" ({low:.2f}–{high:.2f})"
        baseline = f"{self._figure(self.baseline)} ({self.baseline_name})"
        return "| " + " | ".join([self.name, self._figure(self.ours), baseline, ratio]) + " |"

    def _figure(self, times: list[float]) -> str:
        seconds = statistics.median(times)
        return _rate(self.samples / seconds) if self.samples else f"{seconds:.3g} s"


HEADER = "| | Ours, samples/s | Baseline, samples/s | Ratio (quartiles) |\n|---|---|---|---|"
SECONDS_HEADER = HEADER.replace(", samples/s", "")


def _rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
