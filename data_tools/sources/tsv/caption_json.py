"""Read the captions in a `txt_<name>.json` file.

For pretraining it maps split → id → captions. For a downstream task it maps split → a list of records.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from data_tools.errors import UserError
from data_tools.packing.ids_and_classes import id_text
from data_tools.sources.tsv.catalog import Catalog
from data_tools.util.json_stream import Section, sections

_ANSWER_NAMES = ("ans2label", "vocab")


def add_caption_json(
    catalog: Catalog, path: Path, split: str | None, tsvs: Sequence[Path], *, all_captions: bool
) -> None:
    """Add one split's captions or questions to the catalog.

    Args:
        catalog: Where they are joined to their frames.
        path: The JSON file.
        split: The split to read. By default it is the only one, or the one in the TSVs' names.
        tsvs: The files of frames.
        all_captions: Whether every caption becomes a sample, and not only a video's first.
    """
    catalog.captions = path
    splits = []
    with sections(path) as found:
        for section in found:
            if section.name in _ANSWER_NAMES:
                catalog.attributes["answers"] = _answers(section, path)
            elif next(section.entries, None):
                splits.append(section.name)
    split = _choose_split(path, splits, split, tsvs)
    with sections(path) as found:
        section = next(section for section in found if section.name == split)
        # A downstream TSV holds the videos of every split, so its other rows are not missing anything.
        catalog.listed = section.is_list
        for key, value in section.entries:
            if section.is_list:
                _add_record(catalog, value, f"{path}, {split} record {key + 1}")
                continue
            captions = value if isinstance(value, list) else [value]
            texts = [caption_text(caption, f"{path}, {split} id {key!r}") for caption in captions]
            for position, text in enumerate(filter(None, texts)):
                catalog.add_annotation(
                    key.strip(), {"caption": text}, is_sample=all_captions or position == 0
                )


def caption_text(caption: Any, place: str) -> str:
    """Read a caption that is a string, or a list of sentences to join. A missing one is ""."""
    sentences = caption if isinstance(caption, list) else [caption or ""]
    if not all(isinstance(sentence, str) for sentence in sentences):
        raise UserError(f"{place}: a caption must be text, not {str(caption)[:60]}")
    return " ".join(sentence.strip() for sentence in sentences).strip()


def _choose_split(path: Path, splits: list[str], asked: str | None, tsvs: Sequence[Path]) -> str:
    """Return the split that was asked for, or else the only one, or else the one in the TSVs' names."""
    if asked:
        matches = [asked] if asked in splits else [name for name in splits if name.lower() == asked.lower()]
    elif len(splits) == 1:
        matches = splits
    else:
        words = [re.split(r"[^a-z0-9]+", tsv.stem.lower()) for tsv in tsvs]
        matches = [name for name in splits if all(name.lower() in stem for stem in words)]
    if len(matches) != 1:
        problem = f"has no captions under {asked!r}" if asked else "does not say which split to pack"
        raise UserError(f"{path}: {problem}; pass --split with one of: {', '.join(splits) or '(none found)'}")
    return matches[0]


def _answers(section: Section, path: Path) -> list[str]:
    """Read the answers' names in label order, from a list or from a map of name to label."""
    labels = [(key, name) if section.is_list else (name, key) for key, name in section.entries]
    names = {id_text(label): str(name) for label, name in labels}
    if set(names) != {str(label) for label in range(len(labels))}:
        raise UserError(f"{path}: {section.name!r} must number its answers from 0 without gaps or repeats")
    return [names[str(label)] for label in range(len(labels))]


def _add_record(catalog: Catalog, record: Any, place: str) -> None:
    """Add one downstream record: a video's id with a caption, or a question or options and the answer."""
    if (
        not isinstance(record, dict)
        or record.get("video") is None
        or not {"caption", "question", "option_0"} & set(record)
    ):
        raise UserError(
            f"{place}: expected an object with 'video', and 'caption' or 'question' or 'option_0'"
        )
    key = id_text(record.pop("video"))
    if "id" in record:
        record["annotation_id"] = record.pop("id")  # `id` is the video's.
    for name in {"caption", "question"} & set(record):
        record[name] = caption_text(record[name], place)
    if "question" in record or "option_0" in record:
        answer = id_text(record.get("answer"))
        if not re.fullmatch(r"-?\d{1,9}", answer):
            raise UserError(f"{place}: 'answer' must be an integer, not {record.get('answer')!r}")
        record["answer"] = int(answer)
    if record.get("caption") or record.get("question") or record.get("option_0"):
        catalog.add_annotation(key, record, is_sample=True)
    else:
        catalog.skip("no caption", f"{place}: the text for {key!r} is empty")
