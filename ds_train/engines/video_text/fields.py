"""Read a sample's texts: its caption, its question, its options and the right answer."""

import json
from itertools import takewhile
from typing import Any

from data_tools.errors import BadSample
from data_tools.reader import Sample
from data_tools.shards.record import FIELDS_MEMBER


def required_text(sample: Sample, field: str) -> str:
    """Return a field that must be text."""
    text = sample.fields.get(field)
    if not text:
        raise BadSample(f"the sample has no {field}")
    if not isinstance(text, str):
        raise BadSample(f"the sample's {field} is not text")
    return text


def options_of(sample: Sample) -> list[str]:
    """Return the fields `option_0`, `option_1` and so on, up to the first that is missing or empty."""
    values = (sample.fields.get(f"option_{number}") for number in range(len(sample.fields)))
    return [str(value) for value in takewhile(lambda value: value not in (None, ""), values)]


def answer_of(sample: Sample) -> str:
    """Return the right answer, or "" if its number is not in the list.

    An integer numbers the dataset's list of answers, or without one the sample's options. With neither, the
    field is the answer itself.
    """
    answer = sample.fields.get("answer")
    if answer in (None, ""):
        raise BadSample("the sample has no answer")
    listed = sample.dataset.manifest.attributes.get("answers") or options_of(sample)
    if not listed or not isinstance(answer, int):
        return str(answer)
    return listed[answer] if 0 <= answer < len(listed) else ""


def right_option(sample: Sample) -> int:
    """Return the number of the right option."""
    options = options_of(sample)
    if len(options) < 2:
        raise BadSample("the sample has no options to choose from, in option_0, option_1 and so on")
    answer = answer_of(sample)
    number = sample.fields["answer"]
    if isinstance(number, int) and options[number : number + 1] == [answer]:  # Options may repeat.
        return number
    if answer in options:
        return options.index(answer)
    if answer in map(str, range(len(options))):  # A table's cells are text.
        return int(answer)
    raise BadSample(f"the answer {str(number)[:60]!r} is none of the sample's {len(options)} options")


def references_of(sample: Sample) -> list[str]:
    """Return all captions of a sample's video, including those that were packed without becoming samples."""
    if sample.fields.get("references"):
        return [str(caption) for caption in sample.fields["references"]]
    stored: dict[str, Any] = {}
    if not sample.dataset.manifest.mapping:
        stored = json.loads(sample.read([FIELDS_MEMBER])[0])
    captions = [annotation.get("caption") for annotation in stored.get("annotations", ())]
    return [
        str(caption) for caption in (captions if any(captions) else [sample.fields.get("caption")]) if caption
    ]
