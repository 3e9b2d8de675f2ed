"""Fetch remote bytes before they are needed, in as few requests as memory allows.

A *job* is anything that will read from shards, such as a sample, and the order of jobs is known in advance.
Jobs are planned as far ahead as the memory budget reaches, and requested once they are within an eighth of
that. A request includes every neighbouring span that some planned job needs. So the shuffled rows of one
block come together, and nothing is fetched that is not used.
"""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import Generic, TypeVar

from data_tools.shards.shard_files import ShardFiles
from data_tools.storage import waiting
from data_tools.storage.remote import RemoteOptions
from data_tools.storage.spans import Span, Stretch

Job = TypeVar("Job")
# Returns the shards that a job reads from, and its byte ranges in them.
Wants = Callable[[Job], tuple[ShardFiles, Sequence[Span]]]

MAX_REQUEST_BYTES = 8 << 20
# The horizon is how many spans are planned ahead. Planning takes time too, so it starts near and recedes.
_FIRST_HORIZON = 16_384
_MAX_HORIZON = 131_072
_REQUESTED_SPANS = 4_096


@dataclass(eq=False, slots=True)
class _Need:
    """A span that some planned jobs will read, with their number, and its content once that has come."""

    files: ShardFiles
    span: Span
    users: int = 0
    request: "AsyncResult[None] | None" = None
    content: bytes = b""


@dataclass
class _Queue(Generic[Job]):
    """Jobs in order, with running totals of the spans and bytes that they need."""

    jobs: deque[tuple[Job, list[_Need]]] = field(default_factory=deque)
    spans: int = 0
    bytes: int = 0

    def push(self, job: Job, needs: list[_Need]) -> None:
        """Add a job at the end."""
        self.jobs.append((job, needs))
        self.spans += max(1, len(needs))
        self.bytes += sum(need.span.size for need in needs)

    def pop(self) -> tuple[Job, list[_Need]]:
        """Remove and return the oldest job."""
        job, needs = self.jobs.popleft()
        self.spans -= max(1, len(needs))
        self.bytes -= sum(need.span.size for need in needs)
        return job, needs


def read_ahead(
    jobs: Iterable[Job], wants: Wants[Job], options: RemoteOptions
) -> Generator[tuple[Job, list[Stretch]], None, None]:
    """Yield each job, in order, with the content of the spans that it wants.

    Inside `waiting.giving_up_when`, a wait for a job's bytes can be broken off, which ends the generator.
    Closing the generator waits for no request, and ends their retries.

    Args:
        jobs: Samples, batches or anything else. They are taken well ahead of being yielded.
        wants: Returns the shard files that a job reads from, and its spans.
        options: Gives the memory budget, and the number of requests to make at once.
    """
    closed = threading.Event()
    with ThreadPool(options.requests) as pool:  # Unlike an executor's, its threads never hold up an exit.
        try:
            yield from _ReadAhead(iter(jobs), wants, options.read_ahead_mb * 2**20, pool, closed).run()
        finally:
            closed.set()


@dataclass
class _ReadAhead(Generic[Job]):
    """Moves each job through three stages: planned, requested and yielded."""

    jobs: Iterator[Job]
    wants: Wants[Job]
    budget_bytes: float
    pool: ThreadPool
    closed: threading.Event
    planned: _Queue[Job] = field(default_factory=_Queue)
    requested: _Queue[Job] = field(default_factory=_Queue)
    needs: dict[tuple[ShardFiles, Span], _Need] = field(default_factory=dict)
    # The same needs by the byte at which they start, and at which they stop, for finding neighbours.
    starts: dict[tuple[ShardFiles, int, int], _Need] = field(default_factory=dict)
    stops: dict[tuple[ShardFiles, int, int], _Need] = field(default_factory=dict)

    def run(self) -> Iterator[tuple[Job, list[Stretch]]]:
        """Yield each job with its content, and keep both queues filled."""
        horizon = _FIRST_HORIZON
        while True:
            self._plan(horizon)
            while (
                self.planned.jobs
                and self.requested.bytes < self.budget_bytes / 8
                and self.requested.spans < _REQUESTED_SPANS
            ):
                job, needs = self.planned.pop()
                self.requested.push(job, needs)
                for need in needs:
                    if need.request is None:
                        self._request(need)
            if not self.requested.jobs:
                return
            job, needs = self.requested.pop()
            horizon = min(_MAX_HORIZON, horizon + 2 * len(needs))
            yield job, [self._take(need) for need in needs]

    def _plan(self, horizon: int) -> None:
        """Take more jobs, until they fill the memory budget or need `horizon` spans."""
        while (
            self.planned.bytes + self.requested.bytes < self.budget_bytes
            and self.planned.spans + self.requested.spans < horizon
        ):
            try:
                job = next(self.jobs)
            except StopIteration:
                return
            files, spans = self.wants(job)
            self.planned.push(job, [self._need(files, span) for span in spans])

    def _need(self, files: ShardFiles, span: Span) -> _Need:
        """Count one more user of a span. Jobs that want the same span share one download."""
        need = self.needs.get((files, span))
        if need is None:
            need = self.needs[files, span] = _Need(files, span)
            self.starts[files, span.shard, span.start] = self.stops[files, span.shard, span.stop] = need
        need.users += 1
        return need

    def _request(self, need: _Need) -> None:
        """Start downloading a span, together with the planned spans that adjoin it."""
        run = deque([need])
        while run[-1].span.stop - run[0].span.start < MAX_REQUEST_BYTES:
            after = self.starts.get((need.files, need.span.shard, run[-1].span.stop))
            before = self.stops.get((need.files, need.span.shard, run[0].span.start))
            if after and after.request is None:
                run.append(after)
            elif before and before.request is None:
                run.appendleft(before)
            else:
                break
        request = self.pool.apply_async(_download, [list(run), self.closed])
        for member in run:
            member.request = request

    def _take(self, need: _Need) -> Stretch:
        """Wait for a span's content, and forget the span once its last user has had it."""
        assert need.request is not None
        waiting.result_of(need.request)
        span = need.span
        need.users -= 1
        if not need.users:
            del self.needs[need.files, span]
            self.starts.pop((need.files, span.shard, span.start), None)
            self.stops.pop((need.files, span.shard, span.stop), None)
        return span.shard, span.start, need.content


def _download(run: list[_Need], closed: threading.Event) -> None:
    """Fetch adjoining spans in one request, and store the content of each. This runs on a pool thread."""
    with waiting.giving_up_when(closed.is_set):
        contents = run[0].files.fetch([need.span for need in run])
    for need, content in zip(run, contents, strict=True):
        need.content = content
