"""The original model's outputs, and worked examples of its rules."""

import numpy as np
import pytest
import torch

from ds_train.engines.video_text import data, losses
from ds_train.recipe.loading import built_in_recipes, load_recipe
from ds_train.recipe.schedule import learning_rate


def test_published_learning_rates():
    optim = load_recipe("video-text/base").optim
    rates = [learning_rate(optim, step, 1000) for step in (0, 50, 100, 550, 1000)]
    assert rates == pytest.approx([1e-8, 1e-5, 2e-5, 1e-5, 1e-8], rel=1e-9, abs=0)


def test_frame_choice():
    assert data.pick_frames(32, 5) == [0, 8, 16, 23, 31]
    assert data.pick_frames(32, 5, start=5) == [5, 12, 18, 24, 31]
    assert data.pick_frames(7, 1) == [3]
    assert data.pick_frames(2, 4) == data.pick_frames(2, 4, start=0) == [0, 0, 1, 1]


def test_matching_loss_and_accuracy():
    scores, own = torch.tensor([[0.1, 0, 0.05, -0.1], [0, 0.1, 0, 0]]), torch.tensor([0, 0])
    assert losses.matching_sum(scores, own, 0.05) / 2 == pytest.approx(1.3802, abs=1e-4)
    assert losses.matched(scores, own) / 2 == 0.5


def test_unified_score_is_a_difference_of_logits():
    assert losses.verdict_score(torch.tensor([-1.0, -3.0]), 0, 1).sigmoid() == pytest.approx(
        0.880797, abs=1e-6
    )


@pytest.mark.parametrize("name", [name for name in built_in_recipes() if name.startswith("video-text/base")])
def test_full_size_recipes_build(name, make_engine, bert_folder):
    engine = make_engine(f"model.text.pretrained={bert_folder(vocab_size=30522)}", recipe=name)
    with torch.device("meta"):
        model = engine.build_model()
    sizes = {
        part: sum(np.prod(p.shape) for p in module.parameters()) for part, module in model.named_children()
    }
    assert (sizes["video"], sizes["text"], sizes["fusion"]) == (88_584_392, 23_837_184, 85_054_464)
    if name == "video-text/base":
        assert round(sum(sizes.values()) / 1e6) == 223
