"""Offer a `pack` command for each layout, but build only the one that is run, as each takes a while."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

import typer
from typer.core import TyperGroup
from typer.main import get_command


class LayoutCommands(TyperGroup):
    """The `cls` of the `pack` group."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.commands = _OnDemand()  # type: ignore[assignment]


class _OnDemand(Mapping[str, Any]):
    """The commands by name."""

    def __getitem__(self, name: str) -> Any:
        return _command(name)

    def __iter__(self) -> Iterator[str]:
        from data_tools.sources import LAYOUTS

        return iter(LAYOUTS)

    def __len__(self) -> int:
        return sum(1 for _ in self)


@cache
def _command(name: str) -> Any:
    from data_tools.cli.pack import pack_command
    from data_tools.sources import LAYOUTS

    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    app.command(name)(pack_command(LAYOUTS[name]))
    return get_command(app)
