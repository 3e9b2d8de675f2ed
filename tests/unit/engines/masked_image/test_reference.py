"""The original model's sizes, and worked examples of its rules."""

import math

import pytest
import torch

from ds_train.config import Optim
from ds_train.engines.masked_image import sampling
from ds_train.engines.masked_image.config import Inputs
from ds_train.engines.masked_image.model import Generator
from ds_train.engines.masked_image.networks.quantizer import Quantizer, refiner_of
from ds_train.engines.masked_image.networks.vqvae import Vqvae
from ds_train.engines.masked_image.scales import Scales
from ds_train.recipe.loading import load_recipe
from ds_train.recipe.schedule import learning_rate, weight_decay

SCALES = Scales(Inputs().sides)


def count(parameters):
    return sum(parameter.numel() for parameter in parameters)


@pytest.mark.parametrize(
    ("depth", "first", "trained", "both"),
    [
        (16, 310_283_520, 157_408_384, 467_691_904),
        (20, 600_917_136, 244_600_736, 845_517_872),
        (24, 1_033_399_360, 350_929_600, 1_384_328_960),
        (30, 2_010_020_356, 546_303_856, 2_556_324_212),
    ],
)
@pytest.mark.parametrize(("size", "positions"), [(256, 680), (512, 2240)])
def test_parameter_counts(depth, first, trained, both, size, positions):
    recipe = load_recipe(f"masked-image/d{depth}-masked", [f"inputs.size={size}"])
    extra = (positions - 680) * 64 * depth
    with torch.device("meta"):
        one, two = (
            Generator(recipe.model, Scales(recipe.inputs.sides), 1000, 4096, 32, masked=flag)
            for flag in (False, True)
        )
    assert (count(one.parameters()), count(two.parameters())) == (first + extra, both + extra)
    assert count(parameter for parameter in two.parameters() if parameter.requires_grad) == trained
    rates = [block.drop_path for block in one.blocks()]
    assert rates == pytest.approx(torch.linspace(0, 0.1 * depth / 24, depth).tolist())


@pytest.mark.parametrize("size", [256, 512])
def test_the_tokenizer_has_the_published_size(size):
    recipe = load_recipe("masked-image/tokenizer", [f"inputs.size={size}"])
    with torch.device("meta"):
        model = Vqvae(recipe.tokenizer.sizes, Scales(recipe.inputs.sides))
    # A codebook that follows a moving average is a buffer.
    assert count([*model.parameters(), model.quantizer.codebook]) == 108_948_355
    assert count(model.encoder.parameters()) - count(model.encoder.latent.parameters()) == 44_107_872
    assert count(model.decoder.parameters()) - count(model.decoder.latent.parameters()) == 64_653_923
    images = torch.empty(1, 3, size, size, device="meta")
    assert model.to("meta")(images)[0].shape == images.shape


def test_scale_weights():
    expected = [
        0.024678,
        0.064157,
        0.114952,
        0.137896,
        0.140197,
        0.132858,
        0.120802,
        0.105389,
        0.088218,
        0.070853,
    ]
    assert SCALES.weights("log-normal", SCALES.sizes).tolist() == pytest.approx(expected, abs=1e-6)


def test_hidden_counts_and_refiners():
    assert SCALES.hidden_counts(0.3) == [0, 2, 3, 5, 8, 11, 20, 30, 51, 77]
    assert [refiner_of(scale, 10) for scale in range(10)] == [0, 0, 1, 1, 1, 2, 2, 3, 3, 3]


def test_top_k_then_top_p():
    chances, tokens = sampling.filter_logits(torch.tensor([0.15, 0.4, 0.05, 0.3, 0.1]).log(), 4, 0.8)
    assert (chances * 17).tolist() == pytest.approx([8, 6, 3, 0]) and tokens.tolist() == [1, 3, 0, 4]


@torch.no_grad()
def test_residual_quantisation():
    quantizer = Quantizer(5, 1, Scales([1, 2, 4]))
    quantizer.codebook.copy_(torch.tensor([-2.0, -1, 0, 2, 6])[:, None])
    for parameter in quantizer.parameters():
        parameter.zero_()
    grids = [stage.tokens for stage in quantizer(0.4 * torch.arange(16.0).view(1, 16, 1))]
    assert [grid[0].tolist() for grid in grids] == [[3], [2, 2, 3, 3], [1] + [2] * 5 + [3] * 10]
    rows = quantizer.coarser_inputs(torch.cat(grids, dim=1))[0, 4:].view(4, 4)
    torch.testing.assert_close(
        rows.T, torch.tensor([0.8945, 1.2266, 1.7734, 2.1055]).expand(4, 4), atol=1e-4, rtol=0
    )


def test_the_published_schedules():
    optim = load_recipe("masked-image/d16").optim
    rates = [learning_rate(optim, step, 1021) for step in (0, 70, 545, 1020)]
    assert rates == pytest.approx([1.5e-6, 3e-4, 1.65e-4, 3e-5])
    rising = load_recipe("masked-image/d30").optim
    quarter = 0.08 - 0.015 * (1 + math.sqrt(0.5))
    assert [weight_decay(rising, step, 101) for step in (0, 25, 100)] == pytest.approx([0.05, quarter, 0.08])
    assert weight_decay(Optim(lr=1, weight_decay=0.05), 50, 101) == 0.05
    assert sum(map(len, sampling.schedule("auto", SCALES, can_refine=True))) == 14
