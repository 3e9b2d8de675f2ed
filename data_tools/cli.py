"""ds-shard."""

import json
import logging
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.filesize import decimal
from rich.progress import Progress

from data_tools import manifest
from data_tools.errors import UserError, run_command
from data_tools.files import new_folder
from data_tools.generators import GENERATORS
from data_tools.parallel import available_cores
from data_tools.reader import Dataset
from data_tools.record import Source
from data_tools.sources.tsv import open_tsv
from data_tools.writer import SKIPPED, PackOptions, write_dataset

app = typer.Typer(
    help="Pack data into WebDataset shards, and look inside them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
pack = typer.Typer(help="Convert a dataset into shards.", no_args_is_help=True)
app.add_typer(pack, name="pack")

Out = Annotated[Path, typer.Argument(help="The folder to create.")]
Workers = Annotated[int | None, typer.Option(min=1, help="Processes to use.", show_default="all cores")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an existing dataset.")]


@pack.command()
def tsv(
    sources: Annotated[list[Path], typer.Argument(help="TSV files, a pattern, a folder, or one YAML file.")],
    out: Out,
    captions: Annotated[Path | None, typer.Option(help="A txt_<name>.json file.")] = None,
    split: Annotated[str | None, typer.Option(help="Which split of the caption file to pack.")] = None,
    all_captions: Annotated[
        bool, typer.Option("--all-captions", help="Make a sample of every caption, not only the first.")
    ] = False,
    shuffle: Annotated[bool, typer.Option(help="Store records in a seeded random order.")] = True,
    seed: Annotated[int, typer.Option(help="Seed of the shuffle.")] = 0,
    shard_mb: Annotated[float, typer.Option(min=0.001, help="Approximate shard size, in MiB.")] = 256,
    skip_bad: Annotated[int, typer.Option(min=0, help="Leave out up to this many bad rows.")] = 0,
    workers: Workers = None,
    overwrite: Overwrite = False,
) -> None:
    """Pack TSV files of base64 frames. With no captions, the frames are packed alone."""
    options = PackOptions(workers or available_cores(), shard_bytes=int(shard_mb * 2**20), skip_bad=skip_bad)
    with (
        new_folder(out, manifest.NAME, overwrite) as folder,
        open_tsv(
            sources,
            folder,
            captions=captions,
            split=split,
            all_captions=all_captions,
            seed=seed if shuffle else None,
            workers=options.workers,
        ) as source,
    ):
        _write(source, folder, options)
    info(out)


@app.command()
def generate(
    task: Annotated[str, typer.Argument(help=f"One of: {', '.join(GENERATORS)}.")],
    out: Out,
    train: Annotated[int, typer.Option(min=1, help="Samples in OUT/train.")] = 8192,
    val: Annotated[int, typer.Option(min=1, help="Samples in OUT/val.")] = 512,
    seed: Annotated[int, typer.Option(help="Another seed gives other samples.")] = 0,
    workers: Workers = None,
    overwrite: Overwrite = False,
) -> None:
    """Generate a small dataset for a task, in OUT/train and OUT/val."""
    if task not in GENERATORS:
        raise UserError(f"no generator for {task!r}; choose from: {', '.join(GENERATORS)}")
    options = PackOptions(workers or available_cores(), shard_records=1024)
    for split, count in (("train", train), ("val", val)):
        with new_folder(out / split, manifest.NAME, overwrite) as folder:
            _write(GENERATORS[task](split, count, seed), folder, options)
        info(out / split)


@app.command()
def info(
    dataset: Annotated[Path, typer.Argument(help="A dataset's folder.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show what a dataset holds."""
    opened = Dataset(dataset)
    content = opened.manifest
    for shard in range(len(content.shards)):
        opened.files.check(shard)
    size = sum(shard.bytes for shard in content.shards)
    if as_json:
        facts = {
            name: getattr(content, name) for name in ("samples", "records", "groups", "fields", "skipped")
        }
        print(
            json.dumps(
                {**facts, "shards": len(content.shards), "bytes": size, "fingerprint": content.fingerprint}
            )
        )
        return
    print(dataset)
    print(f"  samples  {content.samples:,} ({_counts(content.groups)})")
    print(f"  records  {content.records:,}")
    print(f"  shards   {len(content.shards):,} ({decimal(size)})")
    print(f"  fields   {', '.join(map(json.dumps, content.fields))}")
    if content.skipped:
        print(f"  skipped  {_counts(content.skipped)}; listed in {dataset / SKIPPED}")


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{name}: {count:,}" for name, count in counts.items())


def _write(source: Source[Any], folder: Path, options: PackOptions) -> None:
    console = Console(stderr=True)
    # No refresh thread: worker processes are forked while the bar is showing.
    with Progress(
        console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
    ) as bar:
        packing = bar.add_task("Packing", total=source.count)
        write_dataset(source, folder, options, lambda done: bar.update(packing, advance=done, refresh=True))


def main() -> None:
    logging.basicConfig(format="warning: %(message)s")
    run_command(app)
