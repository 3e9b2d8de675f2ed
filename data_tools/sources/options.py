"""Command-line options that several layouts take."""

from pathlib import Path
from typing import Annotated

import typer

from data_tools.adopt.tars import KeyEnd
from data_tools.media import labels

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
Optional = Annotated[
    list[str] | None, typer.Option(metavar="FIELD", help="A field that samples may lack, such as caption.")
]
Shards = Annotated[
    list[str], typer.Argument(help="Tars, folders of them, or patterns such as '{000..099}.tar'.")
]
MemberFields = Annotated[
    list[str] | None,
    typer.Option(
        "--field", metavar="NAME=MEMBER", help="Such as caption=txt, caption=json:text or frames=jpg."
    ),
]
KeyEnds = Annotated[
    KeyEnd | None,
    typer.Option(help="Where a file's name stops being its sample's key.", show_default="detected"),
]
