"""Match one query to the referred object in each decoder layer, and sum the losses of those matches."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from ds_train.engines.video_seg.model import Tracks
from ds_train.engines.video_seg.networks.mask_head import enlarged, mask_logits
from ds_train.task import Batch

# The focal loss's weight of positives.
_ALPHA = 0.25
_EPSILON = 1e-6


def focal(logits: Tensor, targets: Tensor) -> Tensor:
    """Compute the focal loss, with gamma 2, of each logit against its boolean target."""
    wrong_logits = torch.where(targets, -logits, logits)
    return (
        torch.where(targets, _ALPHA, 1 - _ALPHA)
        * wrong_logits.sigmoid().square()
        * functional.softplus(wrong_logits)
    )


def dice(probabilities: Tensor, masks: Tensor) -> Tensor:
    """Compute each query's Dice score, from [..., queries, height, width] and [..., height, width]."""
    probabilities, masks = probabilities.flatten(-2), masks.flatten(-2).to(probabilities.dtype)
    overlap = (probabilities @ masks[..., None])[..., 0]
    return (2 * overlap + 1) / (probabilities.sum(dim=-1) + masks.sum(dim=-1, keepdim=True) + 1)


def giou(first: Tensor, second: Tensor) -> Tensor:
    """Compute the generalised IoU of [..., 4] boxes, each a centre, width and height."""
    lows = [box[..., :2] - box[..., 2:] / 2 for box in (first, second)]
    highs = [box[..., :2] + box[..., 2:] / 2 for box in (first, second)]
    overlap = _area((torch.minimum(*highs) - torch.maximum(*lows)).clamp(min=0))
    union = _area(first[..., 2:]) + _area(second[..., 2:]) - overlap
    hull = _area(torch.maximum(*highs) - torch.minimum(*lows))
    return (overlap + _EPSILON) / (union + _EPSILON) - (hull - union + _EPSILON) / (hull + _EPSILON)


def _area(sides: Tensor) -> Tensor:
    return sides[..., 0] * sides[..., 1]


@torch.no_grad()
def match_costs(tracks: Tracks, overlaps: Tensor, batch: Batch, weights: Mapping[str, float]) -> Tensor:
    """Compute the cost of matching each query to the referred object.

    Args:
        tracks: The model's output.
        overlaps: What `mask_overlaps` returned.
        batch: Has the targets of `data.stack_targets`.
        weights: Each loss term's weight.

    Returns:
        [layers, clips, queries].
    """
    logits = tracks.logits.take_along_dim(batch["labels"].view(1, -1, 1, 1, 1), dim=-1)[..., 0]
    visible, boxes = batch["visible"][..., None], batch["boxes"][:, :, None]
    class_costs = (focal(logits, visible) - focal(logits, ~visible)) * visible
    frame_costs = (
        weights["box"] * (tracks.boxes - boxes).abs().sum(dim=-1)
        - weights["giou"] * giou(tracks.boxes, boxes)
        - weights["dice"] * overlaps
    )
    return weights["label"] * class_costs.sum(dim=2) / visible.sum(dim=1).clamp(min=1) + frame_costs.mean(
        dim=2
    )


@torch.no_grad()
def mask_overlaps(tracks: Tracks, masks: Tensor) -> Tensor:
    """Compute each query's Dice score, as [layers, clips, frames, queries].

    Frames are taken one at a time, so that all queries' full-size masks are never held at once.
    """

    def in_frame(frame: int) -> Tensor:
        logits = mask_logits(
            tracks.features[:, frame], tracks.kernels[:, :, frame], tracks.centres[:, :, frame]
        )
        return dice(enlarged(logits, masks.shape[-2:]).sigmoid_(), masks[:, frame])

    return torch.stack([in_frame(frame) for frame in range(masks.shape[1])], dim=2)


def of_query(values: Tensor, queries: Tensor) -> Tensor:
    """Pick one query for each layer and clip, from [layers, clips, frames, queries, n]. The axis stays."""
    return values.take_along_dim(queries[..., None, None, None], dim=3)


def masks_of(tracks: Tracks, queries: Tensor) -> Tensor:
    """Compute the mask logits of [layers, clips] queries, as [layers, clips, frames, 1, rows, columns]."""
    return mask_logits(tracks.features, of_query(tracks.kernels, queries), of_query(tracks.centres, queries))


def layer_sums(
    tracks: Tracks, sentences: Tensor, matched: Tensor, logits: Tensor, batch: Batch
) -> dict[str, Tensor]:
    """Sum each loss term over the batch.

    Args:
        tracks: The model's output.
        sentences: [clips, width], each sentence as fused with its clip.
        matched: [layers, clips], the query that is matched to the object.
        logits: Those queries' masks at the batch's size, as [layers, clips, frames, 1, height, width].
        batch: Has the targets of `data.stack_targets`.

    Returns:
        For each term, [layers].
    """
    _, _, _, queries, classes = tracks.logits.shape
    is_match = functional.one_hot(matched, queries)
    is_label = functional.one_hot(batch["labels"], classes)
    is_visible = batch["visible"][..., None, None]
    targets = (is_match[:, :, None, :, None] * is_label[:, None, None]).bool() & is_visible
    boxes = of_query(tracks.boxes, matched)[:, :, :, 0]
    similarities = (tracks.objects.float() * sentences[:, None]).mean(dim=-1)
    terms = {
        "mask": focal(logits, batch["masks"][:, :, None]).mean(dim=(-2, -1)),
        "dice": 1 - dice(logits.sigmoid(), batch["masks"]),
        "label": focal(tracks.logits, targets),
        "box": (boxes - batch["boxes"]).abs(),
        "giou": 1 - giou(boxes, batch["boxes"]),
        "contrastive": -similarities.log_softmax(dim=-1) * is_match,
    }
    return {name: values.flatten(1).sum(dim=1) for name, values in terms.items()}


def best_queries(logits: Tensor) -> Tensor:
    """Pick the query with the highest score, from [..., frames, queries, classes] logits."""
    return query_scores(logits).argmax(dim=-1)


def query_scores(logits: Tensor) -> Tensor:
    """Score each query by its likeliest class's mean probability over the frames, as [..., queries]."""
    return logits.sigmoid().mean(dim=-3).amax(dim=-1)
