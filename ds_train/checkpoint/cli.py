"""ds-ckpt. Needs no GPU, launcher or model code."""

from pathlib import Path
from typing import Annotated

import typer

from data_tools.errors import run_command
from ds_train.checkpoint.export import export
from ds_train.checkpoint.folder import SavedModel

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def _group() -> None:
    """Convert ZeRO checkpoints."""


@app.command("export")
def export_command(
    checkpoint: Annotated[Path, typer.Argument(help="A checkpoint, or a run, which means its latest one.")],
    out: Annotated[Path, typer.Argument(help="The folder to create.")],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an existing export.")] = False,
) -> None:
    """Write fp32 safetensors, with the recipe and tokenizer."""
    saved = SavedModel.find(checkpoint)
    export(saved, out, overwrite)
    print(f"exported step {saved.header['step']} to {out}")


def main() -> None:
    run_command(app)
