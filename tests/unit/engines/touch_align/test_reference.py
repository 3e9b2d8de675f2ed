"""The original model's outputs, and worked examples of its rules."""

import numpy as np
import pytest
import torch

from ds_train.engines.touch_align import data, losses
from ds_train.engines.touch_align.networks.towers import patchify
from ds_train.recipe.loading import load_recipe
from ds_train.recipe.schedule import learning_rate
from ds_train.task import Context, Outcome
from ds_train.toolkit.contrastive import with_contrasts

TERMS = ("touch_vision", "text_vision", "touch_text")


def test_worked_alignment(make_engine):
    engine, black = make_engine(), torch.zeros(1)
    engine.captions.embeddings = lambda *_: torch.tensor([[0.6, 0.8], [0, 1]])
    batch = data.stack_pairs([data.Example([], photo=black, tokens=(1,) * (at < 2)) for at in range(3)], 1)
    outputs = {
        "touch": torch.tensor([[1, 0], [0, 1], [0.6, 0.8]]),
        "vision": torch.tensor([[0.8, 0.6], [0.6, 0.8], [0, 1]]),
        "scale": engine.fresh_value("log_scale", ()).exp(),
    }
    sums = with_contrasts(Outcome({}, pairs=engine.pairs_in(outputs, batch))).sums
    counts = engine.counts(batch | {"fields": []})
    terms = [float(sums[term] / counts[term]) for term in TERMS]
    weights = engine.weights(Context(True, "stills"))
    assert terms == pytest.approx([2.421633, 0.998447, 0.742255], abs=2e-6)
    assert np.dot(terms, [weights[term] for term in TERMS]) == pytest.approx(4.105833, abs=5e-6)


def test_worked_reconstruction():
    frames = (torch.arange(1.0, 5).view(4, 1, 1, 1) * torch.arange(4).view(2, 2)).expand(1, 4, 3, 2, 2)
    for count, expected in ((4, 77.7778), (1, 4.6667)):
        patches = patchify(frames[:, :count], 1)
        sums = losses.reconstruction_sums(torch.zeros_like(patches), patches, torch.tensor([[0]]))
        assert float(sum(sums.values())) == pytest.approx(expected, abs=1e-4)


def test_worked_rates_and_universal_chances():
    recipe, per_epoch = load_recipe("touch-align/vit-l14"), 1000
    total = recipe.train.total_steps(per_epoch)
    done = [round(epoch * per_epoch) for epoch in (0.5, 4, 6.5)]
    assert [learning_rate(recipe.optim, at, total) for at in done] == pytest.approx([1e-4, 1.654861e-4, 1e-4])
    assert [recipe.objective.universal_chance(at / total) for at in done] == pytest.approx(
        [0.03125, 0.25, 0.40625]
    )


def test_worked_matching():
    anchor, others = torch.tensor([1.0, 0]), torch.tensor([[[0.6, 0.8]], [[0, 1]]])
    loss = load_recipe("touch-align/vit-l14").objective.matching * losses.matching_sum(
        2 * (anchor * others).sum(2)
    )
    assert float(loss) == pytest.approx(0.095643, abs=1e-6)
