"""What a source hands to the writer."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

Ticket = TypeVar("Ticket")

FIELDS_MEMBER = "json"
FRAME_PREFIX = "frame"


@dataclass
class Record:
    """One WebDataset sample: a picture or clip, stored once, with everything said about it."""

    fields: dict[str, Any]
    # File extension and encoded bytes of each frame.
    frames: list[tuple[str, bytes]]
    annotations: list[dict[str, Any]] = field(default_factory=list)
    # The annotations that become training samples. With none, the record itself is one sample.
    samples: Sequence[int] = ()

    @property
    def group(self) -> str:
        return "stills" if len(self.frames) == 1 else "clips"


@dataclass(frozen=True)
class Skip:
    cause: str
    detail: str


@dataclass
class Source(Generic[Ticket]):
    """Records in their final order. A ticket is a small description that a worker turns into a record."""

    count: int
    # Each ticket with the rough size of its record, in bytes.
    tickets: Iterable[tuple[Ticket, int]]
    # Must be picklable. Raises BadSample for a record that cannot be used.
    load: Callable[[Ticket], Record]
    attributes: dict[str, Any] = field(default_factory=dict)
    # What the source left out on purpose, such as videos without a caption.
    skipped: Iterable[Skip] = ()
