"""Parse and format sizes as people write them, such as 80GB."""

import re

from data_tools.errors import UserError

_PREFIXES = ("", "k", "M", "G", "T", "P", "E", "Z")


def parse_bytes(text: str, origin: str) -> float:
    """Parse a size into bytes: `80GB`, `80 G` and `80` are all 80·10⁹, and `80GiB` is 80·2³⁰.

    Args:
        text: The size.
        origin: What to call it in an error, such as "--memory".
    """
    found = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *(?:([kmgt])(i?)b?)?", text.strip().lower())
    if not found or not float(found[1]):
        raise UserError(f"{origin} is {text!r}; write a size such as 80GB or 40960MiB")
    number, prefix, is_binary = found.groups()
    power = "kmgt".index(prefix or "g") + 1
    return float(number) * (1024 if is_binary else 1000) ** power


def scaled(value: float, unit: str) -> str:
    """Format a value with three digits and an SI prefix, such as "1.25 TFLOPs"."""
    power = sum(value >= 999.5 * 1000**index for index in range(len(_PREFIXES) - 1))
    return f"{value / 1000**power:.3g} {_PREFIXES[power]}{unit}"


def bytes_text(size: float) -> str:
    """Format a number of bytes, such as "1.5 GB"."""
    return scaled(size, "B") if size else "0"
