"""List the moments of the nine published datasets that the touch encoder is pretrained on."""

import posixpath
import re
from functools import partial
from pathlib import Path

from data_tools.errors import BadSample, UserError
from data_tools.packing.ids_and_classes import id_text
from data_tools.packing.media_files import image_names
from data_tools.sources.touch.moments import Index, Listed, each_row, for_each_row, whole_number
from data_tools.util import sensors
from data_tools.util.files import read_settings

_YCB_STRIDE = 3
# TacQuad's folders, in the order of its columns.
_TACQUAD = {"gelsight": sensors.GELSIGHT_MINI, "digit": sensors.DIGIT, "duragel": sensors.DURAGEL}


def _text(dataset: str, number: str) -> str | None:
    """Return the stem of a numbered caption file, such as `tag_12`, or None without a number."""
    return f"{dataset}_{id_text(number).removesuffix('.0')}" if number else None


def _above(name: str, folders: int) -> str:
    """Return the folder that many levels above a frame, which stands for the touched item."""
    return "/".join(re.split(r"[/\\]", name)[:-folders]) or "."


@for_each_row("folder", "frame", "text", "test")
def touch_and_go(index: Index, place: str, row: dict[str, str]) -> Listed:
    """List Touch and Go. The captions of rows that are flagged as test rows are withheld."""
    folder = row["folder"]
    file = f"{whole_number(row['frame'].removesuffix('.jpg'), 'frame'):010d}.jpg"
    withheld = whole_number(row["test"] or 0, "test flag")
    text = None if withheld else _text("tag", row["text"])
    return index.moment(
        place,
        f"{folder}/gelsight_frame/{file}",
        sensors.GELSIGHT,
        item=folder,
        photo=f"{folder}/video_frame/{file}",
        text=text,
    )


@for_each_row("touch", "photo", "text")
def objectfolder_real(index: Index, place: str, row: dict[str, str]) -> Listed:
    """List ObjectFolder Real, whose rows name a frame, its photo and its caption's number."""
    touch = row["touch"]
    return index.moment(
        place,
        touch,
        sensors.OBJECTFOLDER,
        _above(touch, 2),
        photo=row["photo"],
        text=_text("obj", row["text"]),
    )


@for_each_row("touch")
def visgel(index: Index, place: str, row: dict[str, str]) -> Listed:
    """List VisGel, where a frame's photo has the same name under `images/vision`."""
    name = re.sub(r"^[/\\]*(images[/\\]touch[/\\])?", "", row["touch"])
    return index.moment(
        place, f"images/touch/{name}", sensors.GELSIGHT, _above(name, 1), photo=f"images/vision/{name}"
    )


@for_each_row("touch")
def cloth(index: Index, place: str, row: dict[str, str]) -> Listed:
    """List the Cloth dataset, which has neither photos nor captions."""
    return index.moment(place, row["touch"], sensors.GELSIGHT, _above(row["touch"], 2))


@for_each_row("touch", "text")
def tvl(index: Index, place: str, row: dict[str, str]) -> Listed:
    """List TVL from the index file that has its captions' numbers."""
    return _tvl(index, place, row["touch"], row["text"])


def tvl_contacts(index: Index) -> Listed:
    """List TVL from one of its own `contact.json` files, without captions."""
    names = read_settings(index.path).get("tactile")
    if not isinstance(names, list):
        raise UserError(f"{index.path}: has no list named 'tactile'")
    # The three lists may go into one dataset, so names start above their own folder.
    folder = Path(index.root).resolve()
    above = Index(index.path, given_root=folder.parent, given_texts=None, renames={}, columns=[])
    return each_row(
        index.path, enumerate(names, 1), lambda place, name: _tvl(above, place, f"{folder.name}/{name}", "")
    )


def _tvl(index: Index, place: str, touch: str, text: str) -> Listed:
    """List one TVL frame. Its photo has `vision` in its path where the frame has `tactile`."""
    photo = "vision".join(touch.rsplit("tactile", 1)) if "tactile" in touch else None
    return index.moment(place, touch, sensors.DIGIT, _above(touch, 2), photo=photo, text=_text("tvl", text))


def ssvtp(index: Index) -> Listed:
    """List SSVTP from its folders. Its frames are not recordings, so there are no clips."""

    def read(place: str, name: str) -> Listed:
        parts = name.split("_")
        if len(parts) < 3:
            raise BadSample(f"{name[:60]!r} is not named like image_7_tac.jpg")
        return index.moment(
            place,
            f"images_tac/{name}",
            sensors.DIGIT,
            item=parts[1],
            photo=f"images_rgb/{name.replace('tac', 'rgb')}",
            text=_text("ssvtp", parts[1]),
            stride=0,
        )

    folder = Path(index.file("images_tac"))
    return each_row(folder, enumerate(image_names(folder), 1), read)


def ycb_slide(index: Index) -> Listed:
    """List YCB-Slide from its folders. A clip takes every third frame."""

    def read(folder: str, place: str, name: str) -> Listed:
        item = folder.partition("/")[0]
        return index.moment(place, posixpath.join(folder, name), sensors.DIGIT, item, stride=_YCB_STRIDE)

    for path in sorted(Path(index.root).glob("*/dataset_[0-9]/frames")):
        folder = path.relative_to(index.root).as_posix()
        yield from each_row(path, enumerate(image_names(path), 1), partial(read, folder))


@for_each_row("touch", "text")
def octopi(index: Index, place: str, row: dict[str, str]) -> Listed:
    """List Octopi, which has captions but no photos."""
    touch = row["touch"]
    return index.moment(
        place, touch, sensors.GELSIGHT_MINI, _above(touch, 1), text=_text("octopi", row["text"])
    )


@for_each_row("item", *(f"{folder} {end}" for folder in _TACQUAD for end in ("first", "last")))
def tacquad(index: Index, place: str, row: dict[str, str]) -> Listed:
    """List TacQuad, whose rows give an item's first and last contact frame for each sensor.

    Clips stay inside a contact, so its first three frames give stills only.
    """
    where = "outdoor" if "outdoor" in index.path.name.lower() else "indoor"
    item = f"data_{where}/{row['item']}"
    text = f"tacquad_{where}_{row['position']}"
    used = [folder for folder in _TACQUAD if row[f"{folder} first"] or row[f"{folder} last"]]
    if not used:
        raise BadSample("has no contact frames. A title would shift every text, which go by row number")
    for folder in used:
        first, last = (
            whole_number(row[f"{folder} {end}"], f"{end} {folder} frame") for end in ("first", "last")
        )
        frames = index.numbered(index.file(item, folder))
        photos = index.numbered(index.file(item, f"img_{folder}"))
        for number in range(first, last + 1):
            if number not in frames:
                raise BadSample(f"{index.file(item, folder)} has no frame {number}")
            seen = number * len(photos) // len(frames)  # The camera has a frame rate of its own.
            photo = f"{item}/img_{folder}/{photos.get(seen, f'{seen}.png')}"
            touch = f"{item}/{folder}/{frames[number]}"
            yield from index.moment(place, touch, _TACQUAD[folder], item, photo=photo, text=text, first=first)
