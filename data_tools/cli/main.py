"""Define the `ds-shard` commands. The `pack` commands are built in pack.py.

Each command imports what it needs when it runs, so that none waits for the libraries of the others.
"""

import json
import logging
import sqlite3
import warnings
from pathlib import Path
from typing import Annotated

import typer

from data_tools.cli.layouts import LayoutCommands
from data_tools.cli.options import Out, Overwrite, PartOption, SkipBad, Workers
from data_tools.errors import UserError, run_command
from data_tools.util import tar_options
from data_tools.util.commands import Commands
from data_tools.util.parts import WHOLE, Part

app = typer.Typer(
    cls=Commands,
    help="Pack data into WebDataset shards, and look inside them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Rich takes longer to load than all the rest.
)
pack = typer.Typer(
    cls=LayoutCommands,
    help="Convert a dataset into shards. Run it again to continue after a kill.",
    no_args_is_help=True,
)
app.add_typer(pack, name="pack")

DatasetArgument = Annotated[str, typer.Argument(help="A dataset's folder or URL.")]


@app.command()
def index(
    places: Annotated[
        list[str],
        typer.Argument(
            metavar="SHARDS... [OUT]",
            help="Tars, folders of them, or patterns such as '{000..099}.tar'; then the index's folder.",
        ),
    ],
    fields: tar_options.MemberFields = None,
    optional: tar_options.Optional = None,
    key_ends: tar_options.KeyEnds = None,
    skip_bad: SkipBad = 0,
    workers: Workers = None,
    overwrite: Overwrite = False,
    part: PartOption = None,
) -> None:
    """Adopt existing WebDataset tars, without changing them. A folder that is named alone gets the index."""
    from data_tools.adopt.index_tars import adopt
    from data_tools.adopt.tars import KeyEnd, find_tars
    from data_tools.cli.reports import report_dataset, report_part
    from data_tools.storage.location import locate
    from data_tools.util.parallel import available_cores

    folder = locate(places[-1])
    tars = find_tars(places[:-1] or places, keep_missing=True)
    if len(places) == 1 and tars[0].parent != folder:
        raise UserError(f"{folder}: is not a folder, so also name the folder for the index")
    share = None if part is None else Part.parse(part)
    adopt(
        tars,
        folder,
        fields=fields or [],
        optional=optional or [],
        key_end=KeyEnd(key_ends) if key_ends else None,
        skip_bad=skip_bad,
        workers=workers or available_cores(),
        overwrite=overwrite,
        part=share,
    )
    if share:
        report_part(share)
    else:
        report_dataset(folder)


@app.command()
def subset(
    dataset: DatasetArgument,
    out: Out,
    ids: Annotated[
        Path | None, typer.Option(help="Keep the samples whose ids this file lists, one per line.")
    ] = None,
    where: Annotated[
        list[str] | None,
        typer.Option(
            metavar="CONDITION", help="Keep samples that match, as in 'label < 10' or 'class in cat,dog'."
        ),
    ] = None,
    invert: Annotated[bool, typer.Option("--invert", help="Keep the other samples instead.")] = False,
    skip_bad: SkipBad = 0,
    workers: Workers = None,
    overwrite: Overwrite = False,
) -> None:
    """Make a dataset of some samples. It has a new index over the same tars, so no data is copied."""
    from data_tools.cli.reports import report_dataset
    from data_tools.packing.conditions import Condition
    from data_tools.packing.ids_and_classes import Classes
    from data_tools.packing.subset import write_subset
    from data_tools.reader import Dataset
    from data_tools.storage.location import locate
    from data_tools.util.parallel import available_cores

    conditions = [Condition.parse(text) for text in where or []]
    opened = Dataset(dataset)
    classes = Classes(opened.manifest.attributes.get("classes") or [])
    folder = locate(out)
    write_subset(
        opened,
        folder,
        ids,
        [condition.spelt_as(classes) for condition in conditions],
        invert=invert,
        skip_bad=skip_bad,
        workers=workers or available_cores(),
        overwrite=overwrite,
    )
    report_dataset(folder)


@app.command()
def generate(
    task: Annotated[str, typer.Argument(help="A task, such as video-text, masked-image or chat.")],
    out: Out,
    train: Annotated[int, typer.Option(min=1, help="The number of records in OUT/train.")] = 8192,
    val: Annotated[int, typer.Option(min=1, help="The number of records in OUT/val.")] = 512,
    seed: Annotated[int, typer.Option(help="Another seed gives other samples.")] = 0,
    workers: Workers = None,
    overwrite: Overwrite = False,
) -> None:
    """Generate a small dataset for a task, in OUT/train and OUT/val."""
    from data_tools.cli.reports import report_dataset
    from data_tools.generators import GENERATORS, generated
    from data_tools.packing.writer import PackOptions, write_dataset
    from data_tools.storage.location import locate
    from data_tools.util.parallel import available_cores

    if task not in GENERATORS:
        raise UserError(f"no generator for {task!r}; choose from: {', '.join(GENERATORS)}")
    settings = PackOptions(workers or available_cores(), shard_records=1024, overwrite=overwrite)
    for folder in write_dataset(generated(task, {"train": train, "val": val}, seed), locate(out), settings):
        report_dataset(folder)


@app.command()
def info(
    dataset: DatasetArgument,
    sample: Annotated[
        int | None,
        typer.Option(min=1, help="How many samples to measure.", show_default="5,000, or 500 from a store"),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show a dataset's counts, sizes, fields and distributions."""
    from data_tools.inspect import info as summary
    from data_tools.reader import Dataset

    opened = Dataset(dataset)
    if not opened.files.is_remote:
        opened.check_shards()
    default_count = 500 if opened.files.is_remote else 5000
    report = summary.facts(opened) | summary.distributions(opened, sample or default_count)
    print(json.dumps(report) if as_json else "\n".join(summary.lines(opened, report)))


@app.command()
def verify(
    dataset: DatasetArgument,
    decode: Annotated[
        bool, typer.Option("--decode", help="Also decode every picture, video and field.")
    ] = False,
    workers: Workers = None,
    part: Annotated[
        str | None,
        typer.Option(metavar="K/N", help="Check only share K of N (from 0), as one task of an array."),
    ] = None,
) -> None:
    """Check the index and every checksum, and name each bad shard and key."""
    from data_tools.inspect.verify import problems
    from data_tools.reader import Dataset
    from data_tools.util.parallel import available_cores

    opened = Dataset(dataset)
    share = WHOLE if part is None else Part.parse(part)
    count = 0
    for problem in problems(opened, decode=decode, workers=workers or available_cores(), part=share):
        count += 1
        print(problem, flush=True)
    if count:
        raise UserError(f"{opened.path}: {count:,} problem{'s' if count > 1 else ''} found")
    checked = f"all {len(opened):,} samples" if share == WHOLE else f"the samples of part {share}"
    print(f"{opened.path}: {checked} match their checksums{' and decode' if decode else ''}")


@app.command()
def preview(
    dataset: Annotated[
        str, typer.Argument(help="A dataset's folder or URL, or a list from `ds-train replay --samples`.")
    ],
    out: Annotated[Path, typer.Argument(help="The HTML file to write.")] = Path("preview.html"),
    samples: Annotated[int, typer.Option(min=1, max=10_000, help="How many samples to show.")] = 48,
    seed: Annotated[int, typer.Option(help="Another seed shows other samples.")] = 0,
    overwrite: Overwrite = False,
) -> None:
    """Write one HTML page of frames, captions, conversations, masks and polygons."""
    import random

    from data_tools.inspect.preview import write_list_preview, write_preview
    from data_tools.reader import Dataset

    if dataset.lower().endswith(".jsonl") and not Path(dataset).is_dir():
        write_list_preview(Path(dataset), out, overwrite=overwrite)
    else:
        opened = Dataset(dataset)
        rows = sorted(random.Random(seed).sample(range(len(opened)), min(samples, len(opened))))
        write_preview(opened, rows, out, overwrite=overwrite)
    print(out)


@app.command()
def unpack(
    dataset: DatasetArgument,
    out: Annotated[Path, typer.Argument(help="The folder to create.")],
    skip_bad: SkipBad = 0,
    overwrite: Overwrite = False,
) -> None:
    """Write the samples back to files, with a table of their fields."""
    from data_tools.inspect.unpack import TABLE, unpack_dataset
    from data_tools.reader import Dataset

    unpack_dataset(Dataset(dataset), out, skip_bad=skip_bad, overwrite=overwrite)
    print(out / TABLE)


def _run() -> None:
    """Run the app, and explain the error that SQLite raises when the temporary disk is full."""
    try:
        app()
    except sqlite3.OperationalError as error:
        raise UserError(f"cannot keep temporary tables ({error}); set TMPDIR to a disk with room") from None


def main() -> None:
    """Run `ds-shard`."""
    logging.basicConfig(format="warning: %(message)s")
    # Pillow's warnings name no file. Any that matters becomes an error that does.
    warnings.filterwarnings("ignore", module="PIL")
    logging.getLogger("PIL").setLevel(logging.CRITICAL)
    run_command(_run)
