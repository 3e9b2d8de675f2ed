"""Read a list of samples, as `ds-train replay --samples` prints it: one JSON object per line."""

from pathlib import Path

from data_tools.errors import UserError, placed
from data_tools.reader import Dataset, Sample
from data_tools.util.files import parse_json, text_lines

MAX_LISTED = 10_000


def read_sample_list(path: Path) -> list[tuple[Sample, dict[str, int]]]:
    """Return each listed sample, with its `step` and `micro_batch` if the list has them.

    Raises:
        UserError: A line names no sample, or its dataset has changed since the list was made.
    """
    datasets: dict[str, Dataset] = {}
    listed = []
    for number, line in text_lines(path):
        place = f"{path}, line {number}"
        entry = parse_json(line, place)
        if not (isinstance(entry, dict) and isinstance(entry.get("dataset"), str) and "row" in entry):
            raise UserError(f"{place}: needs a `dataset` and a `row`, as `ds-train replay --samples` gives")
        with placed(place):
            if entry["dataset"] not in datasets:
                datasets[entry["dataset"]] = Dataset(entry["dataset"])
            sample = _sample_of(datasets[entry["dataset"]], entry["row"], entry.get("content"))
        listed.append((sample, {name: entry[name] for name in ("step", "micro_batch") if name in entry}))
        if len(listed) > MAX_LISTED:
            raise UserError(f"{path}: lists more than {MAX_LISTED:,} samples; keep only some of its lines")
    if not listed:
        raise UserError(f"{path}: lists no samples")
    return listed


def _sample_of(dataset: Dataset, row: object, fingerprint: object) -> Sample:
    if fingerprint not in (None, dataset.manifest.fingerprint):
        raise UserError(f"{dataset.path} has changed since this list was made, so its rows are other samples")
    if type(row) is not int:
        raise UserError(f"the row is {row!r}, but must be a whole number without quotes or a decimal point")
    if not 0 <= row < len(dataset):
        raise UserError(f"the row is {row!r}, but {dataset.path} has rows 0 to {len(dataset) - 1}")
    return dataset[row]
