"""Summarize a dataset for `ds-shard info`: counts from its manifest, and distributions from some rows."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from rich.filesize import decimal

from data_tools.errors import BadSample
from data_tools.media import pictures
from data_tools.packing.output import SKIPPED
from data_tools.reader import Dataset, Sample

# How many of a field's most common values are listed, if it has fewer than _MAX_CATEGORIES distinct ones.
_LISTED_VALUES = 10
_MAX_CATEGORIES = 1000
_MEASURED_PICTURES = 200


def facts(dataset: Dataset) -> dict[str, Any]:
    """Return the counts, sizes and attributes that the manifest gives, without reading a shard."""
    manifest = dataset.manifest
    return {
        **{name: getattr(manifest, name) for name in ("samples", "records", "groups", "fields", "skipped")},
        "shards": len(manifest.shards),
        "bytes": sum(shard.bytes for shard in manifest.shards),
        "fingerprint": manifest.fingerprint,
        "attributes": manifest.attributes,
    }


def distributions(dataset: Dataset, count: int) -> dict[str, Any]:
    """Measure the fields and image sizes of at most `count` evenly spaced samples.

    Returns:
        The number of samples under `sampled`, and a summary of each quantity under `distributions`.
    """
    rows = dataset.spread(count)
    values = defaultdict(list)
    for sample in dataset.samples(rows, fields_only=True):
        values["bytes"].append(sum(sample.places[name][2] for name in sample.members))
        with suppress(BadSample):  # `verify` reports these.
            for name, value in _observations(sample.fields):
                values[name].append(value)
    for sample in dataset.samples(dataset.spread(min(count, _MEASURED_PICTURES))):
        with suppress(BadSample):
            for name, value in _shape(sample).items():
                values[name].append(value)
    return {
        "sampled": len(rows),
        "distributions": {name: _summary(observed) for name, observed in sorted(values.items())},
    }


def _shape(sample: Sample) -> dict[str, int]:
    """Return a sample's number of frames, and their width and height."""
    if not sample.frame_count:
        return {}
    width, height = (
        sample.video.size if sample.video else pictures.header(*sample.read(sample.frames[:1])).size
    )
    return {"frames": sample.frame_count, "picture width": width, "picture height": height}


def _observations(fields: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield a name and a value for each thing to count in a sample's fields."""
    for name, value in fields.items():
        if name == "instances" and isinstance(value, list):
            yield from (
                ("instances.category", str(instance.get("category")))
                for instance in value
                if isinstance(instance, dict)
            )
        if isinstance(value, list):
            yield f"{name} (length)", len(value)
        elif name in ("caption", "question") and isinstance(value, str):
            yield f"{name} (words)", len(value.split())
        elif name != "id" and isinstance(value, str | int | float) and value == value:  # Not NaN.
            yield f"field {name}" if name in ("bytes", "frames") else name, value


def _summary(values: list[Any]) -> dict[str, Any]:
    """Summarize values by their number of distinct ones, their range and the most common ones."""
    counts = Counter(map(str, values))
    summary: dict[str, Any] = {"distinct": len(counts)}
    if all(type(value) in (int, float) and abs(value) < 1e300 for value in values):
        ordered = sorted(values)
        summary |= {"min": ordered[0], "median": ordered[len(ordered) // 2], "max": ordered[-1]}
    if len(counts) <= _LISTED_VALUES or (
        "min" not in summary and len(counts) < min(_MAX_CATEGORIES, len(values))
    ):
        summary["common"] = dict(counts.most_common(_LISTED_VALUES))
    return summary


def lines(dataset: Dataset, report: dict[str, Any]) -> Iterator[str]:
    """Yield the text of a report, which holds the `facts` and perhaps the `distributions`."""
    yield str(dataset.path)
    yield f"  samples  {report['samples']:,} ({_counts(report['groups'])})"
    yield f"  records  {report['records']:,}"
    borrowed = ", borrowed" if dataset.manifest.borrows_shards else ""
    yield f"  shards   {report['shards']:,} ({decimal(report['bytes'])}{borrowed})"
    partial = {
        name: f" (in {count:,})" for name, count in report["fields"].items() if count < report["samples"]
    }
    yield "  fields   " + ", ".join(_printable(name) + partial.get(name, "") for name in report["fields"])
    if report["attributes"].get("classes"):
        yield f"  classes  {len(report['attributes']['classes']):,}"
    if report["skipped"]:
        yield f"  skipped  {_counts(report['skipped'])}; listed in {dataset.path / SKIPPED}"
    if "distributions" in report:
        yield f"\nFrom {report['sampled']:,} samples (numbers are least, median and most):"
        width = max(len(_printable(name)) for name in report["distributions"])
        for name, summary in report["distributions"].items():
            yield f"  {_printable(name):{width}}  {_describe(summary)}"


def _describe(summary: dict[str, Any]) -> str:
    """Format one distribution's summary as a line."""
    if "min" in summary:
        return " / ".join(f"{summary[name]:,}" for name in ("min", "median", "max"))
    common = summary.get("common", {})
    return (
        f"{summary['distinct']:,} distinct"
        + (f": {_counts(common)}" if common else "")
        + (", …" if 0 < len(common) < summary["distinct"] else "")
    )


def _counts(counts: dict[str, int]) -> str:
    """Format counts as `name: count, ...`."""
    return ", ".join(f"{_printable(name)}: {count:,}" for name, count in counts.items())


def _printable(text: str) -> str:
    """Shorten a user's text, and quote it if it holds anything that a terminal would act on."""
    text = text if len(text) <= 40 else f"{text[:39]}…"
    return text if text.isprintable() else json.dumps(text)
