"""Fetch what a remote sample needs: its entry in the index, and those of its members that will be read."""

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import ExitStack, closing
from tarfile import BLOCKSIZE
from typing import NamedTuple, TypeVar

from data_tools.shards.index_ahead import index_ahead
from data_tools.shards.index_reader import Index, IndexEntry
from data_tools.shards.read_ahead import read_ahead
from data_tools.shards.shard_files import ShardFiles
from data_tools.storage.remote import RemoteOptions
from data_tools.storage.spans import Place, Span, Stretch
from data_tools.util.parallel import threaded_map

Job = TypeVar("Job")

# What a request must save to be worth making.
_REQUEST_BYTES = 16 << 10


class Fetched(NamedTuple):
    """What is known of a sample. A loader worker that is given this needs neither the index nor the store."""

    entry: IndexEntry
    stretches: Sequence[Stretch] = ()

    def read(self, shard: int, offset: int, size: int) -> bytes | None:
        """Return a range of a shard if it has been fetched, and otherwise None."""
        for fetched_shard, start, content in self.stretches:
            if fetched_shard == shard and start <= offset <= start + len(content) - size:
                return content[offset - start : offset - start + size]
        return None

    def has(self, place: Place) -> bool:
        """Return whether a member has been fetched, with its header."""
        shard, offset, size, _ = place
        return any(
            fetched_shard == shard and start + BLOCKSIZE <= offset <= start + len(content) - size
            for fetched_shard, start, content in self.stretches
        )

    def with_spans(self, files: ShardFiles, spans: Sequence[Span]) -> "Fetched":
        """Fetch these spans, all at once, and return a copy that has them too."""
        threads = min(len(spans), files.options.requests)
        new = threaded_map(lambda span: (span.shard, span.start, files.fetch([span])[0]), spans, threads)
        return Fetched(self.entry, [*self.stretches, *new])


def worthwhile_spans(needed: list[Span], whole: list[Span]) -> list[Span]:
    """Choose between the needed spans of a sample and all of it.

    Whole samples adjoin, and so share requests. Parts need requests of their own, which must save enough.
    """
    saved = sum(span.size for span in whole) - sum(span.size for span in needed)
    return needed if saved >= _REQUEST_BYTES * len(needed) else whole


def fetch_ahead(
    jobs: Iterable[Job],
    row_of: Callable[[Job], tuple[Index, int]],
    wants: Callable[[Job, Fetched], tuple[ShardFiles, Sequence[Span]]],
    options: RemoteOptions,
    *,
    has_remote_index: bool,
) -> Generator[tuple[Job, Fetched], None, None]:
    """Yield each job, in order, with its sample's index entry and the content of the spans that it wants.

    Args:
        jobs: One for each sample. They are taken well ahead of being yielded.
        row_of: Returns a job's index, and its row there.
        wants: Given a job and its index entry, returns the shard files that it reads from, and its spans.
        options: Gives the memory budget, and the number of requests to make at once.
        has_remote_index: Whether the pages of an index have to be fetched first.
    """

    def with_entry(job: Job) -> tuple[Job, Fetched]:
        index, row = row_of(job)
        return job, Fetched(index.entry(row))

    with ExitStack() as stack:
        if has_remote_index:
            jobs = stack.enter_context(closing(index_ahead(jobs, row_of, options.requests)))
        ahead = read_ahead(map(with_entry, jobs), lambda looked_up: wants(*looked_up), options)
        for (job, fetched), stretches in stack.enter_context(closing(ahead)):
            yield job, Fetched(fetched.entry, stretches)
