"""The options that `index` and `pack webdataset` share. They are here so that they import nothing slow."""

from typing import Annotated, Literal

import typer

Optional = Annotated[
    list[str] | None, typer.Option(metavar="FIELD", help="A field that samples may lack, such as caption.")
]
MemberFields = Annotated[
    list[str] | None,
    typer.Option(
        "--field", metavar="NAME=MEMBER", help="Such as caption=txt, caption=json:text or frames=jpg."
    ),
]
KeyEnds = Annotated[
    Literal["first-dot", "last-dot"] | None,
    typer.Option(help="Where a file's name stops being its sample's key.", show_default="detected"),
]
