"""Compare a model's pictures with real ones, on the features of a transformers vision model."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from data_tools.errors import UserError, first_line
from ds_train.data.transforms import IMAGENET_MEAN, IMAGENET_STD
from ds_train.engines.masked_image.config import DEFAULT_FEATURES, Quality
from ds_train.engines.masked_image.distances import NEIGHBOURS, frechet_distance, share_within
from ds_train.task import Evaluation

log = logging.getLogger(__name__)


class Features:
    def __init__(self, name: str, device: torch.device) -> None:
        self.name, self.device = Path(name).name, device
        model, has_trained_pooler, settings = _load(name)
        self._model, self._pooled = model.to(device).eval(), has_trained_pooler
        size = (settings.get("crop_size") if settings.get("do_center_crop", True) else None) or settings.get(
            "size"
        )
        self._size = next(iter(size.values())) if isinstance(size, dict) else size or 224
        self._mean, self._std = (
            torch.tensor(settings.get(key, usual), device=device).view(-1, 1, 1)
            for key, usual in (("image_mean", IMAGENET_MEAN), ("image_std", IMAGENET_STD))
        )

    def __call__(self, pixels: Tensor) -> np.ndarray:
        """The whole square is resized, and nothing is cropped away."""
        images = pixels.permute(0, 3, 1, 2) / 255
        images = functional.interpolate(images, self._size, mode="bicubic", antialias=True).clamp(0, 1)
        output = self._model(pixel_values=(images - self._mean) / self._std)
        pooled = output.get("pooler_output") if self._pooled else None
        return (output.last_hidden_state[:, 0] if pooled is None else pooled).flatten(1).cpu().numpy()

    def compare(self, real: Iterable[np.ndarray], made: Iterable[np.ndarray]) -> dict[str, float]:
        """Each metric bears the model's name, since it compares only with others from that model."""
        ours, theirs = (
            torch.from_numpy(np.concatenate(list(parts))).to(self.device) for parts in (made, real)
        )
        if len(theirs) <= NEIGHBOURS:
            raise UserError(f"only {len(theirs)} pictures could be read, too few to compare samples with")
        return {
            f"frechet_distance/{self.name}": frechet_distance(theirs, ours),
            f"precision/{self.name}": share_within(ours, theirs),
            f"recall/{self.name}": share_within(theirs, ours),
        }


def reference_rows(config: Quality, evaluation: Evaluation) -> list[int]:
    """The real pictures to compare with, evenly spaced. Empty if this evaluation leaves quality out."""
    total = len(evaluation.dataset)
    count = min(config.samples, total) if config.in_training or not evaluation.in_training else 0
    if count and (count <= NEIGHBOURS or "stills" not in evaluation.dataset.groups):
        log.warning("%s: a Fréchet distance needs at least 4 pictures, not tokens", evaluation.dataset.path)
        return []
    return [at * total // count for at in range(count)]


def open_features(config: Quality, device: torch.device) -> Features | None:
    """The default model may be out of reach without that costing the other metrics."""
    try:
        return Features(config.features, device)
    except UserError as error:
        if config.features != DEFAULT_FEATURES:
            raise
        log.warning("%s. The Fréchet distance is left out; quality.samples=0 does so without trying", error)
        return None


def _load(name: str) -> tuple[Any, bool, dict[str, Any]]:
    from transformers import AutoModel
    from transformers.image_processing_base import ImageProcessingMixin
    from transformers.utils import logging as their_logging

    source = str(Path(name).expanduser()) if name.startswith("~") else name
    their_logging.disable_progress_bar()
    their_logging.set_verbosity_error()  # It would list the classifier weights that go unused.
    try:
        settings, _ = ImageProcessingMixin.get_image_processor_dict(source)
        model, report = AutoModel.from_pretrained(
            source, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
    except (OSError, ValueError, RuntimeError) as error:
        cause = first_line(error).split(". ")[0]
        raise UserError(f"quality.features: cannot load {name!r} as a vision model: {cause}") from None
    # A classifier's checkpoint may lack the pooler, which would then be random.
    has_trained_pooler = not any("pooler" in key for key in report["missing_keys"])
    return getattr(model, "vision_model", model), has_trained_pooler, settings
