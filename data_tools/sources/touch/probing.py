"""The published labelled datasets, for linear probes."""

import posixpath
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from data_tools.errors import BadSample, UserError
from data_tools.packing.values import id_text
from data_tools.shards.record import Skip
from data_tools.sources.touch.moments import Index, Listed, Moment, each_row, whole_number
from data_tools.util import pickles, sensors
from data_tools.util.files import MAX_SETTINGS_BYTES, read_settings, too_large

_UNLABELLED = -1
_LAST_OF_VERSION_1 = 100


def touch_and_go(index: Index) -> Listed:
    """`label.txt` is also stage 1's list, so a frame without a label is kept."""

    def read(place: str, row: dict[str, str]) -> Listed:
        folder, file = posixpath.split(row["touch"].replace("\\", "/"))
        label = whole_number(row["label"], "label")
        fields: dict[str, Any] = {} if label == _UNLABELLED else {"label": label}
        return index.moment(place, f"{folder}/gelsight_frame/{file}", sensors.GELSIGHT, folder, **fields)

    return index.rows(["touch", "label"], read)


def feel(index: Index) -> Listed:
    splits = {name: split for split, names in feel_splits(index).items() for name in names}

    def read(place: str, row: dict[str, str]) -> Listed:
        item, number = row["object"], whole_number(row["number"], "grasp number")
        label = {"true": 1, "false": 0}.get(row["label"].lower(), row["label"])
        fields, name = {"label": whole_number(label, "label"), "fingers": 2}, f"{item}/touch_during/{number}"
        if item not in splits:
            return [Skip("object that is in no split", place)]
        frames = [(index.file(f"{name}_{finger}.png"), -1) for finger in "AB"]
        return [
            Moment(
                name,
                place,
                item,
                sensors.GELSIGHT,
                item,
                (number,),
                [frames],
                fields=fields,
                split=splits[item],
            )
        ]

    return index.rows(["object", "number", "label"], read)


def feel_splits(index: Index) -> dict[str, list[str]]:
    """NumPy saved this dictionary as a pickle, which is read without running it."""
    path = index.folder / "split_3.npy"
    if path.stat().st_size > MAX_SETTINGS_BYTES:
        raise too_large(path, MAX_SETTINGS_BYTES)
    with path.open("rb") as file:
        try:
            np.lib.format.read_magic(file)
            np.lib.format.read_array_header_1_0(file)
            (splits,) = pickles.load(file, path).state[-1]
            return {_split_name(split, path): _names(names) for split, names in splits.items()}
        except (ValueError, TypeError, AttributeError, LookupError):
            raise UserError(f"{path}: expected a dictionary from each split to its objects' names") from None


def _names(value: Any) -> list[str]:
    """A list of names, or what is left of a NumPy array of them."""
    if isinstance(value, pickles.Inert):
        _, (count,), _, _, value = value.state
        if isinstance(value, bytes):
            value = np.frombuffer(value, f"<U{len(value) // 4 // count}").tolist() if count else []
    return [
        name.args[1].decode("utf-32-le") if isinstance(name, pickles.Inert) else id_text(name)
        for name in value
    ]


def _split_name(name: object, path: Path) -> str:
    if not (isinstance(name, str) and name.isidentifier()):
        raise UserError(f"{path}: {str(name)[:60]!r} cannot be a split's name, which becomes a folder's")
    return name


def objectfolder_splits(index: Index) -> dict[str, list[Any]]:
    path = index.folder / "split.json"
    splits = {_split_name(name, path): pairs for name, pairs in read_settings(path).items()}
    if not all(isinstance(pairs, list) for pairs in splits.values()):
        raise UserError(f"{path}: each split must be a list of [object, number]")
    return splits


def _objectfolder(version: int, index: Index) -> Listed:
    classes = read_settings(index.folder / "label.json")

    def read(split: str, place: str, pair: Any) -> Listed:
        if not isinstance(pair, list) or len(pair) != 2:
            raise BadSample("expected [object, number]")
        item, number = whole_number(pair[0], "object"), whole_number(pair[1], "number")
        if str(item) not in classes:
            raise BadSample(f"label.json has no object {item}")
        if (item <= _LAST_OF_VERSION_1) == (version == 1):
            name, fields = f"{item}/{number}.png", {"label": classes[str(item)]}
            frames = [[(index.file(name), -1)]]
            yield Moment(
                name,
                place,
                str(item),
                sensors.UNIVERSAL,
                str(item),
                (number,),
                frames,
                fields=fields,
                split=split,
            )

    for split, pairs in objectfolder_splits(index).items():
        yield from each_row(
            Path(f"{index.folder / 'split.json'}, {split}"), enumerate(pairs, 1), partial(read, split)
        )


objectfolder_1, objectfolder_2 = partial(_objectfolder, 1), partial(_objectfolder, 2)
