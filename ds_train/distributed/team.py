"""Deal work out to the ranks, and hand the results to rank 0."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from data_tools.util import progress
from ds_train.distributed.ranks import Ranks
from ds_train.distributed.roll_call import Interrupted
from ds_train.task import Result, Summary, Work

__all__ = ["Interrupted", "RankTeam"]


@dataclass
class RankTeam:
    """Implements `task.Team`, through which a task shares its evaluation or prediction among the ranks."""

    ranks: Ranks
    # Asked between items of work. If it is true on any rank, all raise `Interrupted`.
    interrupted: Callable[[], bool] = lambda: False

    def collect(
        self,
        label: str,
        function: Callable[[Work], Result],
        work: Sequence[Work],
        consume: Callable[[Iterator[Result]], Summary],
    ) -> Summary:
        """Map `function` over `work` on all ranks, `consume` the results on rank 0, and share its summary."""
        results = self._in_rounds(function, work)
        if self.ranks.is_rank_zero:
            with progress.progress(label, len(work)):
                summary = consume(results)
        deque(results, maxlen=0)  # Every rank takes part in every round, whatever `consume` has read.
        return self.ranks.on_rank_zero(lambda: summary)

    def once(self, action: Callable[[], Result]) -> Result:
        """Run `action` on rank 0 alone, and return its result on every rank."""
        return self.ranks.on_rank_zero(action)

    def _in_rounds(self, function: Callable[[Work], Result], work: Sequence[Work]) -> Iterator[Result]:
        """Yield all results in order, one item per rank at a time, so that memory does not grow with the
        work.
        """
        for start in range(self.ranks.rank, len(work) + self.ranks.rank, self.ranks.world):
            own = [function(item) for item in work[start : start + 1]]
            self.ranks.heartbeat.beat()
            parts = self.ranks.gather((own, self.interrupted()))
            if any(broke_off for _, broke_off in parts):
                raise Interrupted
            for results, _ in parts:
                progress.advance(len(results))
                yield from results
