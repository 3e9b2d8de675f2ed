"""Generate small datasets for demos and tests. There is one module for each task.

A record is drawn from a random generator seeded with its name, so it is the same in any process.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from data_tools.generators import (
    buildings,
    captioned_shapes,
    conversations,
    labelled_shapes,
    moving_shapes,
    presses,
    referred_shapes,
    roads,
)
from data_tools.shards.record import Entry, Resources, Source

# Each takes a split's name, a number of records and a seed.
GENERATORS: dict[str, Callable[[str, int, int], Source[Any]]] = {
    "chat": conversations.source,
    "image-text": captioned_shapes.source,
    "masked-image": labelled_shapes.source,
    "polygon": buildings.source,
    "roads": roads.source,
    "touch-align": presses.source,
    "video-seg": referred_shapes.source,
    "video-text": moving_shapes.source,
}


def generated(task: str, counts: Mapping[str, int], seed: int) -> Source[Any]:
    """Return a task's generated data as one source, given the number of records in each split."""
    parts = {split: GENERATORS[task](split, count, seed) for split, count in counts.items()}

    def entries(resources: Resources) -> Iterator[Entry[Any]]:
        for split, part in parts.items():
            yield from (
                entry._replace(split=split) for entry in part.entries(resources) if isinstance(entry, Entry)
            )

    return replace(next(iter(parts.values())), entries=entries, splits=list(parts))
