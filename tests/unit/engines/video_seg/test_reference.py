"""The original model's outputs, and worked examples of its rules."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
from scipy import ndimage
from torch.nn import functional
from transformers.models.deformable_detr.modeling_deformable_detr import MultiScaleDeformableAttention

import ds_train
from ds_train.engines.video_seg import convert_weights, data, losses, metrics
from ds_train.engines.video_seg.engine import VideoSegEngine
from ds_train.engines.video_seg.model import Tracks
from ds_train.engines.video_seg.networks.mask_head import enlarged, mask_logits
from ds_train.engines.video_seg.networks.sampling import weighted_samples
from ds_train.modeling.building import model_shapes
from ds_train.recipe.loading import built_in_recipes, load_recipe
from ds_train.recipe.schedule import learning_rate
from ds_train.tensors.stored import in_memory
from tests.support.engines import engine_of
from tests.support.other_writers import ds_ckpt
from tests.support.parity import Case, capture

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
        weighted_samples(values, [(2, 2)], places.view(1, 1, 1, 1, 2, 2), weights.view(1, 1, 1, 1, 2))
        == 2.125
    )


def test_samples_and_their_gradients_equal_those_of_transformers():
    torch.manual_seed(0)
    shapes = [(5, 7), (3, 4), (1, 2)]
    values = torch.randn(2, 49, 3, 4)
    places = torch.rand(2, 6, 3, 3, 2, 2) * 1.6 - 0.3
    weights = torch.rand(2, 6, 3, 3, 2)
    leaves = [one.requires_grad_() for one in (values, places, weights)]
    ours = weighted_samples(values, shapes, places, weights).flatten(2)
    theirs = MultiScaleDeformableAttention()(values, torch.tensor(shapes), shapes, None, places, weights, 64)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(
        *(torch.autograd.grad(functional.silu(one).sum(), leaves) for one in (ours, theirs))
    )


def test_every_recipe_builds_with_the_published_sizes(referred, tmp_path):
    for name in [name for name in built_in_recipes() if name.startswith("video-seg/")]:
        shapes = model_shapes(engine_of(name, ["model.text.pretrained=null"], referred / "val", tmp_path))
        size = sum(math.prod(shape) for key, shape in shapes.items() if not key.startswith("text."))
        assert size == (109_969_850 if "base" in name else 49_477_848) or name.endswith(("tiny", "demo"))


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
