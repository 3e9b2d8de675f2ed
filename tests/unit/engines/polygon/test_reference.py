"""The original model's sizes, and worked examples of its rules."""

import math

import numpy as np
import pytest
import shapely
import torch
from torch import nn
from torch.nn import functional
from transformers.models.vit.configuration_vit import ViTConfig
from transformers.models.vit.modeling_vit import ViTForImageClassification

from data_tools.errors import UserError
from ds_train.engines.polygon import losses, metrics
from ds_train.engines.polygon.networks.scorer import PairScorer
from ds_train.engines.polygon.sequences import Coding
from ds_train.modeling.building import model_shapes
from ds_train.modeling.first_weights import whole_model
from ds_train.modeling.weight_sources import starting_weights
from tests.support.engines import engine_of

SQUARE = shapely.box(10, 10, 30, 30)


@pytest.mark.parametrize(("name", "total"), [("vit-s8", 31_905_382), ("vit-s8-whu", 31_880_806)])
def test_recipes_build_with_the_published_sizes(tmp_path, name, total):
    shapes = model_shapes(engine_of(f"polygon/{name}", ["model.encoder.pretrained=null"], None, tmp_path))
    sizes = {key: math.prod(shape) for key, shape in shapes.items() if "running" not in key}
    parts = [
        sum(size for key, size in sizes.items() if key.startswith(part))
        for part in ("", "encoder.", "scorers.0.")
    ]
    assert parts == [total, 21_670_272, 173_441]


@torch.no_grad()
def test_any_pretrained_vit_is_the_encoder(tmp_path):
    sizes = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 3, "intermediate_size": 40}
    vit = ViTForImageClassification(
        ViTConfig(**sizes, image_size=32, patch_size=16, initializer_range=0.3)
    ).eval()
    vit.save_pretrained(tmp_path / "vit")
    for size in (32, 64):
        engine = engine_of(
            "polygon/tiny",
            [f"model.encoder.pretrained={tmp_path / 'vit'}", f"inputs.size={size}"],
            None,
            tmp_path,
        )
        pixels, encoder = torch.rand(2, 3, size, size), whole_model(engine, starting_weights(engine)).encoder
        torch.testing.assert_close(encoder(pixels)[0], vit.vit(pixels, interpolate_pos_encoding=True)[0])
    (tmp_path / "vit" / "config.json").write_text('{"model_type": "swin"}')
    with pytest.raises(UserError, match="is a swin model, not a ViT"):
        engine_of("polygon/tiny", [f"model.encoder.pretrained={tmp_path / 'vit'}"], None, tmp_path)


def test_the_worked_sequence():
    rings = [
        np.array([(10, 20), (200, 20), (200, 150), (10, 150)]),
        np.array([(30, 170), (60, 170), (30, 210)]),
    ]
    tokens, successors, _ = Coding(224, 8).target([ring] for ring in rings)
    assert tokens.tolist() == [
        224,
        20,
        10,
        20,
        199,
        149,
        199,
        149,
        10,
        169,
        30,
        169,
        60,
        209,
        30,
        225,
        226,
        226,
    ]
    assert successors.tolist() == [1, 2, 3, 0, 5, 6, 4, 7]
    assert Coding(224, 8).rings(tokens, successors)[0][1, 0] == pytest.approx(199.8924, abs=1e-4)


def test_the_worked_matching():
    chances = losses.log_matching(torch.tensor([[[0.0, 2, 0], [0, 0, 1], [3, 0, 0]]]), torch.ones(1), 100)
    wanted = [[0.0760, 0.7860, 0.1380], [0.1363, 0.1908, 0.6729], [0.8620, 0.0601, 0.0779]]
    np.testing.assert_allclose(chances[0].exp(), wanted, atol=6e-5)
    assert losses.matching_loss(chances, torch.tensor([[1, 2, 0]])).item() == pytest.approx(0.1683, abs=6e-5)


@pytest.mark.parametrize("rounds", [1, 30])
def test_sinkhorn_s_gradients_equal_those_of_stored_steps(rounds):
    torch.manual_seed(0)
    leaves = (3 * torch.randn(2, 5, 5, requires_grad=True), torch.ones(1, requires_grad=True))
    successors = torch.rand(2, 5).argsort()
    plan = torch.where(
        functional.pad(torch.ones(5, 5), (0, 1, 0, 1)) > 0,
        functional.pad(leaves[0], (0, 1, 0, 1)),
        leaves[1],
    ).exp()
    totals = torch.tensor([1, 1, 1, 1, 1, 5])
    for _ in range(rounds):
        plan = plan * (totals / plan.sum(dim=2))[..., None]
        plan = plan * (totals / plan.sum(dim=1))[:, None]
    plain = functional.binary_cross_entropy(
        functional.normalize(plan[:, :5, :5], 1, -1), torch.eye(5)[successors]
    )
    ours = losses.matching_loss(losses.log_matching(*leaves, rounds), successors).mean()
    torch.testing.assert_close(*((one, *torch.autograd.grad(one, leaves)) for one in (ours, plain)))


@pytest.mark.parametrize(("spread", "favourite"), [(100, 0), (1, 300), (1, 5000)])
def test_sinkhorn_equals_its_log_space_form_on_scores_that_overflow_fp32(spread, favourite):
    torch.manual_seed(0)
    scores = spread * torch.randn(2, 30, 30, dtype=torch.float64)
    scores[..., 0] += favourite  # Every corner wants the same successor.
    plan = functional.pad(scores.requires_grad_(), (0, 1, 0, 1))
    totals = torch.tensor([1.0] * 30 + [30], dtype=torch.float64).log()
    for _ in range(100):
        plan = plan + (totals - plan.logsumexp(dim=2))[..., None]
        plan = plan + (totals - plan.logsumexp(dim=1))[:, None]
    plain = plan[:, :30, :30].softmax(dim=-1)
    ours = losses.log_matching(scores, torch.zeros(1), 100).exp().double()
    weights = torch.randn_like(plain)
    results = ((one, *torch.autograd.grad(one, scores, weights)) for one in (ours, plain))
    torch.testing.assert_close(*results, atol=2e-3, rtol=0)


def test_a_spread_target_is_a_bell_over_coordinates_only():
    logits = torch.zeros(2, 7, requires_grad=True)
    losses.token_loss(logits, torch.tensor([3, 5]), 4, 1.0).sum().backward()
    bell = np.exp([-4.5, -2, -0.5, 0, -np.inf, -np.inf, -np.inf])
    np.testing.assert_allclose(1 / 7 - logits.grad, [bell / bell.sum(), np.eye(7)[5]], atol=1e-6)


def test_a_certain_and_wrong_matching_has_a_floored_loss_and_finite_gradients():
    scores = (1e4 * torch.eye(4)[None]).requires_grad_()
    loss = losses.matching_loss(losses.log_matching(scores, torch.ones(1), 100), torch.tensor([[1, 0, 2, 3]]))
    assert loss.item() == 4 * 100 / 16 and torch.autograd.grad(loss, scores)[0].isfinite().all()


def test_a_scorer_equals_batch_norm_on_concatenated_pairs():
    torch.manual_seed(0)
    scorer, slots, layers = PairScorer(8), (torch.randn(3, 5, 8) + torch.randn(3, 1, 8)).requires_grad_(), []
    for parameter in scorer.parameters():
        parameter.data.normal_()
    for at in (1, 2, 3, 4):
        own = getattr(scorer, f"conv{at}")
        layers.append(nn.Linear(own.in_features, own.out_features))
        layers[-1].load_state_dict(own.state_dict())
        if at < 4:
            layers += [nn.BatchNorm1d(own.out_features), nn.ReLU()]
            layers[-2].load_state_dict(getattr(scorer, f"bn{at}").state_dict(), strict=False)
    plain = nn.Sequential(*layers)
    for training in (True, False):
        pairs = torch.cat(torch.broadcast_tensors(slots[:, :, None], slots[:, None]), dim=-1)
        ours, moments = scorer.train(training)(slots)
        theirs = plain.train(training)(pairs.flatten(0, 2)).view(3, 5, 5)
        torch.testing.assert_close(
            *((one, *torch.autograd.grad(one.sin().sum(), slots)) for one in (ours, theirs)),
            atol=1e-4,
            rtol=1e-4,
        )
        scorer.absorb(moments)


def test_the_worked_measures():
    found = [shapely.Polygon([(12, 10), (22, 10), (32, 10), (32, 30), (12, 30)])]
    for as_original, wanted in [(False, [9 / 11, 8 / 11, 1.25, 0.9]), (True, [9 / 11, 0.6818, 1.4, 0.6857])]:
        values = metrics.tile_metrics(found, [SQUARE], (50, 50), as_original=as_original)
        assert [values[key][0] for key in ("iou", "c_iou", "n_ratio", "polis")] == pytest.approx(
            wanted, abs=6e-5
        )


def test_corrected_measures_count_misses_holes_and_perfection():
    def both(found, true, key):
        return [
            metrics.tile_metrics(found, true, (50, 50), as_original=old).get(key) for old in (False, True)
        ]

    assert both([SQUARE], [SQUARE], "c_iou") == [[1], [pytest.approx(10 / 11)]]
    assert both([SQUARE], [SQUARE], "polis") == [[0], []]
    assert both([], [SQUARE], "iou") == [[0], None] and both([], [], "c_iou") == [[1], None]
    assert both([SQUARE], [], "iou") == [[0], [0]] and both([SQUARE], [], "n_ratio") == [[], []]
    assert both([SQUARE], [SQUARE - shapely.box(15, 15, 25, 25)], "iou") == [[0.75], [1]]


def test_angles_and_thick_outlines():
    true = shapely.box(20, 20, 80, 80)
    turned, far = shapely.affinity.rotate(true, 3), shapely.box(90, 90, 99, 99)
    assert (
        metrics.tile_metrics([turned, far], [true], (100, 100), as_original=False)["angle_error"][0]
        >= 3 - 1e-9
    )
    roof = shapely.Polygon([(20, 20), (50, 23), (80, 20), (80, 80), (20, 80)])
    assert metrics.tile_metrics([roof, far], [true], (100, 100), as_original=False)["angle_error"] == [
        pytest.approx(math.degrees(math.atan(0.1)))
    ]
    values = metrics.tile_metrics([true.buffer(1, join_style="mitre")], [true], (100, 100), as_original=False)
    assert values["topology/iou"] + values["topology/f1"] == pytest.approx([4 / 6, 4 / 5], abs=0.02)
    assert values["topology/accuracy"] == pytest.approx([1 - 2 * 244 / 100**2], abs=0.003)
