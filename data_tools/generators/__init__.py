"""Small generated datasets, one module per task, for demos and tests."""

from collections.abc import Callable
from typing import Any

from data_tools.generators import moving_shapes
from data_tools.record import Source

# Each takes a split's name, a number of records and a seed.
GENERATORS: dict[str, Callable[[str, int, int], Source[Any]]] = {"video-text": moving_shapes.source}
