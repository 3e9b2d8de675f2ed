import pytest
import torch
from transformers import BertForMaskedLM

from data_tools.errors import UserError
from ds_train.engines.video_text.assets import _tokenizer_from_vocabulary
from ds_train.modeling.first_weights import whole_model
from ds_train.modeling.weight_sources import starting_weights
from ds_train.toolkit.models.swin_sizes import SWIN_SIZES, SwinSize
from ds_train.toolkit.models.swin_windows import windows_of
from ds_train.toolkit.models.video_swin import VideoSwin
from tests.support.other_writers import ds_ckpt

SMALL_BERT = {"vocab_size": 200, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def load(engine):
    return whole_model(engine, starting_weights(engine)).eval()


@torch.no_grad()
def assert_same_logits(engine, theirs, texts):
    model, batch = load(engine), engine.texts.batch([engine.texts.encode(text) for text in texts])
    text, real = model.encode_text(batch), batch["text_mask"]
    logits = model.mlm_head(model.fusion(text[:, :0], text, real))
    torch.testing.assert_close(
        logits[real], theirs.eval()(batch["tokens"], real).logits[real], atol=1e-4, rtol=1e-4
    )
    assert model.mlm_head.decoder.weight.data_ptr() != model.text.word_embeddings.weight.data_ptr()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_without_video_the_model_is_its_bert(make_engine, bert_folder, dtype):
    folder = bert_folder(**SMALL_BERT)
    theirs = BertForMaskedLM(BertForMaskedLM.config_class.from_pretrained(folder))
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    theirs.to(dtype).save_pretrained(folder)
    assert_same_logits(make_engine(f"model.text.pretrained={folder}"), theirs.float(), ["w5 w6 w7", "w9"])


@pytest.mark.full
def test_bert_base_uncased_loads(make_engine):
    name = "google-bert/bert-base-uncased"
    engine = make_engine(f"model.text.pretrained={name}")
    assert (engine.texts.id_of("true"), engine.texts.id_of("false")) == (2995, 6270)
    assert engine.texts.encode("Hello, World").tolist() == [101, 7592, 1010, 2088, 102]
    assert_same_logits(engine, BertForMaskedLM.from_pretrained(name), ["a man plays the guitar", "two dogs"])


def swin_file(path, size=SWIN_SIZES["nano"], without=""):
    weights = {
        f"backbone.{name}": value for name, value in VideoSwin(size).state_dict().items() if name != without
    }
    torch.save({"state_dict": weights}, path)
    return weights


def test_swin_weights_load(make_engine, tmp_path):
    weights = swin_file(tmp_path / "swin.pth")
    model = load(make_engine(f"model.video.weights={tmp_path / 'swin.pth'}"))
    torch.testing.assert_close(model.video.swin.state_dict(prefix="backbone."), weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ({"without": "norm.bias"}, r"1 missing from the file:\s+video.swin.norm.bias"),
        (
            {"size": SwinSize(64, (2, 2, 2, 2), (1, 1, 2, 4))},
            r"proj.bias: \[64\] in the file, \[16\] in the model",
        ),
        (
            {"size": SwinSize(16, (2, 2, 3, 2), (1, 1, 2, 4))},
            r"not in the model:\s+video.swin.layers.2.blocks.2",
        ),
        (None, r"no such file. It must supply video.swin.\*"),
    ],
)
def test_a_file_that_does_not_fit_is_an_error_listing_the_keys(make_engine, tmp_path, file, message):
    if file:
        swin_file(tmp_path / "swin.pth", **file)
    with pytest.raises(UserError, match=f"(?s)swin.pth.*{message}"):
        load(make_engine(f"model.video.weights={tmp_path / 'swin.pth'}"))


def test_replaced_keys_start_afresh(make_engine, tmp_path):
    weights = swin_file(tmp_path / "swin.pth", without="patch_embed.proj.bias")
    model = load(
        make_engine(f"model.video.weights={tmp_path / 'swin.pth'}", "init.replace=video.swin.patch_embed")
    )
    fresh = load(make_engine())
    assert torch.equal(model.video.swin.patch_embed.proj.weight, fresh.video.swin.patch_embed.proj.weight)
    assert torch.equal(
        model.video.swin.layers[0].downsample.reduction.weight,
        weights["backbone.layers.0.downsample.reduction.weight"],
    )


def test_first_weights_depend_on_the_seed_and_the_name_alone(make_engine):
    first, deeper, reseeded = (
        load(make_engine(*extra)) for extra in ([], ["model.text.layers=3"], ["run.seed=1"])
    )
    assert torch.equal(first.match_head.hidden.weight, deeper.match_head.hidden.weight)
    assert not torch.equal(first.match_head.hidden.weight, reseeded.match_head.hidden.weight)


def test_a_published_file_of_another_model_is_not_imported(bert_folder, tmp_path):
    torch.save({"fc.1.weight": torch.ones(3, 3)}, tmp_path / "published.pt")
    bert = f"model.text.pretrained={bert_folder(hidden_size=24, num_hidden_layers=1)}"
    with pytest.raises(
        UserError, match=r"(?s)published\.pt: .*match_head\.hidden\.weight: \[3, 3\] in the file"
    ):
        ds_ckpt("import", "video-text/base", tmp_path / "published.pt", tmp_path / "export", bert)
    assert not (tmp_path / "export").exists()


@pytest.mark.parametrize(("word", "expected"), [("Paris", "Paris"), ("rome", "paris")])
def test_a_vocabulary_with_capitals_keeps_the_case_of_text(tmp_path, word, expected):
    (tmp_path / "vocab.txt").write_text("\n".join(["[UNK]", "[CLS]", "[SEP]", "paris", word]))
    assert _tokenizer_from_vocabulary(tmp_path / "vocab.txt").encode("Paris").tokens[1] == expected


@torch.no_grad()
def test_quick_init_gives_local_attention_loud_positions_and_edge_filters(make_engine):
    usual, quick = (
        load(make_engine("model.video.stages=3", f"model.quick_init={flag}")).video for flag in (False, True)
    )
    assert quick(torch.zeros(1, 2, 56, 56, 3)).shape == (1, 2 * (1 + 4 * 4), 32)
    assert quick.cell_embedding.std() == pytest.approx(50 * usual.cell_embedding.std().item(), rel=0.1)
    blocks = [video.swin.layers[0].blocks[0] for video in (usual, quick)]
    torch.testing.assert_close(blocks[1].mlp.fc2.weight, 0.2 * blocks[0].mlp.fc2.weight)
    bias = blocks[1].attn.bias(windows_of(torch.zeros(1, 2, 7, 7, 1), shifted=False))[0, 0]
    assert bias[0, [0, 1, 7, 2, 49]].tolist() == [0, -1.5, -1.5, -3, -3]
    filters = quick.swin.patch_embed.proj.weight
    edges = filters - filters.mean((3, 4), keepdim=True)
    assert torch.cosine_similarity(edges[:, 0].flatten(), edges[:, 2].flatten(), dim=0) > 0.9
    with pytest.raises(UserError, match="must be at most 224"):
        make_engine("model.video.stages=3", "inputs.size=256")
