"""Arguments and options that several commands take."""

from typing import Annotated

import typer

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
