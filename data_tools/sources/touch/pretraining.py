"""The nine published datasets that the encoder is pretrained on."""

import posixpath
import re
from functools import partial
from pathlib import Path

from data_tools.errors import BadSample, UserError
from data_tools.packing.values import id_text
from data_tools.sources.touch.moments import Index, Listed, each_row, pictures_in, whole_number
from data_tools.util import sensors
from data_tools.util.files import read_settings

_YCB_STRIDE = 3
# TacQuad's folders, in the order of its columns.
_TACQUAD = {"gelsight": sensors.GELSIGHT_MINI, "digit": sensors.DIGIT, "duragel": sensors.DURAGEL}


def _text(dataset: str, number: str) -> str | None:
    return f"{dataset}_{id_text(number).removesuffix('.0')}" if number else None


def _above(name: str, folders: int) -> str:
    """The folder so many above a frame, which stands for the item."""
    return "/".join(re.split(r"[/\\]", name)[:-folders]) or "."


def touch_and_go(index: Index) -> Listed:
    def read(place: str, row: dict[str, str]) -> Listed:
        folder, file = row["folder"], f"{whole_number(row['frame'].removesuffix('.jpg'), 'frame'):010d}.jpg"
        withheld = whole_number(row["test"] or 0, "test flag")
        text = None if withheld else _text("tag", row["text"])
        touch, photo = (f"{folder}/{kind}_frame/{file}" for kind in ("gelsight", "video"))
        return index.moment(place, touch, sensors.GELSIGHT, folder, photo=photo, text=text)

    return index.rows(["folder", "frame", "text", "test"], read)


def objectfolder_real(index: Index) -> Listed:
    def read(place: str, row: dict[str, str]) -> Listed:
        touch, text = row["touch"], _text("obj", row["text"])
        return index.moment(
            place, touch, sensors.OBJECTFOLDER, _above(touch, 2), photo=row["photo"], text=text
        )

    return index.rows(["touch", "photo", "text"], read)


def visgel(index: Index) -> Listed:
    def read(place: str, row: dict[str, str]) -> Listed:
        name = re.sub(r"^[/\\]*(images[/\\]touch[/\\])?", "", row["touch"])
        touch, photo = f"images/touch/{name}", f"images/vision/{name}"
        return index.moment(place, touch, sensors.GELSIGHT, _above(name, 1), photo=photo)

    return index.rows(["touch"], read)


def cloth(index: Index) -> Listed:
    return index.rows(
        ["touch"],
        lambda place, row: index.moment(place, row["touch"], sensors.GELSIGHT, _above(row["touch"], 2)),
    )


def tvl(index: Index) -> Listed:
    return index.rows(["touch", "text"], lambda place, row: _tvl(index, place, row["touch"], row["text"]))


def tvl_contacts(index: Index) -> Listed:
    names = read_settings(index.path).get("tactile")
    if not isinstance(names, list):
        raise UserError(f"{index.path}: has no list named 'tactile'")
    # The three lists may go into one dataset, so names start above their own folder.
    folder = Path(index.root).resolve()
    above = Index(index.path, folder.parent, None, {}, [])
    return each_row(
        index.path, enumerate(names, 1), lambda place, name: _tvl(above, place, f"{folder.name}/{name}", "")
    )


def _tvl(index: Index, place: str, touch: str, text: str) -> Listed:
    photo = "vision".join(touch.rsplit("tactile", 1)) if "tactile" in touch else None
    return index.moment(place, touch, sensors.DIGIT, _above(touch, 2), photo=photo, text=_text("tvl", text))


def ssvtp(index: Index) -> Listed:
    def read(place: str, name: str) -> Listed:
        if len(parts := name.split("_")) < 3:
            raise BadSample(f"{name[:60]!r} is not named like image_7_tac.jpg")
        photo, text = f"images_rgb/{name.replace('tac', 'rgb')}", _text("ssvtp", parts[1])
        return index.moment(
            place, f"images_tac/{name}", sensors.DIGIT, parts[1], photo=photo, text=text, stride=0
        )

    folder = Path(index.file("images_tac"))
    return each_row(folder, enumerate(pictures_in(folder), 1), read)


def ycb_slide(index: Index) -> Listed:
    def read(folder: str, place: str, name: str) -> Listed:
        item = folder.partition("/")[0]
        return index.moment(place, posixpath.join(folder, name), sensors.DIGIT, item, stride=_YCB_STRIDE)

    for path in sorted(Path(index.root).glob("*/dataset_[0-9]/frames")):
        folder = path.relative_to(index.root).as_posix()
        yield from each_row(path, enumerate(pictures_in(path), 1), partial(read, folder))


def octopi(index: Index) -> Listed:
    def read(place: str, row: dict[str, str]) -> Listed:
        touch, text = row["touch"], _text("octopi", row["text"])
        return index.moment(place, touch, sensors.GELSIGHT_MINI, _above(touch, 1), text=text)

    return index.rows(["touch", "text"], read)


def tacquad(index: Index) -> Listed:
    """Clips stay inside a contact, so its first three frames anchor no triplet."""
    where = "outdoor" if "outdoor" in index.path.name.lower() else "indoor"

    def read(place: str, row: dict[str, str]) -> Listed:
        item, text = f"data_{where}/{row['item']}", f"tacquad_{where}_{row['position']}"
        if not (used := [folder for folder in _TACQUAD if row[f"{folder} first"] or row[f"{folder} last"]]):
            raise BadSample("has no contact frames. A title would shift every text, which go by row number")
        for folder in used:
            first, last = (
                whole_number(row[f"{folder} {end}"], f"{end} {folder} frame") for end in ("first", "last")
            )
            frames, photos = (index.numbered(index.file(item, name)) for name in (folder, f"img_{folder}"))
            if missing := next(([at] for at in range(first, last + 1) if at not in frames), None):
                raise BadSample(f"{index.file(item, folder)} has no frame {missing[0]}")
            for at in range(first, last + 1):
                seen = at * len(photos) // len(frames)
                photo = f"{item}/img_{folder}/{photos.get(seen, f'{seen}.png')}"
                touch = f"{item}/{folder}/{frames[at]}"
                yield from index.moment(
                    place, touch, _TACQUAD[folder], item, photo=photo, text=text, first=first
                )

    return index.rows(
        ["item", *(f"{folder} {end}" for folder in _TACQUAD for end in ("first", "last"))], read
    )
