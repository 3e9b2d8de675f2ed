"""List the moments of the published labelled touch datasets, which linear probes use."""

import io
import posixpath
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from data_tools.errors import BadSample, UserError
from data_tools.packing.ids_and_classes import id_text
from data_tools.shards.record import Skip
from data_tools.sources.touch.moments import Index, Listed, Moment, each_row, for_each_row, whole_number
from data_tools.util import pickles, sensors
from data_tools.util.files import MAX_SETTINGS_BYTES, read_limited, read_settings

_UNLABELLED = -1
_LAST_OF_VERSION_1 = 100


@for_each_row("touch", "label")
def touch_and_go(index: Index, place: str, row: dict[str, str]) -> Listed:
    """List Touch and Go's labels. Unlabelled frames are kept, because stage 1 also trains on `label.txt`."""
    folder, file = posixpath.split(row["touch"].replace("\\", "/"))
    label = whole_number(row["label"], "label")
    fields: dict[str, Any] = {} if label == _UNLABELLED else {"label": label}
    return index.moment(place, f"{folder}/gelsight_frame/{file}", sensors.GELSIGHT, folder, **fields)


def feel(index: Index) -> Listed:
    """List The Feeling of Success. A grasp is one sample of two frames, one from each finger."""
    splits = {name: split for split, names in feel_splits(index).items() for name in names}

    def read(place: str, row: dict[str, str]) -> Listed:
        item = row["object"]
        number = whole_number(row["number"], "grasp number")
        label = whole_number({"true": 1, "false": 0}.get(row["label"].lower(), row["label"]), "label")
        if item not in splits:
            return [Skip("object that is in no split", place)]
        name = f"{item}/touch_during/{number}"
        frames = [(index.file(f"{name}_{finger}.png"), -1) for finger in "AB"]
        return [
            Moment(
                id=name,
                place=place,
                item=item,
                sensor=sensors.GELSIGHT,
                recording=item,
                order=(number,),
                samples=[frames],
                fields={"label": label, "fingers": 2},
                split=splits[item],
            )
        ]

    return index.rows(["object", "number", "label"], read)


def feel_splits(index: Index) -> dict[str, list[str]]:
    """Read the objects of each split. NumPy saved them as a pickle, which is read without running it."""
    path = index.folder / "split_3.npy"
    file = io.BytesIO(read_limited(path, MAX_SETTINGS_BYTES))
    try:
        np.lib.format.read_magic(file)
        np.lib.format.read_array_header_1_0(file)
        (splits,) = pickles.load(file, path).state[-1]
        return {_split_name(split, path): _names(names) for split, names in splits.items()}
    except (ValueError, TypeError, AttributeError, LookupError):
        raise UserError(f"{path}: expected a dictionary from each split to its objects' names") from None


def _names(value: Any) -> list[str]:
    """Read names from a list, or from the inert remains of a pickled NumPy array."""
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
    """Read the [object, number] pairs of each split from `split.json`."""
    path = index.folder / "split.json"
    splits = {_split_name(name, path): pairs for name, pairs in read_settings(path).items()}
    if not all(isinstance(pairs, list) for pairs in splits.values()):
        raise UserError(f"{path}: each split must be a list of [object, number]")
    return splits


def objectfolder(index: Index, *, version: int) -> Listed:
    """List simulated ObjectFolder touches. Version 1 is objects 1 to 100, and version 2 is the rest."""
    classes = read_settings(index.folder / "label.json")

    def read(split: str, place: str, pair: Any) -> Listed:
        if not isinstance(pair, list) or len(pair) != 2:
            raise BadSample("expected [object, number]")
        item = whole_number(pair[0], "object")
        number = whole_number(pair[1], "number")
        if str(item) not in classes:
            raise BadSample(f"label.json has no object {item}")
        if (item <= _LAST_OF_VERSION_1) == (version == 1):
            name = f"{item}/{number}.png"
            yield Moment(
                id=name,
                place=place,
                item=str(item),
                sensor=sensors.UNIVERSAL,
                recording=str(item),
                order=(number,),
                samples=[[(index.file(name), -1)]],
                fields={"label": classes[str(item)]},
                split=split,
            )

    for split, pairs in objectfolder_splits(index).items():
        yield from each_row(
            Path(f"{index.folder / 'split.json'}, {split}"), enumerate(pairs, 1), partial(read, split)
        )
