"""Read a YAML file that names TSVs of frames, captions and labels, which are aligned row by row."""

import difflib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from data_tools.errors import UserError
from data_tools.packing.ids_and_classes import id_text
from data_tools.sources.table.rows import quoted_cells
from data_tools.sources.tsv.caption_json import caption_text
from data_tools.sources.tsv.catalog import Catalog, position_key
from data_tools.sources.tsv.rows import MAX_ROW_BYTES, separator_of
from data_tools.util.files import parse_json, read_settings, text_lines
from data_tools.util.json_stream import sections

_KEYS = ("img", "caption", "label", "caption_linelist", "linelist", "caption_coco_format", "composite")


def add_yaml_set(catalog: Catalog, path: Path, *, all_captions: bool) -> None:
    """Add the files that a YAML file names to the catalog.

    A line list chooses the samples. Without one, each row's first caption is a sample, or all of them are.
    """
    names = _Names(path)
    frame_files = names.tsvs("img")
    if not frame_files:
        raise UserError(f"{path}: no 'img' key names the TSV of frames")
    for tsv in frame_files:
        catalog.add_frames(tsv, by_position=True)

    line_list = names.file("caption_linelist") or names.file("linelist")
    catalog.listed = line_list is not None
    catalog.captions = path if names.tsvs("caption") else None
    for key, value, place in _aligned(catalog, names, "caption"):
        for position, caption in enumerate(_captions(value, place)):
            is_sample = not line_list and bool(caption["caption"]) and (all_captions or position == 0)
            catalog.add_annotation(key, caption, is_sample=is_sample)
    for key, value, _ in _aligned(catalog, names, "label"):
        catalog.add_field(key, "label", value)
    if line_list:
        _add_line_list(catalog, line_list, composite=names.composite)
    references = names.file("caption_coco_format")
    if references:
        _add_references(catalog, references)


class _Names:
    """The files that the YAML names, relative to its folder."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.settings = {str(key).lower(): value for key, value in read_settings(path).items()}
        # Other tools keep their own keys here, so only a near miss of one of ours is refused.
        for key in self.settings.keys() - _KEYS:
            near = difflib.get_close_matches(key, set(_KEYS) - self.settings.keys(), 1, cutoff=0.85)
            if near:
                raise UserError(f"{path}: unknown key {key!r}; did you mean {near[0]!r}?")
        self.composite = str(self.settings.get("composite")).lower() in ("true", "yes", "1")

    def file(self, key: str) -> Path | None:
        """Return the file that a key names, or None if the key is not set."""
        return self._find(self.settings[key], key, self.path.parent) if self.settings.get(key) else None

    def tsvs(self, key: str) -> list[Path]:
        """Return the TSVs that a key names. A composite set has a list, or a file that lists them."""
        if isinstance(self.settings.get(key), list):
            if not self.composite:
                raise UserError(f"{self.path}: {key!r} is a list, which needs 'composite: true'")
            return [self._find(name, key, self.path.parent) for name in self.settings[key]]
        file = self.file(key)
        if file and self.composite:
            return [self._find(name, key, file.parent) for _, name in text_lines(file)]
        return [file] if file else []

    def _find(self, name: Any, key: str, beside: Path) -> Path:
        """Find a named file in the folder `beside`, in the YAML file's folder, or in the working folder."""
        if not isinstance(name, str) or len(name) > 4096 or "\t" in name:
            raise UserError(
                f"{self.path}: {key!r} must name a file (with 'composite: true', a list of files)"
            )
        for folder in (beside, self.path.parent, Path()):
            found = folder / name.strip().replace("\\", "/")
            if found.is_file():
                return found
        raise UserError(f"{self.path}: {key!r} names {name!r}, which is not in {beside}")


def _aligned(catalog: Catalog, names: _Names, key: str) -> Iterator[tuple[str, Any, str]]:
    """Yield the catalog key, JSON value and place of each row of a TSV that is aligned with the frames."""
    tsvs = names.tsvs(key)
    if tsvs and len(tsvs) != len(catalog.files):
        raise UserError(
            f"{names.path}: {key!r} names {len(tsvs)} files, but 'img' names {len(catalog.files)}"
        )
    for file, tsv in enumerate(tsvs):
        frames = catalog.files[file].path
        row = -1
        for row, (number, line) in enumerate(text_lines(tsv, MAX_ROW_BYTES)):
            place = f"{tsv}, line {number}"
            source_id, value = _id_and_text(line)
            expected = catalog.id_of(position_key(file, row))
            if source_id != expected:
                other = "does not exist" if expected is None else f"has id {expected!r}"
                raise UserError(f"{place}: has id {source_id[:60]!r}, but row {row + 1} of {frames} {other}")
            yield position_key(file, row), parse_json(value, place) if value else [], place
        if catalog.id_of(position_key(file, row + 1)) is not None:
            raise UserError(f"{tsv}: ends after {row + 1} rows, but {frames} has more")


def _id_and_text(line: str) -> tuple[str, str]:
    """Split a line into its id and the JSON text after it."""
    separator = separator_of(line.encode()).decode()
    source_id, _, rest = line.partition(separator)
    text = rest.strip()
    # A spreadsheet or CSV writer quotes JSON.
    text = quoted_cells(text, separator)[0] if text.startswith(('"[', '"{')) else text.partition("\t")[0]
    return source_id.strip().strip('"'), text


def _captions(value: Any, place: str) -> list[dict[str, Any]]:
    """Read a row's captions as a list of annotations, each with a `caption`."""
    if isinstance(value, dict):
        value = value.get("captions", [value])
    if not isinstance(value, list):
        raise UserError(f"{place}: expected a list of objects with 'caption', or an object with 'captions'")
    captions = []
    for entry in value:
        caption = dict(entry) if isinstance(entry, dict) else {"caption": entry}
        if "caption" not in caption:
            raise UserError(f"{place}: an object has no 'caption'")
        if "id" in caption:
            caption["annotation_id"] = caption.pop("id")
        captions.append({**caption, "caption": caption_text(caption["caption"], place)})
    return captions


def _add_line_list(catalog: Catalog, path: Path, *, composite: bool) -> None:
    """Make a sample of each line's row and caption. A line without a caption index takes the first."""
    form = "file index, row and caption index" if composite else "row and caption index"
    for number, line in text_lines(path):
        place = f"{path}, line {number}"
        cells = [cell.strip('"').removesuffix(".0") for cell in re.split(r" *[\t,; ] *", line.rstrip(",;"))]
        if not any(cells):
            continue
        if not composite:
            cells.insert(0, "0")  # There is only one file.
        if len(cells) not in (2, 3) or not all(cell.isdecimal() and len(cell) < 18 for cell in cells):
            raise UserError(f"{place}: expected the {form}, counted from 0, not {line[:60]!r}")
        file, row, caption = [*map(int, cells), 0][:3]
        key = position_key(file, row)
        if catalog.id_of(key) is None:
            raise UserError(f"{place}: there is no row {row}" + (f" in file {file}" if composite else ""))
        if not catalog.captions:
            catalog.want(key)
        elif catalog.use_annotation(key, caption) == 0:
            raise UserError(f"{place}: row {row} has no caption {caption}")


def _add_references(catalog: Catalog, path: Path) -> None:
    """Add the reference captions in a COCO caption file."""
    with sections(path) as found:
        for section in found:
            for position, entry in section.entries if section.name == "annotations" else ():
                place = f"{path}, annotation {position}"
                if not isinstance(entry, dict) or not {"image_id", "caption"} <= set(entry):
                    raise UserError(f"{place}: expected 'image_id' and 'caption'")
                catalog.add_reference(id_text(entry["image_id"]), caption_text(entry["caption"], place))
