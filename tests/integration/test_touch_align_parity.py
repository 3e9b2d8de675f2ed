"""The touch-align model at its published size, against the original's recorded outputs."""

import numpy as np
import pytest
import torch

import ds_train
from ds_train.engines.touch_align import data
from ds_train.engines.touch_align.engine import TouchAlignEngine
from ds_train.engines.touch_align.model import unit
from ds_train.engines.touch_align.networks.decoder import fixed_positions
from ds_train.engines.touch_align.networks.towers import patchify
from ds_train.modeling.building import model_shapes
from ds_train.recipe.loading import built_in_recipes
from ds_train.task import Context
from ds_train.toolkit.contrastive import with_contrasts
from tests.support.engines import engine_of
from tests.support.other_writers import ds_ckpt
from tests.support.parity import Case, capture

SIZES = [
    "model.clip=null",
    "model.vision={width: 96, layers: 2, heads: 4, size: 112, patch: 14}",
    "model.text={width: 64, layers: 2, heads: 4, vocabulary: 200}",
    "model.decoder={width: 80, layers: 2, heads: 4}",
    "model.embedding=48",
]
TERMS = ("touch_vision", "text_vision", "touch_text")


@pytest.fixture
def case(shared):
    return Case(shared / "parity" / "touch-align")


def imported(weights, folder, recipe, *settings):
    torch.save({"model": weights, "epoch": 11}, folder / "checkpoint.pth")
    ds_ckpt(
        "import", f"touch-align/{recipe}", folder / "checkpoint.pth", folder / "export", *SIZES, *settings
    )
    loaded = ds_train.load(folder / "export")
    return TouchAlignEngine(loaded.recipe, loaded.assets), loaded.model


def means(engine, model, batch):
    counts = engine.counts(batch)
    return {
        term: total / counts[term] for term, total in with_contrasts(engine.losses(model, batch)).sums.items()
    }


@torch.no_grad()
def test_outputs_and_losses_match_the_original(case, tmp_path, monkeypatch):
    engine, model = imported(
        case.weights() | {"touch_mae_model.decoder_pos_embed": torch.zeros(1)}, tmp_path, "vit-l14"
    )
    # The case's pictures are normalised already.
    monkeypatch.setattr("ds_train.engines.touch_align.colours.to_images", lambda pixels: pixels)
    monkeypatch.setattr("ds_train.engines.touch_align.colours.normalised", lambda images, kind: images)
    inputs, mask = case.inputs(), case.given("attention_mask").bool()
    tokens = [tuple(ids[real].tolist()) for ids, real in zip(case.given("token_ids"), mask, strict=True)]
    case.check("decoder_positions", fixed_positions(8, 80, "cpu"))
    case.check("vision_embeddings", unit(model.vision(patchify(inputs["photos"][:, None], 14))))
    case.check("text_embeddings", engine.captions.embeddings(tokens, torch.device("cpu")))
    seen = capture(
        {
            "tokens": model.touch.input_norm,
            "touch": model.touch,
            "pixels": model.decoder,
            "logits": model.matcher,
        }
    )

    def rows(ids):
        return torch.tensor([engine.sensors.row_of(number) for number in ids.flatten().tolist()])

    for kind, frames in (("still", inputs["stills"][:, None]), ("clip", inputs["clips"])):
        patches, sensors = patchify(frames, 14), rows(case.given(f"{kind}.sensors"))
        case.check(f"{kind}.features", features := model.touch(patches, sensors))
        case.check(f"{kind}.tokens", seen["tokens"])
        case.check(f"{kind}.embeddings", unit(features))
        case.check(f"{kind}.universal_embeddings", unit(model.touch(patches, rows(torch.full([5], -1)))))

        has_photo, has_text = case.given(f"{kind}.has_photo"), case.given(f"{kind}.has_caption")
        examples = [
            data.Example(
                [data.Touch(frames[at], int(sensors[at]), None)],
                photo=inputs["photos"][at] if has_photo[at] else None,
                tokens=tokens[at] if has_text[at] else (),
                kept=case.given(f"{kind}.kept_patches")[at].numpy(),
            )
            for at in range(5)
        ]
        context = Context(False, f"{kind}s")
        terms = means(engine, model, engine.collate(examples, None, context))
        weights = engine.weights(context)
        case.check(f"{kind}.mae_latent", seen["touch"])
        case.check(f"{kind}.mae_predictions", seen["pixels"].squeeze(2))
        case.check(f"{kind}.mae_targets", patches.squeeze(2))
        case.check(
            f"{kind}.mae_loss", sum(weights[term] * terms[term] for term in weights if term not in TERMS)
        )
        case.check(f"{kind}.alignment_terms", torch.stack([terms[term] for term in TERMS]))
        case.check(f"{kind}.alignment_loss", sum(weights[term] * terms[term] for term in TERMS))

        triplets = inputs[f"{kind}_triplets"]
        sensors = rows(case.given(f"{kind}.triplet_sensors")).view(3, -1)
        triplets = triplets[:, :, None] if kind == "still" else triplets
        examples = [
            data.Example([data.Touch(triplets[role, at], int(sensors[role, at]), None) for role in range(3)])
            for at in range(triplets.shape[1])
        ]
        context = Context(False, f"{kind}-triplets")
        terms = means(engine, model, engine.collate(examples, None, context))
        case.check(f"{kind}.matching_logits", seen["logits"][..., 0])
        case.check(f"{kind}.matching_loss", engine.weights(context)["matching"] * terms["matching"])
    assert not case.unchecked


@torch.no_grad()
@pytest.mark.parametrize("parts", ["stage 1", "encoder"])
def test_stage_1_and_the_encoder_alone_import_too(case, tmp_path, parts):
    weights = {name: value for name, value in case.weights().items() if name.startswith("touch_mae_model.")}
    if parts == "encoder":
        weights = {
            name: value for name, value in weights.items() if "decoder" not in name and "mask" not in name
        }
    else:
        weights = {name.removeprefix("touch_mae_model."): value for name, value in weights.items()}
    _, model = imported(weights, tmp_path, "vit-l14-stage1", f"objective.mae={parts != 'encoder'}")
    case.check(
        "still.features",
        model.touch(patchify(case.inputs()["stills"][:, None], 14), case.given("still.sensors") % 10),
    )


def test_every_recipe_builds_and_vit_l14_has_the_published_sizes(tmp_path):
    counts = {}
    for name in (name for name in built_in_recipes() if name.startswith("touch-align/")):
        engine = engine_of(
            name, ["model.clip=null", "model.text.layers=1", "model.text.vocabulary=8"], None, tmp_path
        )
        counts[name] = {key: np.prod(shape) for key, shape in model_shapes(engine).items()}

    def size(prefix, within=""):
        return sum(
            count
            for key, count in counts["touch-align/vit-l14"].items()
            if key.startswith(prefix) and within in key
        )

    clip_vision, lora = 303_966_208, 24 * 4 * 2 * 16 * 1024
    assert (size("vision."), size("vision.", "lora")) == (clip_vision + lora, lora)
    assert size("touch.") == clip_vision + 2 * 1024 * 588 + 10 * 5 * 1024
    assert size("decoder.") == 769 * 512 + 512 + 8 * 3_152_384 + 1024 + 513 * 5 * 588
    assert {key.partition(".")[0] for key in counts["touch-align/vit-l14-stage1"]} == {"touch", "decoder"}
