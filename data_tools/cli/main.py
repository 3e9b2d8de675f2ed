"""ds-shard."""

import json
import logging
import random
import sqlite3
import warnings
from pathlib import Path
from typing import Annotated

import typer

from data_tools.adopt.index_tars import adopt
from data_tools.adopt.tars import find_tars
from data_tools.cli.pack import Out, Overwrite, SkipBad, Workers, pack_command
from data_tools.errors import UserError, run_command
from data_tools.generators import GENERATORS, generated
from data_tools.inspect import info as summary
from data_tools.inspect.preview_file import write_preview
from data_tools.inspect.unpack import TABLE
from data_tools.inspect.unpack import unpack as write_files
from data_tools.inspect.verify import problems
from data_tools.packing.conditions import Condition
from data_tools.packing.subset import write_subset
from data_tools.packing.writer import PackOptions, write_dataset
from data_tools.reader import Dataset
from data_tools.sources import LAYOUTS, options
from data_tools.storage.location import Location, locate
from data_tools.util.commands import Commands
from data_tools.util.parallel import available_cores

app = typer.Typer(
    cls=Commands,
    help="Pack data into WebDataset shards, and look inside them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
pack = typer.Typer(
    help="Convert a dataset into shards. Run it again to continue after a kill.", no_args_is_help=True
)
app.add_typer(pack, name="pack")

Stored = Annotated[str, typer.Argument(help="A dataset's folder or URL.")]


def _report(folder: Location) -> None:
    dataset = Dataset(folder)
    print("\n".join(summary.lines(dataset, summary.facts(dataset))))


for name, layout in LAYOUTS.items():
    pack.command(name)(pack_command(layout, _report))


@app.command()
def index(
    shards: options.Shards,
    out: Out,
    fields: options.MemberFields = None,
    optional: options.Optional = None,
    key_ends: options.KeyEnds = None,
    skip_bad: SkipBad = 0,
    workers: Workers = None,
    overwrite: Overwrite = False,
) -> None:
    """Adopt existing WebDataset tars, without changing them. OUT may be their own folder."""
    adopt(
        find_tars(shards),
        folder := locate(out),
        fields=fields or [],
        optional=optional or [],
        key_end=key_ends,
        skip_bad=skip_bad,
        workers=workers or available_cores(),
        overwrite=overwrite,
    )
    _report(folder)


@app.command()
def subset(
    dataset: Stored,
    out: Out,
    ids: Annotated[Path | None, typer.Option(help="A file with one id per line.")] = None,
    where: Annotated[
        list[str] | None,
        typer.Option(metavar="CONDITION", help="Such as 'label < 10' or 'class in cat,dog'."),
    ] = None,
    invert: Annotated[bool, typer.Option("--invert", help="Keep the other samples instead.")] = False,
    skip_bad: SkipBad = 0,
    overwrite: Overwrite = False,
) -> None:
    """Make a new index of some samples, over the same tars."""
    conditions, folder = [Condition.parse(text) for text in where or []], locate(out)
    write_subset(
        Dataset(dataset), folder, ids, conditions, invert=invert, skip_bad=skip_bad, overwrite=overwrite
    )
    _report(folder)


@app.command()
def generate(
    task: Annotated[str, typer.Argument(help=f"One of: {', '.join(GENERATORS)}.")],
    out: Out,
    train: Annotated[int, typer.Option(min=1, help="Records in OUT/train.")] = 8192,
    val: Annotated[int, typer.Option(min=1, help="Records in OUT/val.")] = 512,
    seed: Annotated[int, typer.Option(help="Another seed gives other samples.")] = 0,
    workers: Workers = None,
    overwrite: Overwrite = False,
) -> None:
    """Generate a small dataset for a task, in OUT/train and OUT/val."""
    if task not in GENERATORS:
        raise UserError(f"no generator for {task!r}; choose from: {', '.join(GENERATORS)}")
    settings = PackOptions(workers or available_cores(), shard_records=1024, overwrite=overwrite)
    for folder in write_dataset(generated(task, {"train": train, "val": val}, seed), locate(out), settings):
        _report(folder)


@app.command()
def info(
    dataset: Stored,
    sample: Annotated[
        int | None,
        typer.Option(min=1, help="Samples for the distributions.", show_default="5,000, or 500 from a store"),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show a dataset's counts, sizes, fields and distributions."""
    opened = Dataset(dataset)
    for shard in () if opened.files.is_remote else range(len(opened.manifest.shards)):
        opened.files.check(shard)
    found = summary.facts(opened) | summary.distributions(
        opened, sample or (500 if opened.files.is_remote else 5000)
    )
    print(json.dumps(found) if as_json else "\n".join(summary.lines(opened, found)))


@app.command()
def verify(
    dataset: Stored,
    decode: Annotated[
        bool, typer.Option("--decode", help="Also decode every picture, video and field.")
    ] = False,
    workers: Workers = None,
) -> None:
    """Check the index and every checksum, and name each bad shard and key."""
    opened, count = Dataset(dataset), 0
    for problem in problems(opened, decode, workers or available_cores()):
        count += 1
        print(problem, flush=True)
    if count:
        raise UserError(f"{opened.path}: {count:,} problem{'s' * (count > 1)} found")
    print(f"{opened.path}: all {len(opened):,} samples match their checksums{' and decode' * decode}")


@app.command()
def preview(
    dataset: Stored,
    out: Annotated[Path, typer.Argument(help="The HTML file to write.")] = Path("preview.html"),
    samples: Annotated[int, typer.Option(min=1, max=10_000, help="How many to show.")] = 48,
    seed: Annotated[int, typer.Option(help="Another seed shows other samples.")] = 0,
    overwrite: Overwrite = False,
) -> None:
    """Write one HTML page of frames, captions, masks and polygons."""
    opened = Dataset(dataset)
    rows = sorted(random.Random(seed).sample(range(len(opened)), min(samples, len(opened))))
    write_preview(opened, rows, out, overwrite)
    print(out)


@app.command()
def unpack(
    dataset: Stored,
    out: Annotated[Path, typer.Argument(help="The folder to create.")],
    skip_bad: SkipBad = 0,
    overwrite: Overwrite = False,
) -> None:
    """Write the samples back to files, with a table of their fields."""
    write_files(Dataset(dataset), out, skip_bad, overwrite)
    print(out / TABLE)


def _run() -> None:
    try:
        app()
    except sqlite3.OperationalError as error:
        raise UserError(f"cannot keep temporary tables ({error}); set TMPDIR to a disk with room") from None


def main() -> None:
    logging.basicConfig(format="warning: %(message)s")
    # Pillow's remarks name no file. Whatever matters is reported with one.
    warnings.filterwarnings("ignore", module="PIL")
    logging.getLogger("PIL").setLevel(logging.CRITICAL)
    run_command(_run)
