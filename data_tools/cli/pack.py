"""Build a `ds-shard pack` command for each source layout, with the options that they all share."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from data_tools.cli.options import Out, Overwrite, PartOption, SkipBad, Workers
from data_tools.cli.reports import report_dataset, report_part
from data_tools.packing.conversion import Conversion
from data_tools.packing.inputs import named_inputs
from data_tools.packing.plan import Arrangement
from data_tools.packing.writer import PackOptions, write_dataset
from data_tools.shards.record import Source
from data_tools.storage.location import Location, locate
from data_tools.util.parallel import available_cores
from data_tools.util.parts import Part

MAX_SHARD_RECORDS = 1_000_000


def _shared_options(
    out: Out,
    shard_mb: Annotated[
        float | None,
        typer.Option(min=0.001, help="The approximate size of a shard, in MiB.", show_default="256"),
    ] = None,
    shard_records: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=MAX_SHARD_RECORDS,
            help="The number of records in a shard.",
            show_default="at most 10,000",
        ),
    ] = None,
    shuffle: Annotated[bool, typer.Option(help="Store records in a seeded random order.")] = True,
    seed: Annotated[int, typer.Option(help="The seed of the shuffle and the split.")] = 0,
    val: Annotated[
        float | None,
        typer.Option(min=0, help="Write OUT/train and OUT/val, with this share or number of records in val."),
    ] = None,
    group_by: Annotated[
        str | None,
        typer.Option(
            help="Keep records that share this field's value in one split, as with shared pictures."
        ),
    ] = None,
    resize: Annotated[
        int | None,
        typer.Option(min=1, help="Shrink pictures and their labels to this shorter side, in pixels."),
    ] = None,
    frames: Annotated[
        int | None,
        typer.Option(min=1, help="Store this many frames of each video.", show_default="the video, whole"),
    ] = None,
    quality: Annotated[
        int, typer.Option(min=1, max=100, help="The quality of the JPEGs that --resize and --frames make.")
    ] = 95,
    decode: Annotated[
        bool,
        typer.Option(
            "--decode", help="Decode everything, to find corrupt files and not only truncated ones."
        ),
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


def pack_command(layout: Callable[..., Source[Any]]) -> Callable[..., None]:
    """Return the `pack` command of one source layout.

    Typer reads a command's options from its signature, so the command gets a signature that joins the
    layout's own parameters and the shared ones.

    Args:
        layout: Takes the layout's own options, and returns its source. Its docstring is the command's help.
    """
    own = inspect.signature(layout).parameters
    shared = inspect.signature(_shared_options).parameters

    def command(**values: Any) -> None:
        """Open the source with the layout's own options, and pack it with the shared ones."""
        out, options = _shared_options(**{name: values.pop(name) for name in shared})
        source = layout(**values)
        source.inputs = [*source.inputs, *named_inputs(values)]
        for folder in write_dataset(source, out, options):
            report_dataset(folder)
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
