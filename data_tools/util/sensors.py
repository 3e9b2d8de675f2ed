"""Normalize the names of touch sensors, however people write them."""

import re
import unicodedata
from typing import Any

# Stands for no sensor in particular.
UNIVERSAL = "universal"
# In the order of their published numbers.
PUBLISHED = GELSIGHT, DIGIT, OBJECTFOLDER, GELSIGHT_MINI, DURAGEL = (
    "gelsight",
    "digit",
    "objectfolder-real",
    "gelsight-mini",
    "duragel",
)
_SPELLINGS = {
    **{name.replace("-", ""): name for name in PUBLISHED},
    **{str(number): name for number, name in enumerate(PUBLISHED)},
}


def sensor_name(value: Any) -> str:
    """Return a sensor's standard name, so that `GelSight Mini`, `gelsight_mini` and 3 are one sensor.

    No value, or −1, gives UNIVERSAL.
    """
    text = unicodedata.normalize("NFC", str(value)).strip().casefold().removesuffix(".0")
    words = [] if value is None or text == "-1" else re.findall(r"[^\s_-]+", text)
    return _SPELLINGS.get("".join(words), "-".join(words)) or UNIVERSAL
