"""One self-contained HTML page of samples. It has no script, and may load nothing."""

import base64
import colorsys
import json
from collections.abc import Iterator, Sequence
from html import escape
from importlib.resources import files
from typing import Any

import numpy as np
from PIL import Image

from data_tools.errors import BadSample
from data_tools.media import labels, pictures, rle
from data_tools.media.pictures import Size
from data_tools.media.videos import evenly_spaced
from data_tools.reader import Dataset, Sample
from data_tools.shards.record import KEYFRAMES

_FRAMES, _STILL_SIDE, _FRAME_SIDE = 4, 480, 320
_LONGEST_TEXT, _LONGEST_VALUE = 2000, 200
_HEADLINES = ("caption", "question")
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def page(dataset: Dataset, rows: Sequence[int]) -> str:
    style = files(__package__).joinpath("preview.css").read_text()
    name, cards = escape(str(dataset.path)), "\n".join(map(_card, dataset.samples(rows)))
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{name}</title><style>{style}</style></head>
<body><header><h1>{name}</h1><p>{len(rows):,} of {len(dataset):,} samples</p>
<label><input type="checkbox" id="labels" checked> Masks, polygons and boxes</label></header>
<main>
{cards}
</main></body></html>
"""


def _card(sample: Sample) -> str:
    fields: dict[str, Any] = {}
    try:
        fields = dict(sample.fields)
        views = "".join(_views(sample))
    except BadSample as error:
        views = f'<p class="error">{escape(sample.describe(error))}</p>'
    texts = [_text(fields.pop(name), _LONGEST_TEXT) for name in _HEADLINES if name in fields]
    if isinstance(fields.get("instances"), list):
        fields["instances"] = len(fields["instances"])
    fields = {"id": fields.pop("id", ""), "row": sample.row, **fields}
    if not views:
        fields["members"] = sample.members
    details = "".join(f"<dt>{_text(name)}</dt><dd>{_text(value)}</dd>" for name, value in fields.items())
    headlines = "".join(f'<p class="caption" dir="auto">{text}</p>' for text in texts)
    return f'<article><div class="views">{views}</div>{headlines}<dl>{details}</dl></article>'


def _text(value: Any, longest: int = _LONGEST_VALUE) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return escape(text if len(text) <= longest else f"{text[:longest]}…")


def _views(sample: Sample) -> Iterator[str]:
    positions = evenly_spaced(sample.frame_count, _FRAMES)
    if sample.group == KEYFRAMES:  # Its instances are of this frame alone.
        positions = [sample.fields["key_frame"]]
    for position, pixels in zip(positions, sample.pictures(positions), strict=True):
        image = Image.fromarray(pixels)
        size, side = image.size, _STILL_SIDE if len(positions) == 1 else _FRAME_SIDE
        image.thumbnail((side, side))
        layers = []
        if len(sample.masks) == sample.frame_count:
            layers.append(_tint(_mask(sample, position), image.size, size))
        for number, instance in enumerate(labels.instances_of(sample.fields)):
            layers += _instance(instance, number, image.size, size)
        overlay = (
            f'<svg viewBox="0 0 {size[0]} {size[1]}" font-size="{size[0] / 28:.1f}">{"".join(layers)}</svg>'
        )
        picture = f'<img alt="frame {position}" src="{_data_url(image, "jpg")}">'
        yield f"<figure>{picture}{overlay if layers else ''}</figure>"
    if sample.photo:
        image = Image.fromarray(pictures.decode(*sample.read([sample.photo])))
        image.thumbnail((_FRAME_SIDE, _FRAME_SIDE))
        yield f'<figure><img alt="photo" src="{_data_url(image, "jpg")}"></figure>'


def _mask(sample: Sample, position: int) -> np.ndarray:
    (payload,) = sample.read([sample.masks[position]])
    if sample.frames:  # Adopted tars were not aligned by packing.
        header = pictures.header(*sample.read([sample.frames[position]]))
        _, payload = labels.aligned_mask(payload, header, labels.DrawnOn.UPRIGHT)
    return pictures.mask_numbers(payload).astype(np.int32)


def _instance(instance: labels.Instance, number: int, shown: Size, size: Size) -> Iterator[str]:
    colour = "rgb({},{},{})".format(*_colour(number + 1))
    if isinstance(outline := instance.get("segmentation"), dict):
        yield _tint(rle.decode(outline) * np.int32(number + 1), shown, size)
    else:
        for ring in outline or ():
            points = " ".join(f"{value:.1f}" for value in ring)
            yield f'<polygon points="{points}" fill="{colour}" stroke="{colour}"/>'
    if box := instance.get("bbox"):
        x, y, width, height = (f"{value:.1f}" for value in box)
        yield f'<rect x="{x}" y="{y}" width="{width}" height="{height}" stroke="{colour}"/>'
        yield f'<text x="{x}" y="{y}">{_text(instance.get("category", ""), 40)}</text>'


def _tint(objects: np.ndarray, shown: Size, size: Size) -> str:
    small = np.asarray(Image.fromarray(objects).resize(shown, Image.Resampling.NEAREST))
    numbers, positions = np.unique(small, return_inverse=True)
    palette = np.array([(*_colour(number), 128 if number else 0) for number in numbers.tolist()], np.uint8)
    source = _data_url(Image.fromarray(palette[positions.reshape(small.shape)]), "png")
    return f'<image width="{size[0]}" height="{size[1]}" preserveAspectRatio="none" href="{source}"/>'


def _colour(number: int) -> list[int]:
    """Steps of the golden ratio keep neighbouring numbers far apart in hue."""
    return [round(255 * part) for part in colorsys.hsv_to_rgb((number - 1) * 0.618 % 1, 0.9, 1)]


def _data_url(image: Image.Image, extension: str) -> str:
    kind = "jpeg" if extension == "jpg" else extension
    return f"data:image/{kind};base64,{base64.b64encode(pictures.encode(image, extension, 85)[1]).decode()}"
