"""Read TSV files of base64 frames, with captions in a JSON file or in TSVs that a YAML file names.

The captions and the rows' offsets go into a `Catalog`, which joins them. `frames.py` then loads each row.
"""

import glob
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer

from data_tools.errors import UserError
from data_tools.shards.record import Entry, Resources, Skip, Source
from data_tools.sources.options import AllCaptions
from data_tools.sources.tsv.caption_json import add_caption_json
from data_tools.sources.tsv.catalog import Catalog
from data_tools.sources.tsv.frames import Ticket, load_record
from data_tools.sources.tsv.yaml_set import add_yaml_set


def source(
    sources: Annotated[list[Path], typer.Argument(help="TSV files, a pattern, a folder, or one YAML file.")],
    captions: Annotated[Path | None, typer.Option(help="A txt_<name>.json file.")] = None,
    split: Annotated[str | None, typer.Option(help="Which split of the caption file to pack.")] = None,
    all_captions: AllCaptions = False,
) -> Source[Ticket]:
    """TSV files of base64 frames. With no captions, the frames are packed alone."""
    paths = [path for source in sources for path in _expand(source)]
    is_set = any(path.suffix.lower() in (".yaml", ".yml") for path in paths)
    if is_set and (len(paths) > 1 or captions or split):
        raise UserError("a YAML file names its own TSVs and captions; give it alone")
    if not is_set and not captions and (split or all_captions):
        raise UserError("--split and --all-captions choose from a caption file; name it with --captions")
    attributes: dict[str, Any] = {}

    def entries(resources: Resources) -> Iterator[Entry[Ticket] | Skip]:
        with closing(Catalog(resources.workers)) as catalog:
            if is_set:
                add_yaml_set(catalog, paths[0], all_captions=all_captions)
            else:
                if captions:
                    add_caption_json(catalog, captions, split, paths, all_captions=all_captions)
                for path in paths:
                    catalog.add_frames(path)
            attributes.update(catalog.attributes)
            yield from catalog.entries()

    return Source(entries, load_record, attributes, inputs=paths)


def _expand(source: Path) -> list[Path]:
    """Return the file itself, the TSVs in a folder, or the files that a pattern matches."""
    if source.is_dir():
        found = [path for path in source.iterdir() if not path.name.startswith(".")]
        sets = sorted(path.name for path in found if path.suffix.lower() in (".yaml", ".yml"))
        if sets:
            raise UserError(f"{source}: holds a YAML set; name the one to pack: {', '.join(sets)}")
        found = [path for path in found if path.suffix.lower() == ".tsv"]
    else:
        found = [source] if source.exists() else [Path(name) for name in glob.glob(str(source))]  # noqa: PTH207
    if not found:
        raise UserError(f"{source}: no TSV file found")
    return sorted(found)
