"""Write the HTML page of `ds-shard preview`. The page is self-contained, has no script and loads nothing."""

import base64
import colorsys
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from html import escape
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from data_tools.errors import BadSample, UserError
from data_tools.inspect.sample_list import read_sample_list
from data_tools.media import labels, pictures, rle
from data_tools.media.mask_frames import labelled_frames
from data_tools.media.pictures import Size
from data_tools.media.videos import evenly_spaced
from data_tools.reader import Dataset, Sample
from data_tools.shards.record import KEYFRAMES
from data_tools.storage.overlap import check_no_overlap
from data_tools.util.files import write_atomically

_FRAMES_SHOWN = 4
# The longer side of a thumbnail, in pixels.
_STILL_SIDE = 480
_FRAME_SIDE = 320
_LONGEST_CAPTION = 2000
# How an earlier preview is recognized, within its first _START_BYTES.
_PAGE_START = re.compile(rb'<!doctype html>.*<input type="checkbox" id="labels" checked> Masks', re.DOTALL)
_START_BYTES = 64 << 10
_HEADLINES = ("caption", "question", "text")
_SECURITY_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def write_preview(dataset: Dataset, rows: Sequence[int], out: Path, *, overwrite: bool) -> None:
    """Write a page of these rows to `out`, whole or not at all. `overwrite` replaces only another preview."""
    _check_output(out, [dataset], overwrite=overwrite)
    cards = [_card(sample, {}) for sample in dataset.samples(rows)]
    _write_page(out, str(dataset.path), f"{len(rows):,} of {len(dataset):,} samples", cards)


def write_list_preview(sample_list: Path, out: Path, *, overwrite: bool) -> None:
    """Write a page of the samples that a file lists, in its order. They may be of several datasets."""
    listed = read_sample_list(sample_list)
    datasets = {str(sample.dataset.path): sample.dataset for sample, _ in listed}
    _check_output(out, list(datasets.values()), overwrite=overwrite)
    cards = [
        _card(sample, {**notes, "dataset": str(sample.dataset.path)} if len(datasets) > 1 else notes)
        for sample, notes in listed
    ]
    _write_page(out, sample_list.name, f"{len(cards):,} samples of {', '.join(datasets)}", cards)


def _check_output(out: Path, datasets: Sequence[Dataset], *, overwrite: bool) -> None:
    """Refuse to write a page into a dataset, or over anything but another preview."""
    if out.exists() and not overwrite:
        raise UserError(f"{out}: already exists; name a new file, or pass --overwrite")
    for dataset in datasets:
        check_no_overlap(out, dataset.locations())
    if out.exists() and not _is_replaceable(out):
        raise UserError(f"{out}: is not a preview page, so it is not replaced; name a new file")


def _write_page(out: Path, title: str, summary: str, cards: Sequence[str]) -> None:
    text = _page(escape(title), escape(summary), "\n".join(cards)).encode(errors="replace").decode()
    out.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(out, text)


def _is_replaceable(path: Path) -> bool:
    """Return whether a file is a preview, or is empty like one that `mktemp` makes."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(_START_BYTES)
    return not start or bool(_PAGE_START.match(start))


def _page(name: str, summary: str, cards: str) -> str:
    """Return the whole page's HTML, from that of its parts."""
    style = files(__package__).joinpath("preview.css").read_text()
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_SECURITY_POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{name}</title><style>{style}</style></head>
<body><header><h1>{name}</h1><p>{summary}</p>
<label><input type="checkbox" id="labels" checked> Masks, polygons and boxes</label></header>
<main>
{cards}
</main></body></html>
"""


def _card(sample: Sample, notes: Mapping[str, Any]) -> str:
    """Return the HTML of one sample: its images, captions and other fields, or the error in reading it."""
    fields: dict[str, Any] = {}
    try:
        fields = dict(sample.fields)
        figures = "".join(_figures(sample))
    except BadSample as error:
        figures = f'<p class="error">{escape(sample.describe(error))}</p>'
    texts = [_text(fields.pop(name), _LONGEST_CAPTION) for name in _HEADLINES if name in fields]
    messages = fields.get("messages")
    if isinstance(messages, list) and all(isinstance(message, dict) for message in messages):
        texts += map(_turn, fields.pop("messages"))
    if isinstance(fields.get("instances"), list):
        fields["instances"] = len(fields["instances"])
    fields = {"id": fields.pop("id", ""), "row": sample.row, **notes, **fields}
    if not figures:
        fields["members"] = sample.members
    details = "".join(f"<dt>{_text(name)}</dt><dd>{_text(value)}</dd>" for name, value in fields.items())
    headlines = "".join(f'<p class="caption" dir="auto">{text}</p>' for text in texts)
    return f'<article><div class="views">{figures}</div>{headlines}<dl>{details}</dl></article>'


def _turn(message: dict[str, Any]) -> str:
    """Return the HTML of one message of a conversation: its role, its text and any calls of tools."""
    parts = [_text(message[key], _LONGEST_CAPTION) for key in ("content", "tool_calls") if message.get(key)]
    return "\n".join([f"<b>{_text(message.get('role'))}</b>", *parts])


def _text(value: Any, longest: int = 200) -> str:
    """Return a value as escaped HTML text of at most `longest` characters."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return escape(text if len(text) <= longest else f"{text[:longest]}…")


def _figures(sample: Sample) -> Iterator[str]:
    """Yield a `<figure>` for a few of a sample's frames, with their labels drawn over them."""
    labelled: Sequence[int] = ()
    with suppress(BadSample):  # Adopted tars may have masks that match no frames.
        labelled = labelled_frames(sample.fields, sample.frame_count, len(sample.masks))
    candidates = labelled or range(sample.frame_count)
    positions = [candidates[at] for at in evenly_spaced(len(candidates), _FRAMES_SHOWN)]
    if sample.group == KEYFRAMES:  # Its instances are of this frame alone.
        positions = [sample.fields["key_frame"]]
    element = "polyline" if sample.dataset.manifest.attributes.get("shapes") == "lines" else "polygon"
    for position, pixels in zip(positions, sample.pictures(positions), strict=True):
        image = Image.fromarray(pixels)
        size = image.size
        side = _STILL_SIDE if len(positions) == 1 else _FRAME_SIDE
        image.thumbnail((side, side))
        layers = []
        if position in labelled:
            layers.append(_mask_overlay(_mask(sample, position, labelled.index(position)), image.size, size))
        for number, instance in enumerate(labels.instances_of(sample.fields)):
            layers += _instance_overlay(instance, number, image.size, size, element)
        overlay = (
            f'<svg viewBox="0 0 {size[0]} {size[1]}" font-size="{size[0] / 28:.1f}">{"".join(layers)}</svg>'
        )
        picture = f'<img alt="frame {position}" src="{_data_url(image, "jpg")}">'
        yield f"<figure>{picture}{overlay if layers else ''}</figure>"
    if sample.photo:
        image = Image.fromarray(pictures.decode(sample.read([sample.photo])[0]))
        image.thumbnail((_FRAME_SIDE, _FRAME_SIDE))
        yield f'<figure><img alt="photo" src="{_data_url(image, "jpg")}"></figure>'


def _mask(sample: Sample, position: int, number: int) -> np.ndarray:
    """Return mask `number`, which is of the frame at `position`, as int32 [height, width]."""
    (payload,) = sample.read([sample.masks[number]])
    if sample.frames:  # Adopted tars were not aligned by packing.
        header = pictures.header(*sample.read([sample.frames[position]]))
        _, payload = labels.aligned_mask(payload, header, labels.DrawnOn.UPRIGHT)
    return pictures.decode_mask(payload).astype(np.int32)


def _instance_overlay(
    instance: labels.Instance, number: int, shown: Size, size: Size, element: str
) -> Iterator[str]:
    """Yield the SVG elements of one object, for an image of `size` whose thumbnail has size `shown`."""
    colour = "rgb({},{},{})".format(*_colour(number + 1))
    outline = instance.get("segmentation")
    if isinstance(outline, dict):
        yield _mask_overlay(rle.decode(outline) * np.int32(number + 1), shown, size)
    else:
        for ring in outline or ():
            points = " ".join(f"{value:.1f}" for value in ring)
            yield f'<{element} points="{points}" fill="{colour}" stroke="{colour}"/>'
    if instance.get("bbox"):
        x, y, width, height = (f"{value:.1f}" for value in instance["bbox"])
        yield f'<rect x="{x}" y="{y}" width="{width}" height="{height}" stroke="{colour}"/>'
        yield f'<text x="{x}" y="{y}">{_text(instance.get("category", ""), 40)}</text>'


def _mask_overlay(objects: np.ndarray, shown: Size, size: Size) -> str:
    """Return a half-transparent SVG image that colours each object of a mask [height, width]."""
    small = np.asarray(Image.fromarray(objects).resize(shown, Image.Resampling.NEAREST))
    numbers, positions = np.unique(small, return_inverse=True)
    palette = np.array([(*_colour(number), 128 if number else 0) for number in numbers.tolist()], np.uint8)
    source = _data_url(Image.fromarray(palette[positions.reshape(small.shape)]), "png")
    return f'<image width="{size[0]}" height="{size[1]}" preserveAspectRatio="none" href="{source}"/>'


def _colour(number: int) -> list[int]:
    """Return an object's RGB colour. Steps of the golden ratio keep neighbouring numbers apart in hue."""
    return [round(255 * part) for part in colorsys.hsv_to_rgb((number - 1) * 0.618 % 1, 0.9, 1)]


def _data_url(image: Image.Image, extension: str) -> str:
    """Encode an image as a `data:` URL."""
    subtype = "jpeg" if extension == "jpg" else extension
    return (
        f"data:image/{subtype};base64,{base64.b64encode(pictures.encode(image, extension, 85)[1]).decode()}"
    )
