"""Batches, losses and first weights of both generator phases, and the tokenizer's codebook."""

import math

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional

from benchmarks.plain_generator import plain_loss
from data_tools.errors import UserError
from data_tools.reader import Dataset
from ds_train.engines.masked_image.config import Tokenizer
from ds_train.engines.masked_image.networks.quantizer import Quantizer, Stage, codebook_statistics
from ds_train.engines.masked_image.networks.transformer import Block
from ds_train.engines.masked_image.scales import Scales
from ds_train.modeling.first_weights import whole_model
from ds_train.modeling.weight_sources import starting_weights
from ds_train.recipe.loading import load_recipe
from tests.support.engines import batch_of, lively_model


@pytest.mark.parametrize("masked", [False, True])
def test_losses_and_gradients_are_those_of_the_plain_formulation(make_engine, make_masked, shapes, masked):
    engine = make_masked() if masked else make_engine()
    model, batch = lively_model(engine), batch_of(engine, shapes / "train")
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    ours, plain = engine.losses(model, batch).sums["tokens"] / 4, plain_loss(engine, model, batch)
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(torch.autograd.grad(ours, trained), torch.autograd.grad(plain, trained))


def test_each_image_hides_its_own_positions_at_the_batchs_ratio(make_masked, shapes):
    engine = make_masked()
    batches = [batch_of(engine, shapes / "train", seed=seed) for seed in range(40)]
    for batch in batches:
        for span, count in zip(engine.scales.spans, batch["predicted"], strict=True):
            assert ((batch["hidden"] >= span.start) & (batch["hidden"] < span.stop)).sum(1).tolist() == [
                count
            ] * 4
        assert batch["predicted"][0] == 0 and min(batch["predicted"][1:]) >= 1
    finest = [batch["predicted"][-1] for batch in batches]
    assert min(finest) <= 2 and max(finest) >= 15
    validation = batch_of(engine, shapes / "val", training=False)
    assert validation["predicted"] == [0, 2, 5, 8] and len(validation["hidden"].unique(dim=0)) == 4


def test_labels_are_dropped_in_training_alone(make_engine, shapes):
    engine = make_engine("objective.label_dropout=0.3")
    true = [sample.fields["label"] for sample in Dataset(shapes / "train").samples(range(200))]
    assert batch_of(engine, shapes / "train", range(200), training=False)["labels"].tolist() == true
    labels = batch_of(engine, shapes / "train", range(200))["labels"]
    assert 40 < (labels == 8).sum() < 80 and ((labels == 8) | (labels == torch.tensor(true))).all()


def test_weights_and_smoothing_shape_the_training_loss_alone(make_masked):
    engine = make_masked("objective.scale_weights=[9,1,0,3]", "objective.label_smoothing=0.2")
    logits, counts = torch.randn(2, 6, 32, generator=torch.Generator().manual_seed(0)), [0, 1, 2, 3]
    targets = logits.argmax(-1)
    targets[0, 3:5] = (targets[0, 3:5] + 1) % 32

    def mean(span, smoothing=0.0):
        return functional.cross_entropy(
            logits[:, span].mT, targets[:, span], label_smoothing=smoothing
        ).item()

    outcome = engine.score(logits, targets, {"predicted": counts, "training": True})
    assert outcome.sums["tokens"] / 2 == pytest.approx(
        mean(slice(1), 0.2) / 4 + 3 * mean(slice(3, 6), 0.2) / 4
    )
    measures = {name: float(total / count) for name, (total, count) in outcome.measures.items()}
    expected = {
        "accuracy": 10 / 12,
        "accuracy/scale_03": 1,
        "accuracy/scale_04": 4 / 6,
        "accuracy/last": 4 / 6,
    }
    expected |= {
        "cross_entropy": mean(slice(6)),
        "cross_entropy/last": mean(slice(3, 6)),
        "mask_ratio": 6 / 29,
    }
    assert {name: measures[name] for name in expected} == pytest.approx(expected)
    assert "accuracy/scale_01" not in measures
    validation = engine.score(logits, targets, {"predicted": counts, "training": False})
    assert validation.sums["tokens"] / 2 == pytest.approx(mean(slice(6)))


@torch.no_grad()
@pytest.mark.parametrize("sealed", [False, True])
def test_hidden_tokens_leak_unless_they_are_sealed(make_masked, sealed):
    engine = make_masked(f"model.seal_hidden={sealed}")
    model = lively_model(engine)
    tokens = torch.zeros(2, 30, dtype=torch.long)
    hidden = torch.tensor([[19]] * 2)
    tokens[1, 19] = 7
    first, second = engine.logits(model, torch.zeros(2, dtype=torch.long), tokens, hidden)
    assert torch.allclose(first, second, atol=1e-5) == sealed


def test_first_weights_follow_the_method(make_engine):
    engine = make_engine("model.heads=4", "model.depth=8", "model.gate_init=1e-3")
    weights = whole_model(engine, {}).state_dict()
    modulation, usual = weights["shared.0.modulation.weight"], (3 * 256) ** -0.5
    spreads = [
        (weights["shared.0.attention.qkv"], 1),
        (weights["positions"], 1),
        (weights["shared.0.attention.out.weight"], 1 / 4),
        (weights["shared.0.mlp.2.weight"], 1 / 4),
        (modulation[:512], 1e-3),
        (modulation[512:], 0.5),
        (weights["next_scale.head.modulation.weight"], 0.5),
        (weights["next_scale.head.out.weight"], 0.02),
    ]
    assert [tensor.std().item() / usual for tensor, _ in spreads] == pytest.approx(
        [f for _, f in spreads], rel=0.05
    )
    assert weights["shared.0.attention.log_sharpness"].tolist() == pytest.approx([math.log(4)] * 4)
    exempt = {name.rpartition(".")[2] for name in weights if not engine.parameter_group(name).decay}
    assert exempt == {"bias", "query_bias", "value_bias", "log_sharpness", "start", "positions", "levels"}


def test_the_masked_branch_starts_as_a_copy(make_engine, make_masked):
    engine = make_masked()
    model = whole_model(engine, starting_weights(engine))
    torch.testing.assert_close(model.masked.state_dict(), model.next_scale.state_dict(), rtol=0, atol=0)
    trained = {name.partition(".")[0] for name, weight in model.named_parameters() if weight.requires_grad}
    assert trained == {"masked", "mask_vector"} and model.mask_vector.std() > 0.01
    with pytest.raises(UserError, match="the masked phase starts from phase 1"):
        make_engine(recipe="tiny-masked")


def test_crops_are_those_of_a_lanczos_resize(make_engine, shapes):
    engine, sample = make_engine(), Dataset(shapes / "val")[0]
    resized = np.array(Image.fromarray(sample.pictures([0])[0]).resize((18, 18), Image.Resampling.LANCZOS))

    def corner(training, seed):
        pixels = batch_of(engine, shapes / "val", [0], training, seed)["pixels"][0].numpy().astype(int)
        (found,) = [
            (y, x)
            for y in range(3)
            for x in range(3)
            if abs(resized[y : y + 16, x : x + 16] - pixels).max() <= 1
        ]
        return found

    assert corner(False, 0) == corner(False, 1) == (1, 1)
    assert len({corner(True, seed) for seed in range(60)}) == 9


def test_codes_follow_their_vectors_and_dead_ones_are_revived():
    quantizer = Quantizer(3, 1, Scales([1, 2]))
    quantizer.codebook.copy_(torch.tensor([[0.0], [10], [99]]))
    quantizer.usage.copy_(torch.tensor([1, 0.5, 0.01]))
    stage = Stage(torch.tensor([[[1.0], [2], [6]]]), torch.zeros(1, 3, dtype=torch.long), None)
    quantizer.update_codebook(codebook_statistics([stage], 3, 1), Tokenizer(decay=0.75))
    # Code 0 has three fair shares, with a mean of 3.
    assert quantizer.usage.tolist() == pytest.approx([1.5, 0.375, 1])
    assert quantizer.codebook[:2, 0].tolist() == pytest.approx([1.5, 10])
    assert quantizer.codebook[2].item() in (1, 2, 6)


def test_each_tokenizer_loss_trains_its_own_part(make_engine, shapes):
    engine = make_engine(recipe="tiny-tokenizer")
    model, reached = whole_model(engine, {}), {}
    for term, total in engine.losses(model, batch_of(engine, shapes / "train")).sums.items():
        model.zero_grad()
        total.backward(retain_graph=True)
        reached[term] = {name.split(".")[0] for name, one in model.named_parameters() if one.grad is not None}
    assert reached == {
        "reconstruction": {"encoder", "decoder"},
        "commitment": {"encoder"},
        "refinement": {"quantizer"},
    }


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("inputs.size=384", "needs inputs.scales"),
        ("inputs.scales=[1,4,2]", "must start at 1 and rise"),
        ("inputs.scales=[]", "must start at 1 and rise"),
        ("objective.scale_weights=[1,2]", "needs 10 numbers"),
        ("objective.scale_weights=nan,1", "a list of numbers"),
        ("objective.phase=tokenizer", "pass its run as init.weights"),
        ("model.depth=4", "exceeds model.depth"),
        ("sampling.refine=[[1,0]]", "tokens per pass"),
    ],
)
def test_mistakes_in_a_recipe_are_named(setting, message):
    with pytest.raises(UserError, match=message):
        load_recipe("masked-image/d16", [setting])


def test_stochastic_depth_skips_each_residual_branch_of_some_samples():
    block = Block(64, drop_path=0.25)
    modulation = torch.ones(4000, 1, 6 * 64)
    torch.manual_seed(0)
    gate1, gate2, *others = block.with_drop_path(modulation).chunk(6, dim=-1)
    for gate in (gate1, gate2):
        assert gate.unique().tolist() == pytest.approx([0, 4 / 3]) and abs(gate.mean() - 1) < 0.03
    assert not torch.equal(gate1, gate2) and all((other == 1).all() for other in others)
    assert torch.equal(block.eval().with_drop_path(modulation), torch.ones_like(modulation))
