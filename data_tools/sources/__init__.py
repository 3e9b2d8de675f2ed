"""Input layouts that `ds-shard pack` reads.

A layout is a function from its own command-line parameters to a `Source`. Its docstring is its
help. The options for shards, shuffling, splitting and resizing are added to every layout.
"""

from collections.abc import Callable
from typing import Any

from data_tools.shards.record import Source
from data_tools.sources import coco, imagefolder, rasters, table, touch, tsv, webdataset
from data_tools.sources.referring import a2d, expressions, jhmdb, refcoco

LAYOUTS: dict[str, Callable[..., Source[Any]]] = {
    "imagefolder": imagefolder.source,
    "coco": coco.source,
    "table": table.source,
    "touch": touch.source,
    "ref-youtube-vos": expressions.youtube,
    "ref-davis": expressions.davis,
    "refcoco": refcoco.source,
    "a2d": a2d.source,
    "jhmdb": jhmdb.source,
    "rasters": rasters.source,
    "tsv": tsv.source,
    "webdataset": webdataset.source,
}
