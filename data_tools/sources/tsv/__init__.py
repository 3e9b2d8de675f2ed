"""TSV files of base64 frames, with captions in a JSON file or in row-aligned TSVs named by a YAML file."""

import glob
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from data_tools.errors import UserError
from data_tools.record import Source
from data_tools.sources.tsv.caption_json import add_caption_json
from data_tools.sources.tsv.catalog import Catalog
from data_tools.sources.tsv.frames import Ticket
from data_tools.sources.tsv.yaml_set import add_yaml_set


@contextmanager
def open_tsv(
    sources: Sequence[Path],
    scratch: Path,
    *,
    captions: Path | None = None,
    split: str | None = None,
    all_captions: bool = False,
    seed: int | None = 0,
    workers: int = 1,
) -> Iterator[Source[Ticket]]:
    """`scratch` is a folder for temporary tables. A `seed` of None keeps the source's order."""
    paths = [path for source in sources for path in _expand(source)]
    with closing(Catalog(scratch, workers)) as catalog:
        if any(path.suffix.lower() in (".yaml", ".yml") for path in paths):
            if len(paths) > 1 or captions or split:
                raise UserError("a YAML file names its own TSVs and captions; give it alone")
            add_yaml_set(catalog, paths[0], all_captions)
        else:
            if captions:
                add_caption_json(catalog, captions, split, paths, all_captions)
            elif split or all_captions:
                raise UserError(
                    "--split and --all-captions choose from a caption file; name it with --captions"
                )
            for path in paths:
                catalog.add_frames(path)
        yield catalog.source(seed)


def _expand(source: Path) -> list[Path]:
    if source.is_dir():
        found = [path for path in source.iterdir() if not path.name.startswith(".")]
        if sets := sorted(path.name for path in found if path.suffix.lower() in (".yaml", ".yml")):
            raise UserError(f"{source}: holds a YAML set; name the one to pack: {', '.join(sets)}")
        found = [path for path in found if path.suffix.lower() == ".tsv"]
    else:
        found = [source] if source.exists() else [Path(name) for name in glob.glob(str(source))]  # noqa: PTH207
    if not found:
        raise UserError(f"{source}: no TSV file found")
    return sorted(found)
