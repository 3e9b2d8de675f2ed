"""The original model's outputs, and worked examples of its rules."""

import numpy as np
import pytest
import torch

import ds_train
from ds_train.engines.video_text import data, losses
from ds_train.engines.video_text.engine import VideoTextEngine
from ds_train.recipe.loading import built_in_recipes, load_recipe
from ds_train.recipe.schedule import learning_rate
from tests.support.other_writers import ds_ckpt
from tests.support.parity import Case, capture


@torch.no_grad()
def test_outputs_and_losses_match_the_original(shared, bert_folder, tmp_path):
    case = Case(shared / "parity" / "video-text")
    torch.save(case.weights(), tmp_path / "published.pt")
    sizes = ["model.video.size=tiny", f"model.text.pretrained={bert_folder(**case.spec['model']['bert'])}"]
    ds_ckpt("import", "video-text/base", tmp_path / "published.pt", tmp_path / "export", *sizes)
    (tmp_path / "published.pt").unlink()
    loaded = ds_train.load(tmp_path / "export")
    engine, model = VideoTextEngine(loaded.recipe, loaded.assets), loaded.model
    tokens, mask = case.given("token_ids"), case.given("attention_mask").bool()
    labels, candidates = case.given("mlm_labels"), case.given("vtm_captions")
    texts = engine.texts.batch([row[real].numpy() for row, real in zip(tokens, mask, strict=True)])
    batch = {
        "frames": case.inputs()["video"].permute(0, 1, 3, 4, 2),
        "clip_counts": [1] * 4,
        "candidates": candidates,
        "own": torch.zeros(4, dtype=torch.long),
        **texts,
        **data.mlm_targets(list(labels.numpy()), 4, texts["tokens"].shape[1]),
    }

    taps = {"swin_output": model.video.swin, "video_tokens": model.video, "mlm_logits": model.mlm_head}
    seen = capture(
        taps | {"scores": model.match_head, "fused": model.fusion, "layer0": model.fusion.layer[0]}
    )
    outcome = engine.losses(model, batch)
    for name in taps:
        case.check(name, seen[name])
    case.check("vtm_scores", seen["scores"].view(4, 4))
    case.check("fused_text", seen["fused"][::4][texts["text_mask"]])
    case.check("fusion_layer0_video", seen["layer0"][::4, :200])
    means = {term: outcome.sums[term] / count for term, count in engine.counts(batch).items()}
    case.check("mlm_loss", means["mlm"])
    case.check("vtm_loss", means["vtm"])
    case.check("total_loss", sum(weight * means[term] for term, weight in engine.weights(None).items()))

    # Training computes neither the padding nor the last layer's video positions.
    padded = model.text(tokens)
    case.check("text_embeddings", padded)
    case.check("fused_video", model.fusion(seen["video_tokens"], padded, mask, keep_video=True)[:, :200])
    assert not case.unchecked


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
