"""Command-line options that several layouts take."""

from pathlib import Path
from typing import Annotated

import typer

from data_tools.media import labels
from data_tools.util import tar_options

AllCaptions = Annotated[
    bool, typer.Option("--all-captions", help="Make a sample of every caption, not only the first.")
]
Classes = Annotated[
    Path | None, typer.Option(help="Class names in label order: a file with one per line, or a dataset.")
]
ColumnFields = Annotated[
    list[str] | None, typer.Option("--field", metavar="NAME=COLUMN", help="Such as media=img or caption=alt.")
]
DrawnOn = Annotated[
    labels.DrawnOn | None,
    typer.Option(help="How pictures with an EXIF rotation were labelled, where sizes do not tell."),
]
Optional = tar_options.Optional
Shards = Annotated[
    list[str], typer.Argument(help="Tars, folders of them, or patterns such as '{000..099}.tar'.")
]
