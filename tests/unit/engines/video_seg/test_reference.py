"""The original model's outputs, and worked examples of its rules."""

import math

import numpy as np
import pytest
import torch
from scipy import ndimage
from torch.nn import functional
from transformers.models.deformable_detr.modeling_deformable_detr import MultiScaleDeformableAttention

from ds_train.engines.video_seg import convert_weights, losses, metrics
from ds_train.engines.video_seg.model import Tracks
from ds_train.engines.video_seg.networks.mask_head import enlarged
from ds_train.engines.video_seg.networks.sampling import level_table, weighted_samples
from ds_train.recipe.loading import load_recipe
from ds_train.recipe.schedule import learning_rate
from ds_train.tensors.stored import in_memory

WEIGHTS = {"mask": 2, "dice": 5, "label": 2, "box": 2, "giou": 2, "contrastive": 1}


def test_the_worked_losses():
    masks = torch.tensor([[[[1, 1], [0, 0]], [[0, 0], [0, 0]]]]).bool()
    boxes, visible = torch.tensor([[[0.5, 0.25, 1, 0.5], [0, 0, 0, 0]]]), torch.tensor([[True, False]])
    batch = {"masks": masks, "boxes": boxes, "visible": visible, "labels": torch.tensor([0])}
    logits = torch.tensor([[[2.0, 2], [-2, -2]], [[0, 0], [0, 0]]]).expand(1, 1, 2, 2, 2, 2)
    classes, objects = torch.tensor([[1.0], [-1]]).expand(1, 1, 2, 2, 1), 2 * torch.eye(2)[None, None]
    tracks = Tracks(classes, torch.full((1, 1, 2, 2, 4), 0.5), None, None, None, objects)
    matched = losses.match_costs(tracks, losses.dice(logits.sigmoid(), masks), batch, WEIGHTS).argmin(dim=-1)
    sums = losses.layer_sums(tracks, torch.tensor([[1.0, 0]]), matched, logits[:, :, :, :1], batch)
    means = [sums[term].item() / (1 if term == "contrastive" else 2) for term in WEIGHTS]
    assert matched.item() == 0
    assert means == pytest.approx([0.310179, 0.381014, 0.283026, 1.375, 1.261109, 0.313262], abs=2e-6)
    assert np.dot(means, list(WEIGHTS.values())) == pytest.approx(8.676964, abs=1e-5)


def test_the_worked_j_and_f():
    true, empty = np.zeros((2, 10, 10), bool)
    true[2:6, 2:6] = True
    for found, other, wanted in [
        (np.roll(true, 2, axis=1), true, (1 / 3, 0.625)),
        (empty, empty, (1, 1)),
        (empty, true, (0, 0)),
        (true, empty, (0, 0)),
    ]:
        assert (metrics.region_similarity(found, other), metrics.boundary_accuracy(found, other)) == wanted


def test_f_equals_dilating_by_a_disc():
    masks = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(2, 240, 427)), (0, 9, 9)) > 0
    edges = np.zeros_like(masks)
    for edge, mask in zip(edges, masks, strict=True):
        edge[tuple(metrics._boundary(mask).T)] = True
    disc = np.hypot(*np.mgrid[-4:5, -4:5]) <= 4
    shares = [ndimage.binary_dilation(other, disc)[own].mean() for own, other in (edges, edges[::-1])]
    assert metrics.boundary_accuracy(*masks) == pytest.approx(2 * math.prod(shares) / sum(shares))


def test_the_worked_sample():
    places, weights = torch.tensor([[0.5, 0.5], [1, 0.25]]), torch.tensor([0.75, 0.25])
    values = torch.arange(1.0, 5).view(1, 4, 1, 1)
    assert (
        weighted_samples(
            values, level_table([(2, 2)], "cpu"), places.view(1, 1, 1, 1, 2, 2), weights.view(1, 1, 1, 1, 2)
        )
        == 2.125
    )


def test_samples_and_their_gradients_equal_those_of_transformers():
    torch.manual_seed(0)
    shapes = [(5, 7), (3, 4), (1, 2)]
    values = torch.randn(2, 49, 3, 4)
    places = torch.rand(2, 6, 3, 3, 2, 2) * 1.6 - 0.3
    weights = torch.rand(2, 6, 3, 3, 2)
    leaves = [one.requires_grad_() for one in (values, places, weights)]
    ours = weighted_samples(values, level_table(shapes, "cpu"), places, weights).flatten(2)
    theirs = MultiScaleDeformableAttention()(values, torch.tensor(shapes), shapes, None, places, weights, 64)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(
        *(torch.autograd.grad(functional.silu(one).sum(), leaves) for one in (ours, theirs))
    )


@pytest.mark.parametrize(
    ("name", "rates"),
    [
        ("joint", [1e-4] * 20 + [1e-5] * 10),
        ("youtube", [1e-4] * 20 + [1e-5] * 10),
        ("refcoco", [1e-4] * 15 + [1e-5] * 5 + [1e-6] * 10),
        ("youtube-finetune", [1e-4] * 10 + [1e-5] * 10),
        ("a2d", [5e-5] * 15 + [1e-5] * 25),
        ("a2d-finetune", [3e-5] * 20),
    ],
)
def test_rates_fall_after_the_published_epochs(name, rates):
    recipe, steps = load_recipe(f"video-seg/{name}", []), 45_667
    assert recipe.train.epochs == len(rates)
    for offset in (0, steps - 1):
        found = [
            learning_rate(recipe.optim, epoch * steps + offset, len(rates) * steps)
            for epoch in range(len(rates))
        ]
        assert found == pytest.approx(rates)


def test_a_kinetics_backbone_loses_its_final_norm_and_the_time_axis_of_its_patches():
    kernel = np.random.default_rng(0).normal(size=(4, 3, 2, 4, 4)).astype(np.float32)
    names = ["backbone.patch_embed.proj.weight", "backbone.norm.weight", "cls_head.fc_cls.weight"]
    (name, tensor), *others = convert_weights.from_swin(dict.fromkeys(names, in_memory(kernel))).items()
    assert name == names[0] and not others
    np.testing.assert_allclose(tensor.whole(), kernel[:, :, :1] + kernel[:, :, 1:])


@pytest.mark.parametrize("size", [(20, 28), (18, 27), (3, 4)])
def test_enlarging_has_the_values_and_the_gradient_of_interpolate(size):
    logits = torch.randn(2, 3, 5, 7, requires_grad=True)
    ours, theirs = enlarged(logits, size), torch.nn.functional.interpolate(logits, size, mode="bilinear")
    gradient = torch.randn_like(ours)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(result, logits, gradient) for result in (ours, theirs)))


def test_the_order_of_scores_changes_no_bit_of_their_summary():
    rng = np.random.default_rng(0)
    scores = [metrics.Score("", index % 4, *rng.random(2)) for index in range(1000)]
    summaries = [metrics.summarize(scores[index] for index in rng.permutation(1000)) for _ in range(8)]
    assert all(summary == summaries[0] for summary in summaries)
