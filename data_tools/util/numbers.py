"""Read numbers as spreadsheets write them, in any country."""

import re
from decimal import Decimal, InvalidOperation

# With a decimal point, and then with a decimal comma. Either may have its thousands set apart.
_FORMS = (
    (re.compile(r"[-+]?[1-9]\d{0,2}([, '\xa0\u202f]\d{3})+(\.\d*)?"), "."),
    (re.compile(r"[-+]?([1-9]\d{0,2}([. '\xa0\u202f]\d{3})+|\d*),\d+([eE][-+]?\d{1,3})?"), ","),
)


def readings(text: str) -> list[Decimal]:
    """Return each exact number that a text may mean: none for `n/a`, one for `0,9`, and two for `1,234`."""
    text = text.strip().replace("−", "-")
    try:
        number = Decimal(text)
    except InvalidOperation:
        return [
            Decimal(re.sub(rf"[^\deE+\-{mark}]", "", text).replace(mark, "."))
            for form, mark in _FORMS
            if form.fullmatch(text)
        ]
    return [] if number.is_nan() else [number]
