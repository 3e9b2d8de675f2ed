"""Fetch what coming jobs will read, before they need it, in as few requests as memory allows.

The order of samples is known in advance. Jobs are planned as far ahead as the memory budget reaches, and
requested once they are within an eighth of that. A request takes in every neighbouring span that some planned
job needs, so shuffled rows of one block come together, and nothing is fetched that is not used.
"""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import Any, Generic, TypeVar

from data_tools.shards.shard_files import ShardFiles
from data_tools.storage import waiting
from data_tools.storage.remote import RemoteOptions
from data_tools.storage.spans import Span, Stretch

Job = TypeVar("Job")
Wants = Callable[[Job], tuple[ShardFiles, Sequence[Span]]]

MAX_REQUEST_BYTES = 8 << 20
# Planning takes time too, so with small samples the horizon starts near and recedes.
_FIRST_SPANS, _MOST_SPANS, _REQUESTED_SPANS = 16_384, 131_072, 4_096


@dataclass(eq=False, slots=True)
class _Need:
    files: ShardFiles
    span: Span
    users: int = 0
    request: "AsyncResult[None] | None" = None
    content: bytes = b""


@dataclass
class _Queue(Generic[Job]):
    jobs: deque[tuple[Job, list[_Need]]] = field(default_factory=deque)
    spans: int = 0
    bytes: int = 0

    def push(self, job: Job, needs: list[_Need]) -> None:
        self.jobs.append((job, needs))
        self._count(needs, 1)

    def pop(self) -> tuple[Job, list[_Need]]:
        self._count(self.jobs[0][1], -1)
        return self.jobs.popleft()

    def _count(self, needs: list[_Need], sign: int) -> None:
        self.spans += sign * max(1, len(needs))
        self.bytes += sign * sum(need.span.stop - need.span.start for need in needs)


def read_ahead(
    jobs: Iterable[Job], wants: Wants[Job], options: RemoteOptions
) -> Generator[tuple[Job, list[Stretch]], None, None]:
    """Each job, in order, with the content of the spans that it wants.

    Inside `waiting.giving_up_when`, a wait for a job's bytes can be broken off, which ends the generator.
    Closing it waits for no request, and ends their retries.
    """
    closed = threading.Event()
    with ThreadPool(options.requests) as pool:  # Unlike an executor's, its threads never hold up an exit.
        try:
            yield from _ReadAhead(iter(jobs), wants, options.read_ahead_mb * 2**20, pool, closed).run()
        finally:
            closed.set()


class _ReadAhead(Generic[Job]):
    def __init__(
        self, jobs: Iterator[Job], wants: Wants[Job], budget: float, pool: ThreadPool, closed: threading.Event
    ) -> None:
        self._closed = closed
        self._jobs, self._wants, self._budget, self._pool = jobs, wants, budget, pool
        self._planned, self._requested = _Queue[Job](), _Queue[Job]()
        self._needs: dict[tuple[ShardFiles, Span], _Need] = {}
        # Needs by where they start, and by where they stop.
        self._starts: dict[tuple[Any, ...], _Need] = {}
        self._stops: dict[tuple[Any, ...], _Need] = {}

    def run(self) -> Iterator[tuple[Job, list[Stretch]]]:
        horizon, requested = _FIRST_SPANS, self._requested
        while True:
            self._plan(horizon)
            while (
                self._planned.jobs
                and requested.bytes < self._budget / 8
                and requested.spans < _REQUESTED_SPANS
            ):
                job, needs = self._planned.pop()
                requested.push(job, needs)
                for need in needs:
                    if need.request is None:
                        self._request(need)
            if not requested.jobs:
                return
            job, needs = requested.pop()
            horizon = min(_MOST_SPANS, horizon + 2 * len(needs))
            yield job, [self._take(need) for need in needs]

    def _plan(self, horizon: int) -> None:
        planned, requested = self._planned, self._requested
        while planned.bytes + requested.bytes < self._budget and planned.spans + requested.spans < horizon:
            try:
                job = next(self._jobs)
            except StopIteration:
                return
            files, spans = self._wants(job)
            planned.push(job, [self._need(files, span) for span in spans])

    def _need(self, files: ShardFiles, span: Span) -> _Need:
        if (need := self._needs.get((files, span))) is None:
            need = self._needs[files, span] = _Need(files, span)
            self._starts[files, span.shard, span.start] = self._stops[files, span.shard, span.stop] = need
        need.users += 1
        return need

    def _request(self, need: _Need) -> None:
        run, files, shard = deque([need]), need.files, need.span.shard
        while run[-1].span.stop - run[0].span.start < MAX_REQUEST_BYTES:
            if (after := self._starts.get((files, shard, run[-1].span.stop))) and after.request is None:
                run.append(after)
            elif (before := self._stops.get((files, shard, run[0].span.start))) and before.request is None:
                run.appendleft(before)
            else:
                break
        request = self._pool.apply_async(_fill, [list(run), self._closed])
        for member in run:
            member.request = request

    def _take(self, need: _Need) -> Stretch:
        assert need.request is not None
        need.request.wait(waiting.POLL_SECONDS)
        while not need.request.ready():
            waiting.check()
            need.request.wait(waiting.POLL_SECONDS)
        need.request.get()
        files, span = need.files, need.span
        need.users -= 1
        if not need.users:
            del self._needs[files, span]
            self._starts.pop((files, span.shard, span.start), None)
            self._stops.pop((files, span.shard, span.stop), None)
        return span.shard, span.start, need.content


def _fill(run: list[_Need], closed: threading.Event) -> None:
    with waiting.giving_up_when(closed.is_set):
        contents = run[0].files.fetch([need.span for need in run])
    for need, content in zip(run, contents, strict=True):
        need.content = content
