"""The video-seg model at its published size, against the original's recorded outputs."""

import json
import math
import shutil

import torch

import ds_train
from ds_train.engines.video_seg import data, losses
from ds_train.engines.video_seg.engine import VideoSegEngine
from ds_train.engines.video_seg.networks.mask_head import enlarged, mask_logits
from ds_train.modeling.building import model_shapes
from ds_train.recipe.loading import built_in_recipes
from tests.support.engines import engine_of
from tests.support.other_writers import ds_ckpt
from tests.support.parity import Case, capture
from tests.unit.engines.video_seg import conftest

engine = conftest.engine


WEIGHTS = {"mask": 2, "dice": 5, "label": 2, "box": 2, "giou": 2, "contrastive": 1}


def all_masks(tracks):
    return mask_logits(tracks.features, tracks.kernels, tracks.centres)


@torch.no_grad()
def test_outputs_and_losses_match_the_original(shared, engine, tmp_path):
    case = Case(shared / "parity" / "video-seg")
    roberta = shutil.copytree(engine.folder, tmp_path / "roberta")
    (roberta / "config.json").write_text(
        json.dumps(case.spec["model"]["roberta"] | {"model_type": "roberta"})
    )
    weights = case.weights() | {"text_encoder.embeddings.position_ids": torch.arange(40)}
    torch.save({"model_state_dict": weights, "epoch": 29}, tmp_path / "soc.pth")
    ds_ckpt(
        "import",
        "video-seg/joint",
        tmp_path / "soc.pth",
        tmp_path / "out",
        f"model.text.pretrained={roberta}",
    )
    loaded, inputs = ds_train.load(tmp_path / "out"), case.inputs()
    engine, model = VideoSegEngine(loaded.recipe, loaded.assets), loaded.model

    tokens, masks = case.given("token_ids")[None], case.given("target_masks").bool().numpy()
    batch = data.stack_frames([inputs["clip"].permute(0, 2, 3, 1).numpy()])
    batch |= data.stack_targets([data.Example(masks, masks, "")]) | {
        "tokens": tokens,
        "text_mask": tokens > -1,
    }
    torch.testing.assert_close(batch["boxes"][0], case.given("target_boxes"))
    assert torch.equal(batch["visible"][0], case.given("target_visible"))

    seen = capture(
        {"first": model.backbone.layers[0], "last": model.backbone.layers[3], "encoded": model.encoder[-1]}
    )
    model.encoder[0].register_forward_pre_hook(lambda _, arguments: seen.update(fused=arguments[0]))
    (tracks, fused_sentences), sight = model(batch), model.encode_video(batch)
    words, sentences = model.encode_text(tokens, batch["text_mask"])
    fused, encoded = (sight.cells.maps(seen[name]) for name in ("fused", "encoded"))
    outputs, references = model._decode(seen["encoded"], sight.cells)
    costs = losses.match_costs(tracks, losses.mask_overlaps(tracks, batch["masks"]), batch, WEIGHTS)
    matched = costs.argmin(dim=-1)
    logits = enlarged(losses.masks_of(tracks, matched), masks.shape[1:])
    sums, counts = losses.layer_sums(tracks, fused_sentences, matched, logits, batch), engine.counts(batch)
    total = sum(WEIGHTS[term] * one / counts[term] for term, one in engine.losses(model, batch).sums.items())
    first, last = (
        model.track(sight, words, sentences, batch["text_mask"], layer) for layer in ("first", "last")
    )
    results = {
        "backbone_stride4": seen["first"][0][0].permute(0, 3, 1, 2),
        "backbone_stride32": seen["last"][0][0].permute(0, 3, 1, 2),
        "words": words[0],
        "sentence": sentences[0],
        "positions_stride32": sight.cells.maps(sight.cells.positions(256)[None])[2][0],
        "fused_stride8": fused[0],
        "fused_stride64": fused[3],
        "encoded_stride8": encoded[0],
        "encoded_stride32": encoded[2],
        "first_references": references[0],
        "h": torch.cat(outputs),
        "references": torch.cat(references[1:]),
        "v": tracks.objects[:, 0],
        "g": fused_sentences[0],
        "mask_features": tracks.features[0],
        "class_logits": tracks.logits[:, 0, ..., 0],
        "boxes": tracks.boxes[:, 0],
        "mask_logits": all_masks(tracks)[:, 0],
        "best_query": losses.best_queries(last.logits)[0, 0],
        "match_costs": costs[:, 0],
        "matched_query": matched[:, 0],
        "losses": torch.stack([sums[term] / counts[term] for term in WEIGHTS], dim=1),
        "total_loss": total,
        "original_eval.class_logits": first.logits[0, 0, ..., 0],
        "original_eval.boxes": first.boxes[0, 0],
        "original_eval.mask_logits": all_masks(first)[0, 0],
    }
    torch.testing.assert_close(all_masks(last)[0], all_masks(tracks)[-1], atol=2e-4, rtol=1e-4)

    stills = data.stack_frames(
        [inputs[name].permute(0, 2, 3, 1).numpy() for name in ("large_still", "small_still")]
    )
    text = {"tokens": case.given("padded.token_ids"), "text_mask": case.given("padded.attention_mask").bool()}
    tracks, fused_sentences = model(stills | text)
    results |= {
        "padded.class_logits": tracks.logits[:, :, 0, :, 0],
        "padded.boxes": tracks.boxes[:, :, 0],
        "padded.v": tracks.objects,
        "padded.g": fused_sentences,
        "padded.mask_logits": all_masks(tracks)[:, 0, 0],
    }
    for name, result in results.items():
        case.check(name, result)
    assert not case.unchecked


def test_every_recipe_builds_with_the_published_sizes(referred, tmp_path):
    for name in [name for name in built_in_recipes() if name.startswith("video-seg/")]:
        shapes = model_shapes(engine_of(name, ["model.text.pretrained=null"], referred / "val", tmp_path))
        size = sum(math.prod(shape) for key, shape in shapes.items() if not key.startswith("text."))
        assert size == (109_969_850 if "base" in name else 49_477_848) or name.endswith(("tiny", "demo"))
