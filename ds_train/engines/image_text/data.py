"""Turn images and captions into a dual encoder's inputs, with its own image processor and tokenizer."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor
from transformers import AutoConfig, AutoImageProcessor, AutoTokenizer

from data_tools.errors import UserError, first_line
from data_tools.reader import Sample

# A tower's keyword arguments, such as `pixel_values`. Each has a row for each sample.
Inputs = dict[str, Tensor]


class Processor:
    """A model's image processor and tokenizer."""

    def __init__(self, assets: Path, max_tokens: int) -> None:
        try:
            # torchvision resizes a little differently, and a run must not depend on whether it is installed.
            self._images = AutoImageProcessor.from_pretrained(assets, backend="pil", trust_remote_code=False)
            self._tokenizer = AutoTokenizer.from_pretrained(
                assets, split_special_tokens=True, trust_remote_code=False
            )
        except (ImportError, OSError, ValueError) as error:
            problem = first_line(error)
            raise UserError(f"model: its image processor or tokenizer does not load: {problem}") from None
        config = AutoConfig.from_pretrained(assets, trust_remote_code=False).get_text_config()
        self._length = min(max_tokens, config.max_position_embeddings, self._tokenizer.model_max_length)

    def short_side(self, min_area: float) -> int | None:
        """Return how short an image's side may be before a window of `min_area` would have to be enlarged."""
        size = getattr(self._images, "size", None) or {}
        side = max(size.get(name) or 0 for name in ("shortest_edge", "height", "width"))
        return math.ceil(side / math.sqrt(min_area)) or None

    def images(self, images: Sequence[np.ndarray]) -> Inputs:
        """Resize and normalize images, each uint8 [height, width, 3]."""
        return dict(self._images([Image.fromarray(pixels) for pixels in images], return_tensors="pt"))

    def texts(self, texts: Sequence[str]) -> Inputs:
        """Tokenize texts. All get one length, as SigLIP needs, so that every batch has the same shape."""
        valid = [text.encode(errors="replace").decode() for text in texts]  # JSON allows lone surrogates.
        padding = {"padding": "max_length", "truncation": True, "max_length": self._length}
        return dict(self._tokenizer(valid, **padding, return_tensors="pt"))


def random_window(pixels: np.ndarray, min_area: float, rng: np.random.Generator) -> np.ndarray:
    """Cut out a random part of an image [height, width, 3], with its aspect ratio and `min_area` or more."""
    share = math.sqrt(rng.uniform(min_area, 1))
    height, width = (math.ceil(share * length) for length in pixels.shape[:2])
    top = rng.integers(pixels.shape[0] - height + 1)
    left = rng.integers(pixels.shape[1] - width + 1)
    return pixels[top : top + height, left : left + width]


def class_of(sample: Sample) -> str | None:
    """Return the name of a sample's class, if it has one."""
    names = sample.dataset.manifest.attributes.get("classes") or []
    label = sample.fields.get("label")
    return names[label] if isinstance(label, int) and 0 <= label < len(names) else None


def prompt_for(name: str, template: str) -> str:
    """Write a class's caption, such as "a photo of a fire truck." for `fire_truck`."""
    return template.replace("{}", name.replace("_", " "))
