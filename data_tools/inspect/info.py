"""Counts from the manifest, and distributions from an even sample of the rows."""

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

_COMMON, _CATEGORICAL = 10, 1000
_MEASURED_PICTURES = 200


def facts(dataset: Dataset) -> dict[str, Any]:
    content = dataset.manifest
    return {
        **{name: getattr(content, name) for name in ("samples", "records", "groups", "fields", "skipped")},
        "shards": len(content.shards),
        "bytes": sum(shard.bytes for shard in content.shards),
        "fingerprint": content.fingerprint,
        "attributes": content.attributes,
    }


def distributions(dataset: Dataset, count: int) -> dict[str, Any]:
    """`sampled` says how many rows they are taken from."""
    rows, values = dataset.spread(count), defaultdict(list)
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
        "distributions": {name: _summary(found) for name, found in sorted(values.items())},
    }


def _shape(sample: Sample) -> dict[str, int]:
    if not sample.frame_count:
        return {}
    width, height = (
        sample.video.size if sample.video else pictures.header(*sample.read(sample.frames[:1])).size
    )
    return {"frames": sample.frame_count, "picture width": width, "picture height": height}


def _observations(fields: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in fields.items():
        if name == "instances" and isinstance(value, list):
            yield from (
                ("instances.category", str(one.get("category"))) for one in value if isinstance(one, dict)
            )
        if isinstance(value, list):
            yield f"{name} (length)", len(value)
        elif name in ("caption", "question") and isinstance(value, str):
            yield f"{name} (words)", len(value.split())
        elif name != "id" and isinstance(value, str | int | float) and value == value:
            yield f"field {name}" if name in ("bytes", "frames") else name, value


def _summary(values: list[Any]) -> dict[str, Any]:
    counts = Counter(map(str, values))
    summary: dict[str, Any] = {"distinct": len(counts)}
    if all(type(value) in (int, float) and abs(value) < 1e300 for value in values):
        ordered = sorted(values)
        summary |= {"min": ordered[0], "median": ordered[len(ordered) // 2], "max": ordered[-1]}
    if len(counts) <= _COMMON or ("min" not in summary and len(counts) < min(_CATEGORICAL, len(values))):
        summary["common"] = dict(counts.most_common(_COMMON))
    return summary


def lines(dataset: Dataset, found: dict[str, Any]) -> Iterator[str]:
    """`found` holds the facts, and perhaps the distributions."""
    yield str(dataset.path)
    yield f"  samples  {found['samples']:,} ({_counts(found['groups'])})"
    yield f"  records  {found['records']:,}"
    borrowed = ", borrowed" if dataset.manifest.borrows_shards else ""
    yield f"  shards   {found['shards']:,} ({decimal(found['bytes'])}{borrowed})"
    partial = {
        name: f" (in {count:,})" for name, count in found["fields"].items() if count < found["samples"]
    }
    yield "  fields   " + ", ".join(_shown(name) + partial.get(name, "") for name in found["fields"])
    if classes := found["attributes"].get("classes"):
        yield f"  classes  {len(classes):,}"
    if found["skipped"]:
        yield f"  skipped  {_counts(found['skipped'])}; listed in {dataset.path / SKIPPED}"
    if "distributions" in found:
        yield f"\nFrom {found['sampled']:,} samples (numbers are least, median and most):"
        width = max(len(_shown(name)) for name in found["distributions"])
        for name, summary in found["distributions"].items():
            yield f"  {_shown(name):{width}}  {_describe(summary)}"


def _describe(summary: dict[str, Any]) -> str:
    if "min" in summary:
        return " / ".join(f"{summary[name]:,}" for name in ("min", "median", "max"))
    common = summary.get("common", {})
    return (
        f"{summary['distinct']:,} distinct"
        + (f": {_counts(common)}" if common else "")
        + (", …" if 0 < len(common) < summary["distinct"] else "")
    )


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{_shown(name)}: {count:,}" for name, count in counts.items())


def _shown(text: str) -> str:
    """Quoted if it holds anything that a terminal would act on."""
    text = text if len(text) <= 40 else f"{text[:39]}…"
    return text if text.isprintable() else json.dumps(text)
