"""Touch sensors' names, as people write them."""

import re
import unicodedata
from typing import Any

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
    """`GelSight Mini`, `gelsight_mini` and 3 are one sensor. No value, or −1, is none in particular."""
    text = (
        ""
        if value is None
        else unicodedata.normalize("NFC", str(value)).strip().casefold().removesuffix(".0")
    )
    words = [] if text == "-1" else re.findall(r"[^\s_-]+", text)
    return _SPELLINGS.get("".join(words), "-".join(words)) or UNIVERSAL
