"""The video-text model at its published size, against the original's recorded outputs."""

import torch

import ds_train
from ds_train.engines.video_text.engine import VideoTextEngine
from ds_train.engines.video_text.texts import mlm_targets
from ds_train.task import Context
from tests.support.other_writers import ds_ckpt
from tests.support.parity import Case, capture
from tests.unit.engines.video_text import conftest

bert_folder = conftest.bert_folder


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
    texts |= mlm_targets(list(labels.numpy()), 4, texts["tokens"].shape[1])
    texts |= {"candidates": candidates, "own": torch.zeros(4, dtype=torch.long)}
    frames = case.inputs()["video"].permute(0, 1, 3, 4, 2)
    batch = {"frames": frames, "clip_counts": [1] * 4, "texts": {"pretrain": texts}}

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
    weights = engine.weights(Context(True, "clips"))
    case.check("total_loss", sum(weight * means[term] for term, weight in weights.items()))

    # Training computes neither the padding nor the last layer's video positions.
    padded = model.text(tokens)
    case.check("text_embeddings", padded)
    case.check("fused_video", model.fusion(seen["video_tokens"], padded, mask, keep_video=True)[:, :200])
    assert not case.unchecked
