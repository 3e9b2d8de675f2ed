"""Find what a packing command reads, so that it never writes its output among its inputs."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from data_tools.errors import UserError
from data_tools.shards.record import Entry, Resources, Skip, Source
from data_tools.storage.location import Location, locate
from data_tools.storage.overlap import lies_in


def named_inputs(arguments: Mapping[str, Any]) -> Iterator[Location]:
    """Yield the files and folders among a layout's command-line arguments.

    The working folder is left out, so that `pack tsv . out` works. A layout that reads all of that folder
    lists it in `Source.inputs`.
    """
    for name, value in arguments.items():
        for argument in value if isinstance(value, list) else [value]:
            location = locate(argument) if name == "shards" else argument
            if not isinstance(location, Location) or location == Path():
                continue
            # --root only starts a table's paths. --classes may keep the labels of the dataset being replaced.
            if name != "root" and not (name == "classes" and argument.is_dir()):
                yield location


def refuse_output_among_images(source: Source[Any], outputs: Sequence[Location]) -> Source[Any]:
    """Wrap a source so that listing it fails if an output lies inside a folder of its images.

    The working folder and the folder of an input file are exempt, as images often lie loose in those.
    """
    exempt = [Path(), *(path.parent for path in source.inputs if isinstance(path, Path) and path.is_file())]
    local_outputs = [out for out in outputs if isinstance(out, Path)]
    # Resolved once, as a source may have a folder for each of a million clips.
    above_outputs = {
        folder: out for out in local_outputs for folder in (out.resolve(), *out.resolve().parents)
    }

    @lru_cache(1024)
    def check(folder: str) -> None:
        """Refuse a folder of images that holds an output."""
        out = above_outputs.get(Path(os.path.realpath(folder)))
        if out and not any(lies_in(home, Path(folder)) for home in exempt):
            raise UserError(
                f"{out}: is inside {folder}, a folder of the source's pictures; name a place outside it"
            )

    def entries(resources: Resources) -> Iterator[Entry[Any] | Skip]:
        for entry in source.entries(resources):
            for path in entry.files if isinstance(entry, Entry) else ():
                check(os.path.dirname(path))  # noqa: PTH120 (a Path for each picture would be slow)
            yield entry

    return replace(source, entries=entries)
