"""Image quality: Fréchet distance, precision and recall on a vision model's features, and FID and IS."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from data_tools.errors import UserError, first_line
from ds_train.data.transforms import IMAGENET_MEAN, IMAGENET_STD
from ds_train.engines.masked_image.config import DEFAULT_FEATURES, Quality
from ds_train.engines.masked_image.networks.inception import FEATURES, load_inception
from ds_train.task import Evaluation
from ds_train.toolkit.reproducibility import tf32_products

log = logging.getLogger(__name__)

NEIGHBOURS = 3
_ROWS_AT_ONCE = 2048
_SCORED_TOGETHER = 5000


def frechet_distance(first: Tensor, second: Tensor) -> float:
    """Return the Fréchet distance between Gaussians fitted to two sets [count, features]."""
    return _between_gaussians(*_gaussian(first), *_gaussian(second))


def _gaussian(points: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and the covariance of [count, features], in fp64."""
    points = points.double()
    return points.mean(0), torch.cov(points.T)


def _between_gaussians(
    first_mean: Tensor, first_covariance: Tensor, second_mean: Tensor, second_covariance: Tensor
) -> float:
    # The product below has the same eigenvalues as the product of the covariances, but is symmetric.
    values, vectors = torch.linalg.eigh(first_covariance)
    root = vectors * values.clamp(min=0).sqrt()
    cross_term = torch.linalg.eigvalsh(root.T @ second_covariance @ root).clamp(min=0).sqrt().sum()
    mean_distance = (first_mean - second_mean).square().sum()
    return max(
        0.0, float(mean_distance + first_covariance.trace() + second_covariance.trace() - 2 * cross_term)
    )


def inception_score(logits: Tensor) -> float:
    """Return exp(mean KL(p(y|x) ‖ p(y))) for logits [count, classes], averaged over groups of about 5,000.

    The rows are shuffled first, since a group of few classes would score too low.
    """
    order = np.random.default_rng(0).permutation(len(logits))
    scores = []
    for group in logits[order].double().softmax(1).tensor_split(max(1, len(logits) // _SCORED_TOGETHER)):
        divergence = torch.special.entr(group.mean(0)).sum() - torch.special.entr(group).sum(1).mean()
        scores.append(divergence.exp())
    return float(torch.stack(scores).mean())


def share_within(points: Tensor, support: Tensor) -> float:
    """Return the share of `points` that lie on the manifold of `support`, both [count, features].

    The manifold is the union of balls that reach from each support point to its third nearest neighbour.
    """
    # A point's nearest neighbour is itself.
    nearest = (
        torch.cdist(rows, support).topk(NEIGHBOURS + 1, largest=False)
        for rows in support.split(_ROWS_AT_ONCE)
    )
    radii = torch.cat([distances.values[:, -1] for distances in nearest])
    inside = sum(
        int((torch.cdist(rows, support) <= radii).any(1).sum()) for rows in points.split(_ROWS_AT_ONCE)
    )
    return inside / len(points)


class FeatureExtractor:
    """A pretrained transformers vision model, named by its folder or its name on Hugging Face."""

    def __init__(self, name: str, device: torch.device) -> None:
        model, self._has_trained_pooler, settings = _load_vision_model(name)
        self.name = Path(name).name
        self._model = model.to(device).eval()
        crop_size = settings.get("crop_size") if settings.get("do_center_crop", True) else None
        size = crop_size or settings.get("size") or 224
        self._size = next(iter(size.values())) if isinstance(size, dict) else size
        self._mean = torch.tensor(settings.get("image_mean", IMAGENET_MEAN), device=device).view(-1, 1, 1)
        self._std = torch.tensor(settings.get("image_std", IMAGENET_STD), device=device).view(-1, 1, 1)

    def __call__(self, pixels: Tensor) -> np.ndarray:
        """Map uint8 pixels [batch, size, size, 3] to [batch, features]. Nothing is cropped away."""
        images = pixels.permute(0, 3, 1, 2) / 255
        images = functional.interpolate(images, self._size, mode="bicubic", antialias=True).clamp(0, 1)
        output = self._model(pixel_values=(images - self._mean) / self._std)
        pooled = output.get("pooler_output") if self._has_trained_pooler else None
        return (output.last_hidden_state[:, 0] if pooled is None else pooled).flatten(1).cpu().numpy()

    def compare(self, real: Iterable[np.ndarray], generated: Iterable[np.ndarray]) -> dict[str, float]:
        """Return the three metrics, from batches of real and of generated features.

        Their keys end in the model's name, because values from different models are not comparable.
        """
        samples = _joined(generated, self._mean.device)
        references = _joined(real, self._mean.device)
        return {
            f"frechet_distance/{self.name}": frechet_distance(references, samples),
            f"precision/{self.name}": share_within(samples, references),
            f"recall/{self.name}": share_within(references, samples),
        }


class InceptionExtractor:
    """The Inception network of `quality.inception`, on which FID and the Inception Score are defined."""

    def __init__(self, weights: Path, statistics: Path | None, device: torch.device) -> None:
        self._network = load_inception(weights).to(device)
        self._real_gaussian = _read_statistics(statistics, device) if statistics else None
        self._device = device

    def __call__(self, pixels: Tensor) -> np.ndarray:
        """Map uint8 pixels [batch, size, size, 3] to [batch, 2048]."""
        with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
            return self._network(pixels).cpu().numpy()

    def compare(self, real: Iterable[np.ndarray], generated: Iterable[np.ndarray]) -> dict[str, float]:
        """Return FID, the Inception Score, precision and recall, from batches of features."""
        samples = _joined(generated, self._device)
        references = _joined(real, self._device)
        with tf32_products(False):
            return {
                "fid": _between_gaussians(
                    *(self._real_gaussian or _gaussian(references)), *_gaussian(samples)
                ),
                "inception_score": inception_score(samples @ self._network.fc.weight.T),  # It omits the bias.
                "precision/inception": share_within(samples, references),
                "recall/inception": share_within(references, samples),
            }


def _joined(batches: Iterable[np.ndarray], device: torch.device) -> Tensor:
    """Join features in their batches' order, which is the same on any number of ranks."""
    features = np.concatenate(list(batches))
    if len(features) <= NEIGHBOURS:
        raise UserError(f"only {len(features)} pictures could be read, too few to compare samples with")
    return torch.from_numpy(features).to(device)


def _read_statistics(path: Path, device: torch.device) -> tuple[Tensor, Tensor]:
    """Read the mean and covariance of a reference set's Inception features."""
    try:
        arrays = np.load(path)
        mean = torch.tensor(arrays["mu"], dtype=torch.float64, device=device)
        covariance = torch.tensor(arrays["sigma"], dtype=torch.float64, device=device)
        return mean.reshape(FEATURES), covariance.reshape(FEATURES, FEATURES)
    except (LookupError, ValueError, TypeError, RuntimeError, EOFError, BadZipFile):
        raise UserError(
            f"{path}: quality.statistics must be an .npz with `mu` and `sigma` of {FEATURES} features"
        ) from None


def reference_rows(config: Quality, evaluation: Evaluation) -> list[int]:
    """Return evenly spaced rows of real images, or none if this evaluation leaves quality out."""
    total = len(evaluation.dataset)
    count = min(config.samples, total) if config.in_training or not evaluation.in_training else 0
    if count and (count <= NEIGHBOURS or "stills" not in evaluation.dataset.groups):
        log.warning("%s: a Fréchet distance needs at least 4 pictures, not tokens", evaluation.dataset.path)
        return []
    return [index * total // count for index in range(count)]


def open_extractor(config: Quality, device: torch.device) -> FeatureExtractor | InceptionExtractor | None:
    """Load the model that `quality.inception`, or else `quality.features`, names.

    Returns:
        None if that is the default model and it cannot be loaded, so that an offline machine still gets the
        other metrics.
    """
    if config.inception:
        return InceptionExtractor(config.inception, config.statistics, device)
    try:
        return FeatureExtractor(config.features, device)
    except UserError as error:
        if config.features != DEFAULT_FEATURES:
            raise
        log.warning("%s. The Fréchet distance is left out; quality.samples=0 does so without trying", error)
        return None


def _load_vision_model(name: str) -> tuple[Any, bool, dict[str, Any]]:
    """Return the model, whether its pooler is trained, and its image processor's settings."""
    from transformers import AutoModel
    from transformers.image_processing_base import ImageProcessingMixin
    from transformers.utils import logging as transformers_logging

    source = str(Path(name).expanduser()) if name.startswith("~") else name
    transformers_logging.disable_progress_bar()
    transformers_logging.set_verbosity_error()  # It would list the classifier weights that go unused.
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
