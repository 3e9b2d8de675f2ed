"""The `ds-ckpt` command line. It needs no GPU or launcher, and only `import` needs torch or model code.

Each command imports what it needs when it runs, so that none waits for the libraries of the others.
"""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from data_tools.errors import UserError, run_command
from data_tools.util.commands import Commands
from ds_train.util.messages import show_messages

app = typer.Typer(
    cls=Commands,
    help="Inspect and convert the ZeRO checkpoints of any DeepSpeed program. A folder of checkpoints, such "
    "as a run, means its latest.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Rich takes longer to load than all the rest.
)

Checkpoint = Annotated[Path, typer.Argument(help="A checkpoint, a run, an export or a weights file.")]
Dtype = Annotated[
    Literal["fp32", "bf16", "fp16"], typer.Option(case_sensitive=False, help="The type of all float tensors.")
]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace an earlier export's files, and keep any others.")
]
Out = Annotated[Path, typer.Argument(help="The folder to create, or one .safetensors or .pt file.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@app.command("export")
def export_command(
    checkpoint: Checkpoint,
    out: Out,
    dtype: Dtype = "fp32",
    file_format: Annotated[
        Literal["safetensors", "pt"],
        typer.Option("--format", case_sensitive=False, help="The format of the weights in a folder."),
    ] = "safetensors",
    shard_mb: Annotated[
        float, typer.Option(min=0.001, help="Split safetensors into files of at most this many MiB.")
    ] = 4096,
    include: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Keep only these tensors or modules.")
    ] = None,
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Leave out these tensors or modules.")
    ] = None,
    strip_prefix: Annotated[
        list[str] | None,
        typer.Option(metavar="PREFIX", help="Remove this from the names that start with it."),
    ] = None,
    adapter: Annotated[
        bool, typer.Option("--adapter", help="Write a LoRA run's adapters for peft, instead of merging them.")
    ] = False,
    ema: Annotated[
        bool,
        typer.Option("--ema", help="Write the moving average that optim.ema kept, not the last weights."),
    ] = False,
    overwrite: Overwrite = False,
) -> None:
    """Write the master weights whole, with the recipe or configuration and the tokenizer."""
    from ds_train.checkpoint.export import ExportOptions, export, export_adapter
    from ds_train.checkpoint.saved import SavedModel

    options = ExportOptions(
        dtype=dtype,
        format=file_format,
        shard_bytes=int(shard_mb * 2**20),
        include=include or (),
        exclude=exclude or (),
        strip_prefixes=strip_prefix or (),
        overwrite=overwrite,
        ema=ema,
    )
    saved = SavedModel.find(checkpoint)
    write = export_adapter if adapter else export
    write(saved, out, options)
    print(f"exported {saved.path} to {out}")


@app.command()
def average(
    checkpoints: Annotated[list[Path], typer.Argument(help="Checkpoints, runs, exports or weights files.")],
    out: Out,
    dtype: Dtype = "fp32",
    overwrite: Overwrite = False,
) -> None:
    """Export the mean of several models' weights, with the last one's recipe and tokenizer."""
    from ds_train.checkpoint.export import ExportOptions, export_mean
    from ds_train.checkpoint.saved import SavedModel

    models = [SavedModel.find(path) for path in checkpoints]
    export_mean(models, out, ExportOptions(dtype, overwrite=overwrite))
    print(f"exported the mean of {len(models)} models to {out}")


@app.command()
def info(
    checkpoint: Checkpoint,
    tensors: Annotated[bool, typer.Option("--tensors", help="List every tensor.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show the layout, step, size and optimizer."""
    from ds_train.checkpoint.info import describe
    from ds_train.checkpoint.saved import SavedModel

    facts = describe(SavedModel.find(checkpoint), with_tensors=tensors)
    if as_json:
        print(json.dumps(facts, indent=2, default=str))
    else:
        _print_facts(facts)


def _print_facts(facts: dict[str, Any], indent: str = "") -> None:
    """Print names and values in two columns, and nested ones indented."""
    width = max(map(len, facts), default=0)
    for key, value in facts.items():
        if isinstance(value, dict):
            print(f"{indent}{key}")
            _print_facts(value, f"{indent}  ")
            continue
        if isinstance(value, list):
            value = ", ".join(map(str, value))
        elif type(value) is int and key != "step":
            value = f"{value:,}"
        print(f"{indent}{key:{width}}  {value}")


@app.command()
def verify(checkpoint: Checkpoint) -> None:
    """Read every file, and name those that are missing or damaged."""
    from data_tools.storage.remote import Url
    from ds_train.checkpoint.remote.downloads import fresh_copy
    from ds_train.checkpoint.saved import SavedModel, as_location
    from ds_train.checkpoint.verify import problems

    place = as_location(checkpoint)
    with fresh_copy(place) as path:
        saved = SavedModel.find(path)
        found = problems(saved)
    if found:
        raise UserError("\nerror: ".join(found))
    print(f"{place if isinstance(place, Url) else saved.path}: no damage found")


@app.command()
def diff(
    first: Checkpoint,
    second: Checkpoint,
    optimizer: Annotated[
        bool, typer.Option("--optimizer", help="Also compare moments and step counts.")
    ] = False,
    tolerance: Annotated[float, typer.Option(min=0, help="The largest difference to accept.")] = 0.0,
    as_json: AsJson = False,
) -> None:
    """List the tensors that differ, on any layouts. Exits with 1 if there are any."""
    from ds_train.checkpoint.diff import differences, tensors_of
    from ds_train.checkpoint.saved import SavedModel
    from ds_train.checkpoint.verify import require_sound

    models = SavedModel.find(first), SavedModel.find(second)
    for saved in models:
        if optimizer and not saved.is_checkpoint:
            raise UserError(f"{saved.path}: holds only weights, so --optimizer has nothing to compare")
        require_sound(saved)
    compared = list(differences(*(tensors_of(saved, with_optimizer=optimizer) for saved in models)))
    differing = [difference for difference in compared if difference.exceeds(tolerance)]
    if as_json:
        print(json.dumps({"compared": len(compared), "differing": list(map(asdict, differing))}, indent=2))
    else:
        _print_facts(
            {
                difference.name: difference.mismatch
                or f"largest {difference.largest:.2e}  relative {difference.relative:.2e}"
                for difference in differing
            }
        )
        by_how_much = f" by more than {tolerance:g}" if tolerance else ""
        print(f"{len(differing)} of {len(compared)} tensors differ{by_how_much}")
    sys.exit(1 if differing else 0)


@app.command("reshard")
def reshard_command(
    checkpoint: Checkpoint,
    out: Annotated[Path, typer.Argument(help="The folder to create, for DeepSpeed's load_checkpoint.")],
    ranks: Annotated[
        int | None, typer.Option(min=1, help="The new world size.", show_default="unchanged")
    ] = None,
    stage: Annotated[
        int | None, typer.Option(min=0, max=3, help="The new stage.", show_default="unchanged")
    ] = None,
    deepspeed: Annotated[
        Path | None,
        typer.Option(
            metavar="JSON", help="The configuration that will load it.", show_default="the saved one"
        ),
    ] = None,
) -> None:
    """Rewrite a checkpoint, with its optimizer state, for another world size or stage."""
    from ds_train.checkpoint.reshard import reshard
    from ds_train.checkpoint.saved import SavedModel
    from ds_train.zero.ds_json import read_deepspeed

    config = read_deepspeed(deepspeed) if deepspeed else None
    saved = SavedModel.find(checkpoint)
    target = reshard(saved, out, stage, ranks, config)
    print(f"wrote {saved.path} to {out} for stage {target.stage} at world size {target.world}")


@app.command("import")
def import_command(
    recipe: Annotated[
        str, typer.Argument(help="The recipe of the published model, such as video-text/base.")
    ],
    file: Annotated[Path, typer.Argument(help="The published checkpoint.")],
    out: Annotated[Path, typer.Argument(help="The export to create.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", show_default=False)
    ] = None,
    dtype: Dtype = "fp32",
    overwrite: Overwrite = False,
) -> None:
    """Turn a published checkpoint of one of ds-train's tasks into an export."""
    from ds_train.checkpoint.export import ExportOptions
    from ds_train.commands.import_weights import import_published

    import_published(recipe, file, out, overrides or [], ExportOptions(dtype, overwrite=overwrite))
    print(f"imported {file} to {out}")


def main() -> None:
    """Run `ds-ckpt` with this process's arguments."""
    show_messages()
    run_command(app)
