"""Build a `ds-shard pack` command for each source layout, with the options that they all share."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from data_tools.packing.conversion import Conversion
from data_tools.packing.inputs import named_inputs
from data_tools.packing.plan import Arrangement
from data_tools.packing.writer import PackOptions, write_dataset
from data_tools.shards.record import Source
from data_tools.storage.location import Location, locate
from data_tools.util.parallel import available_cores
from data_tools.util.parts import Part

Out = Annotated[str, typer.Argument(help="The folder to create, or an s3:// URL.")]
Workers = Annotated[
    int | None, typer.Option(min=1, help="The number of processes to use.", show_default="all cores")
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace what an earlier command wrote there.")]
SkipBad = Annotated[int, typer.Option(min=0, help="Leave out up to this many bad rows, and list them.")]
PartOption = Annotated[
    str | None,
    typer.Option(
        metavar="K/N",
        help="Do only share K of N (from 0), as one task of an array. Then run the command without this.",
    ),
]

MAX_SHARD_RECORDS = 1_000_000


def _option(*names: str, **settings: Any) -> Any:
    """Declare an option that `--help` lists under "Packing"."""
    return typer.Option(*names, rich_help_panel="Packing", **settings)


def _shared_options(
    out: Out,
    shard_mb: Annotated[
        float | None, _option(min=0.001, help="The approximate size of a shard, in MiB.", show_default="256")
    ] = None,
    shard_records: Annotated[
        int | None,
        _option(
            min=1,
            max=MAX_SHARD_RECORDS,
            help="The number of records in a shard.",
            show_default="at most 10,000",
        ),
    ] = None,
    shuffle: Annotated[bool, _option(help="Store records in a seeded random order.")] = True,
    seed: Annotated[int, _option(help="The seed of the shuffle and the split.")] = 0,
    val: Annotated[
        float | None,
        _option(min=0, help="Write OUT/train and OUT/val, with this share or number of records in val."),
    ] = None,
    group_by: Annotated[
        str | None,
        _option(help="Keep records that share this field's value in one split, as with shared pictures."),
    ] = None,
    resize: Annotated[
        int | None, _option(min=1, help="Shrink pictures and their labels to this shorter side, in pixels.")
    ] = None,
    frames: Annotated[
        int | None,
        _option(min=1, help="Store this many frames of each video.", show_default="the video, whole"),
    ] = None,
    quality: Annotated[
        int, _option(min=1, max=100, help="The quality of the JPEGs that --resize and --frames make.")
    ] = 95,
    decode: Annotated[
        bool,
        _option("--decode", help="Decode everything, to find corrupt files and not only truncated ones."),
    ] = False,
    skip_bad: SkipBad = 0,
    workers: Workers = None,
    overwrite: Overwrite = False,
    part: PartOption = None,
) -> tuple[Location, PackOptions]:
    """Turn the options that every `pack` command has into its output folder and settings."""
    # If only one limit is given, the other's default does not apply.
    limits = {
        "shard_bytes": (shard_mb or float("inf")) * 2**20,
        "shard_records": shard_records or MAX_SHARD_RECORDS,
    }
    return locate(out), PackOptions(
        workers or available_cores(),
        skip_bad=skip_bad,
        overwrite=overwrite,
        arrangement=Arrangement(shuffle, seed, val, group_by),
        conversion=Conversion(resize, frames, quality, decode),
        part=None if part is None else Part.parse(part),
        **(limits if shard_mb or shard_records else {}),  # type: ignore[arg-type]
    )


def report_part(part: Part) -> None:
    """Say that one part of a command has finished, and what comes next."""
    print(f"Part {part} is done. Once all {part.parts} are, run the same command without --part.")


def pack_command(
    layout: Callable[..., Source[Any]], report: Callable[[Location], None]
) -> Callable[..., None]:
    """Return the `pack` command of one source layout.

    Typer reads a command's options from its signature, so the command gets a signature that joins the
    layout's own parameters and the shared ones.

    Args:
        layout: Takes the layout's own options, and returns its source. Its docstring is the command's help.
        report: Is called with each dataset that the command wrote.
    """
    own = inspect.signature(layout).parameters
    shared = inspect.signature(_shared_options).parameters

    def command(**values: Any) -> None:
        """Open the source with the layout's own options, and pack it with the shared ones."""
        out, options = _shared_options(**{name: values.pop(name) for name in shared})
        source = layout(**values)
        source.inputs = [*source.inputs, *named_inputs(values)]
        for folder in write_dataset(source, out, options):
            report(folder)
        if options.part:
            report_part(options.part)

    parameters = [
        parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for parameter in (*own.values(), *shared.values())
    ]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    command.__doc__ = layout.__doc__
    return command
