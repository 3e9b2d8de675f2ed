"""Published files, imported at their real widths, give the original model's outputs."""

import pytest
import torch
from torch.nn import functional

import ds_train
from ds_train.checkpoint.saved import SavedModel
from ds_train.engines.masked_image.config import Inputs
from ds_train.engines.masked_image.generator_engine import GeneratorEngine
from ds_train.engines.masked_image.scales import Scales
from ds_train.recipe.loading import load_recipe
from tests.support.other_writers import ds_ckpt
from tests.support.parity import Case, capture

SCALES = Scales(Inputs().sides)
# The reference outputs of the transformer need no real tokenizer.
DEPTH_NINE = ["model.depth=9", "tokenizer.weights=null", "tokenizer.widths=[8,8,8,8,8]"]


@torch.no_grad()
def test_the_tokenizer_matches_the_original(shared, tmp_path):
    case = Case(shared / "parity" / "vqvae")
    torch.save(case.weights(), tmp_path / "vae.pth")
    ds_ckpt("import", "masked-image/tokenizer", tmp_path / "vae.pth", tmp_path / "export")
    model = ds_train.load(tmp_path / "export").model
    encoder, decoder = model.encoder, model.decoder
    taps = {f"encoder_level{at}": encoder.levels[at] for at in (0, 2, 4)}
    taps |= {f"decoder_level{at}": decoder.levels[at] for at in (4, 1)}
    seen = capture(taps | {"encoder_middle": encoder.middle, "decoder_middle": decoder.middle})
    reconstruction, latent, stages = model(case.inputs()["image"])
    tokens = torch.cat([stage.tokens for stage in stages], dim=1)
    results = {
        "f": latent.mT.unflatten(2, (16, 16)),
        "tokens": tokens,
        "next_scale_inputs": model.quantizer.coarser_inputs(tokens),
        "own_scale_inputs": model.quantizer.own_inputs(tokens),
        "f_quantised": model.quantizer.latent(tokens).mT.unflatten(2, (16, 16)),
        "reconstruction": reconstruction.clamp(-1, 1),
    }
    for name, result in (seen | results).items():
        case.check(name, result)
    assert not case.unchecked


@pytest.fixture(scope="module")
def combined(shared, tmp_path_factory):
    """The weights of the transformer's cases, and their export."""
    folder, weights = tmp_path_factory.mktemp("combined"), Case(shared / "parity" / "next-scale").weights()
    torch.save(weights, folder / "hmar.pth")
    ds_ckpt("import", "masked-image/d16-masked", folder / "hmar.pth", folder / "export", *DEPTH_NINE)
    return weights, folder / "export"


def check_scores(case, engine, logits, targets, counts):
    losses = functional.cross_entropy(logits.mT, targets, reduction="none")
    case.check("position_losses", losses)
    outcome = engine.score(logits, targets, {"predicted": counts, "training": True})
    case.check("loss", outcome.sums["tokens"][None] / 2)
    each = [
        total / count for name, (total, count) in outcome.measures.items() if "cross_entropy/scale" in name
    ]
    case.check("scale_losses", torch.stack(each))


@torch.no_grad()
def test_the_next_scale_branch_matches_the_original(shared, combined):
    case, loaded = Case(shared / "parity" / "next-scale"), ds_train.load(combined[1])
    model, tokens = loaded.model, case.given("tokens")
    assert sum(parameter.numel() for parameter in model.parameters()) == case.spec["settings"]["parameters"]
    engine = GeneratorEngine(load_recipe("masked-image/d16", DEPTH_NINE), loaded.assets)
    first, branch = model.shared[0], model.next_scale.blocks
    first.register_forward_pre_hook(lambda _, inputs: case.check("embedded", inputs[0]))
    taps = {"first_attention": first.attention, "shared_output": first}
    seen = capture(taps | {"branch_block0": branch[0], "branch_output": branch[-1]})
    logits = model(case.given("labels"), case.inputs()["next_scale_inputs"])
    for name, result in (seen | {"logits": logits}).items():
        case.check(name, result)
    check_scores(case, engine, logits, tokens, SCALES.sizes)
    case.check("scale_weights", SCALES.weights("log-normal", SCALES.sizes))
    validation = engine.score(logits, tokens, {"predicted": SCALES.sizes, "training": False})
    case.check("unweighted_loss", validation.sums["tokens"][None] / 2)
    assert not case.unchecked


@torch.no_grad()
def test_the_masked_branch_matches_the_original(shared, combined):
    case, loaded = Case(shared / "parity" / "masked-refine"), ds_train.load(combined[1])
    hidden, inputs = case.given("hidden").nonzero().T.expand(2, -1), case.inputs()
    logits = loaded.model(
        case.given("labels"), inputs["next_scale_inputs"], inputs["own_scale_inputs"], hidden
    )
    case.check("hidden_logits", logits)
    engine, targets = GeneratorEngine(loaded.recipe, loaded.assets), case.given("tokens").gather(1, hidden)
    check_scores(case, engine, logits, targets, SCALES.hidden_counts(0.3))
    # The others cover positions that nothing depends on, which are not computed here.
    assert {case.expected[name]["role"] for name in case.unchecked} == {"intermediate"}


@pytest.mark.parametrize("wrapped", [True, False], ids=["phase 1", "VAR"])
def test_files_with_one_list_of_blocks_import(combined, tmp_path, wrapped):
    names = {"base_blocks.0.": "blocks.0.", "ns_head": "head", "word_embed_bias": "word_embed.bias"}
    names |= {f"ns_blocks.{at}.": f"blocks.{at + 1}." for at in range(8)}
    flat = {name: tensor for name, tensor in combined[0].items() if not name.startswith("mask_")}
    for old, new in names.items():
        flat = {name.replace(old, new): tensor for name, tensor in flat.items()}
    content = {"epoch": 3, "trainer": {"config": {"label_smooth": 0.0}, "transformer_wo_ddp": flat}}
    torch.save(content if wrapped else flat, tmp_path / "file.pth")
    ds_ckpt("import", "masked-image/d16", tmp_path / "file.pth", tmp_path / "export", *DEPTH_NINE)
    imported = SavedModel.find(tmp_path / "export").weights()
    expected = SavedModel.find(combined[1]).weights()
    assert imported.keys() == {name for name in expected if not name.startswith("mask")}
    assert all((tensor.whole() == expected[name].whole()).all() for name, tensor in imported.items())
