"""The source formats, or *layouts*, that `ds-shard pack` reads.

To add a format:

1. Add a module here with a function `source` that returns a `Source` (defined in
   `data_tools/shards/record.py`). Its parameters, annotated for Typer, become the command's arguments, and
   its docstring becomes the help. `referring/refcoco.py` is a short example.
2. Give the `Source` two functions. `entries` lists the records cheaply, as an `Entry` for each, or a `Skip`
   for one that is left out. `load` runs in a worker process, and turns an entry's *ticket* (any small
   picklable description) into a `Record`. If the media are ordinary files, `media_files.entry` and
   `media_files.load` do this for you.
3. Add the function to `LAYOUTS` below, under the command's name.

Sharding, shuffling, splitting, resizing, `--skip-bad` and resuming then work with no more code.
"""

from collections.abc import Callable
from typing import Any

from data_tools.shards.record import Source
from data_tools.sources import chat, coco, imagefolder, rasters, table, touch, tsv, webdataset
from data_tools.sources.referring import a2d, expressions, jhmdb, refcoco

LAYOUTS: dict[str, Callable[..., Source[Any]]] = {
    "imagefolder": imagefolder.source,
    "coco": coco.source,
    "table": table.source,
    "chat": chat.source,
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
