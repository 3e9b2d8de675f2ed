"""Sizes as people write them."""

import re

from data_tools.errors import UserError

_PREFIXES = ("", "k", "M", "G", "T", "P", "E", "Z")


def parse_bytes(text: str, origin: str) -> float:
    """`80GB`, `80 G` and `80` are all 80·10⁹ bytes, and `80GiB` is 80·2³⁰."""
    found = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *(?:([kmgt])(i?)b?)?", text.strip().lower())
    if not found or not float(found[1]):
        raise UserError(f"{origin} is {text!r}; write a size such as 80GB or 40960MiB")
    return float(found[1]) * (1024 if found[3] else 1000) ** ("kmgt".index(found[2] or "g") + 1)


def scaled(value: float, unit: str) -> str:
    power = next((at for at in range(len(_PREFIXES)) if value < 999.5 * 1000**at), len(_PREFIXES) - 1)
    return f"{value / 1000**power:.3g} {_PREFIXES[power]}{unit}"


def bytes_text(size: float) -> str:
    return scaled(size, "B") if size else "0"
