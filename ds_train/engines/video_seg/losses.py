"""Match one query to the referred object in each decoder layer, and sum the losses of those matches."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from ds_train.engines.video_seg.masks import enlarged, mask_logits
from ds_train.engines.video_seg.model import Tracks
from ds_train.task import Batch

_ALPHA, _EPSILON = 0.25, 1e-6


def focal(logits: Tensor, targets: Tensor) -> Tensor:
    """For boolean targets."""
    wrongness = torch.where(targets, -logits, logits)
    return (
        torch.where(targets, _ALPHA, 1 - _ALPHA)
        * wrongness.sigmoid().square()
        * functional.softplus(wrongness)
    )


def dice(chances: Tensor, masks: Tensor) -> Tensor:
    """Of each query, from [..., queries, height, width] and [..., height, width]."""
    chances, masks = chances.flatten(-2), masks.flatten(-2).to(chances.dtype)
    overlap = (chances @ masks[..., None])[..., 0]
    return (2 * overlap + 1) / (chances.sum(dim=-1) + masks.sum(dim=-1, keepdim=True) + 1)


def giou(first: Tensor, second: Tensor) -> Tensor:
    lows, highs = ([box[..., :2] + sign * box[..., 2:] / 2 for box in (first, second)] for sign in (-1, 1))
    overlap = _area((torch.minimum(*highs) - torch.maximum(*lows)).clamp(min=0))
    union = _area(first[..., 2:]) + _area(second[..., 2:]) - overlap
    hull = _area(torch.maximum(*highs) - torch.minimum(*lows))
    return (overlap + _EPSILON) / (union + _EPSILON) - (hull - union + _EPSILON) / (hull + _EPSILON)


def _area(sides: Tensor) -> Tensor:
    return sides[..., 0] * sides[..., 1]


@torch.no_grad()
def match_costs(tracks: Tracks, overlaps: Tensor, batch: Batch, weights: Mapping[str, float]) -> Tensor:
    """[layers, clips, queries], given each query's Dice in each frame."""
    logits = tracks.logits.take_along_dim(batch["labels"].view(1, -1, 1, 1, 1), dim=-1)[..., 0]
    visible, boxes = batch["visible"][..., None], batch["boxes"][:, :, None]
    claims = (focal(logits, visible) - focal(logits, ~visible)) * visible
    fit = (
        weights["box"] * (tracks.boxes - boxes).abs().sum(dim=-1)
        - weights["giou"] * giou(tracks.boxes, boxes)
        - weights["dice"] * overlaps
    )
    return weights["label"] * claims.sum(dim=2) / visible.sum(dim=1).clamp(min=1) + fit.mean(dim=2)


@torch.no_grad()
def mask_overlaps(tracks: Tracks, masks: Tensor) -> Tensor:
    """Each query's Dice, as [layers, clips, frames, queries]. Frame by frame, so that no mask is kept."""

    def in_frame(at: int) -> Tensor:
        logits = mask_logits(tracks.features[:, at], tracks.kernels[:, :, at], tracks.centres[:, :, at])
        return dice(enlarged(logits, masks.shape[-2:]).sigmoid_(), masks[:, at])

    return torch.stack([in_frame(at) for at in range(masks.shape[1])], dim=2)


def of_query(values: Tensor, queries: Tensor) -> Tensor:
    """[layers, clips, frames, 1, n]: the values of one query for each layer and clip."""
    return values.take_along_dim(queries[..., None, None, None], dim=3)


def masks_of(tracks: Tracks, queries: Tensor) -> Tensor:
    """[layers, clips, frames, 1, rows, columns]: the logits of one query for each layer and clip."""
    return mask_logits(tracks.features, of_query(tracks.kernels, queries), of_query(tracks.centres, queries))


def layer_sums(
    tracks: Tracks, sentences: Tensor, matched: Tensor, logits: Tensor, batch: Batch
) -> dict[str, Tensor]:
    """Each term, by layer. `logits` are the matched queries' masks, at the batch's size."""
    _, _, _, queries, classes = tracks.logits.shape
    is_match, is_label = functional.one_hot(matched, queries), functional.one_hot(batch["labels"], classes)
    targets = (is_match[:, :, None, :, None] * is_label[:, None, None]).bool() & batch["visible"][
        ..., None, None
    ]
    boxes, masks = of_query(tracks.boxes, matched)[:, :, :, 0], batch["masks"]
    likeness = (tracks.objects.float() * sentences[:, None]).mean(dim=-1)
    terms = {
        "mask": focal(logits, masks[:, :, None]).mean(dim=(-2, -1)),
        "dice": 1 - dice(logits.sigmoid(), masks),
        "label": focal(tracks.logits, targets),
        "box": (boxes - batch["boxes"]).abs(),
        "giou": 1 - giou(boxes, batch["boxes"]),
        "contrastive": -likeness.log_softmax(dim=-1) * is_match,
    }
    return {name: values.flatten(1).sum(dim=1) for name, values in terms.items()}


def best_queries(logits: Tensor) -> Tensor:
    """The query with the highest class probability over time, from [..., frames, queries, classes]."""
    return query_scores(logits).argmax(dim=-1)


def query_scores(logits: Tensor) -> Tensor:
    return logits.sigmoid().mean(dim=-3).amax(dim=-1)
