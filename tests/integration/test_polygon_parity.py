"""A published file, imported at its real size, gives the original model's outputs."""

import torch

import ds_train
from ds_train.engines.polygon import losses
from ds_train.engines.polygon.engine import PolygonEngine
from tests.support.other_writers import ds_ckpt
from tests.support.parity import Case, capture


def imported(weights, folder):
    torch.save({"state_dict": weights, "epochs_run": 499}, folder / "epoch_499.pth")
    ds_ckpt("import", "polygon/vit-s8", folder / "epoch_499.pth", folder / "out", "--overwrite")
    return ds_train.load(folder / "out")


@torch.no_grad()
def test_outputs_and_losses_match_the_original(shared, tmp_path):
    case = Case(shared / "parity" / "polygon")
    loaded, weights = imported(case.weights(), tmp_path), case.weights()
    engine, model = PolygonEngine(loaded.recipe, loaded.assets), loaded.model
    pixels = case.inputs()["image"].permute(0, 2, 3, 1)
    tokens = case.given("tokens")
    successors = case.given("successors")
    for at, (corners, rings) in enumerate(zip(case.arrays["corners"], case.arrays["rings"], strict=True)):
        target = engine.coding.target([corners[rings == ring]] for ring in range(rings.max() + 1))
        assert (target.tokens.tolist(), target.successors.tolist()) == (
            tokens[at].tolist(),
            successors[at].tolist(),
        )

    seen = capture(
        {
            "encoder_block0": model.encoder.layers[0],
            "encoder_normed": model.encoder.layernorm,
            "decoder_layer0": model.decoder.layers[0],
            "decoder_output": model.decoder,
            "a": model.scorers[0],
            "b": model.scorers[1],
            "output": model,
        }
    )
    batch = {
        "pixels": pixels,
        "tokens": tokens,
        "successors": successors,
        "dropped": torch.zeros(2),
        "tiles": [],
    }
    sums, counts, output = engine.losses(model, batch).sums, engine.counts(batch), seen.pop("output")
    token_loss, matching_loss = (sums[term][None] / counts[term] for term in ("tokens", "matching"))
    features, greedy, logits = model.encode(pixels), tokens[:, :21].clone(), []
    for at, step in enumerate(model.decoder.steps(greedy[:, :20], features), 1):
        greedy[:, at] = step.argmax(dim=-1)
        logits.append(step)
    results = {
        "scorer_a": seen.pop("a")[0],
        "scorer_b": seen.pop("b")[0],
        "features": features,
        "logits": output.logits,
        "scores": output.scores,
        "matching": losses.log_matching(output.scores, output.dustbin, 100).exp(),
        "token_loss": token_loss,
        "matching_loss": matching_loss,
        "loss": token_loss + engine.recipe.objective.matching * matching_loss,
        "greedy_tokens": greedy[:, 1:],
        "greedy_logits": torch.stack(logits, dim=1),
    }
    for name, result in (results | seen).items():
        case.check(name, result)
    assert not case.unchecked

    weights["decoder.decoder_pos_embed"] = weights["decoder.decoder_pos_embed"][:, :289].clone()
    assert imported(weights, tmp_path).model.coding.slots == 144
