"""Fetch the pages of a remote index before they are needed, many at a time."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import lru_cache
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import TypeVar

from data_tools.shards.index_pages import MAX_REMOTE_PAGES, PagedTable
from data_tools.shards.index_reader import AnyTable, Index
from data_tools.storage import waiting

Job = TypeVar("Job")

_JOBS_AHEAD = 1024


def index_ahead(
    jobs: Iterable[Job], row_of: Callable[[Job], tuple[Index, int]], requests: int
) -> Generator[Job, None, None]:
    """Yield each job, in order, once its sample can be looked up without a request.

    Args:
        jobs: Samples or anything else. They are taken well ahead of being yielded.
        row_of: Returns a job's index, and its row there.
        requests: How many requests may be under way at once.
    """
    closed = threading.Event()

    def fetch(table: PagedTable, page: int) -> None:
        with waiting.giving_up_when(closed.is_set):
            table.page(page)  # The table keeps it.

    @lru_cache(MAX_REMOTE_PAGES)
    def request(table: PagedTable, page: int) -> "AsyncResult[None]":
        return pool.apply_async(fetch, (table, page))

    def request_entries(table: AnyTable, start: int, count: int) -> "list[AsyncResult[None]]":
        if not (isinstance(table, PagedTable) and table.is_remote):
            return []
        return [request(table, page) for page in table.pages(start, count)]

    def request_row(job: Job) -> "list[AsyncResult[None]]":
        index, row = row_of(job)
        return request_entries(index.rows, index.position(row), 1)

    def request_members(job: Job) -> "list[AsyncResult[None]]":
        index, row = row_of(job)
        return request_entries(index.members, *index.row(row)[:2])

    with ThreadPool(requests) as pool:  # Unlike an executor's, its threads never hold up an exit.
        try:
            yield from _when_ready(_when_ready(jobs, request_row), request_members)
        finally:
            closed.set()


def _when_ready(jobs: Iterable[Job], start: "Callable[[Job], list[AsyncResult[None]]]") -> Iterator[Job]:
    """Start each job's requests well ahead, and yield the job once they have finished."""
    started: deque[tuple[Job, list[AsyncResult[None]]]] = deque()

    def oldest() -> Job:
        job, requests = started.popleft()
        for request in requests:
            waiting.result_of(request)
        return job

    for job in jobs:
        started.append((job, start(job)))
        if len(started) > _JOBS_AHEAD:
            yield oldest()
    while started:
        yield oldest()
