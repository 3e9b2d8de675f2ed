"""How one try at a job ended, and whether the job starts again."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum

from ds_train.distributed import signals


class Evidence(IntEnum):
    """What is known of a try's end. One failure brings on others, so the highest is taken for its cause."""

    NONE = 0
    EXIT_STATUS = 1
    # gloo and NCCL abort a rank whose peer has gone.
    ABORTED = 2
    REPORT = 3
    KILLED_OR_FROZEN = 4
    NODE_LOST = 5


@dataclass(frozen=True)
class Outcome:
    """How a try ended, on one node or on all.

    Attributes:
        cause: One line that names the rank, its host and what happened, if that is known.
        step: The last step that every rank had finished, or None if they were still starting.
        is_stopping: Whether the job had been asked to stop.
    """

    status: int = 0
    evidence: int = Evidence.NONE
    cause: str = ""
    step: int | None = None
    is_stopping: bool = False

    @property
    def is_failure(self) -> bool:
        """Whether the ranks neither finished nor stopped as they were asked to."""
        return self.status not in (0, signals.STOPPED)


def overall(outcomes: Sequence[Outcome]) -> Outcome:
    """Combine the outcomes of several ranks or nodes."""
    return replace(
        max(outcomes, key=lambda outcome: (outcome.is_failure, outcome.evidence, outcome.status)),
        step=min((outcome.step for outcome in outcomes if outcome.step is not None), default=None),
        is_stopping=any(outcome.is_stopping for outcome in outcomes),
    )


@dataclass
class Restarts:
    """Counts a job's restarts against `run.restarts`."""

    allowed: int
    # The cause and the step of each failure that was followed by a restart.
    _failures: list[tuple[str, int | None]] = field(default_factory=list)

    def decide(self, outcome: Outcome) -> tuple[bool, str]:
        """Return whether the job starts again after this outcome, and what to tell the user, if anything."""
        if outcome.status != signals.RANK_LOST:
            return False, ""
        when = "during start-up" if outcome.step is None else f"after step {outcome.step}"
        failure = (outcome.cause, outcome.step)
        if outcome.evidence == Evidence.NODE_LOST:
            return False, "Run the same command on the nodes that remain, and it resumes."
        if outcome.is_stopping or not self.allowed:
            return False, "Run the same command to resume."
        # Two start-ups are at the same point only if the job took no step between them.
        earlier = self._failures[-1:] if outcome.step is None else self._failures
        if failure in earlier:
            return False, f"The job has failed in this way twice {when}, so it is not started again."
        if len(self._failures) == self.allowed:
            return False, f"All {self.allowed} of run.restarts are used. Run the same command to resume."
        self._failures.append(failure)
        count = f"{len(self._failures)} of {self.allowed}"
        return True, f"the job failed {when}; restarting from the latest checkpoint (restart {count})"
