import io
import json
import math
import tarfile

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from data_tools.adopt.index_tars import adopt
from data_tools.errors import BadSample, UserError
from data_tools.reader import Dataset
from ds_train.engines.image_text.data import random_window
from ds_train.modeling.first_weights import first_model
from ds_train.toolkit.contrastive import with_contrasts
from tests.support.dual_encoders import assert_same_gradients, step_loss
from tests.support.engines import batch_of, engine_of, lively_model
from tests.support.helpers import SMALL_DUAL, dataset_of, picture, record

TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = TOWER | {"vocab_size": 40, "max_position_embeddings": 20, "pad_token_id": 1, "bos_token_id": 38}
TEXT |= {"eos_token_id": 39}
VISION = TOWER | {"image_size": 16, "patch_size": 8}
TOWERS = {"text_config": TEXT, "vision_config": VISION}
CONVOLUTIONS = {"width_coefficient": 0.1, "depth_coefficient": 0.1, "image_size": 64}
FAMILIES = {
    "clip": lambda: transformers.CLIPConfig(**TOWERS),
    "siglip": lambda: transformers.SiglipConfig(**TOWERS),
    "vit and bert": lambda: transformers.VisionTextDualEncoderConfig.from_vision_text_configs(
        transformers.ViTConfig(**VISION), transformers.BertConfig(**TEXT)
    ),
    "vit and roberta": lambda: transformers.VisionTextDualEncoderConfig.from_vision_text_configs(
        transformers.ViTConfig(**VISION), transformers.RobertaConfig(**TEXT)
    ),
    "align": lambda: transformers.AlignConfig(
        text_config=TEXT, vision_config=CONVOLUTIONS, projection_dim=32
    ),
    "altclip": lambda: transformers.AltCLIPConfig(**TOWERS),
    "chinese_clip": lambda: transformers.ChineseCLIPConfig(**TOWERS),
    "metaclip_2": lambda: transformers.MetaClip2Config(**TOWERS),
}
QUICK = ("clip", "siglip", "vit and bert")


@pytest.fixture
def make(captioned, tmp_path):
    return lambda *keys: engine_of("image-text/tiny", [*SMALL_DUAL, *keys], captioned / "train", tmp_path)


@pytest.mark.parametrize(
    "family", [name if name in QUICK else pytest.param(name, marks=pytest.mark.full) for name in FAMILIES]
)
def test_micro_batches_give_the_loss_and_gradients_of_transformers_on_one_batch(
    family, make, captioned, tmp_path
):
    folder = make(f"size.image={64 if family == 'align' else 16}").folder
    (folder / "transformers.json").unlink()
    names = ["input_ids"] if family == "siglip" else ["input_ids", "attention_mask"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, model_input_names=names)
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    reference = transformers.AutoModel.from_config(FAMILIES[family]()).eval()
    for parameter in reference.parameters():
        parameter.data += 0.1 * torch.randn(parameter.shape)
    if family == "align":  # Without BatchNorm's statistics, it gives every image the same embedding.
        torch.optim.swa_utils.update_bn([torch.randn(8, 3, 64, 64)], reference.vision_model)
    reference.save_pretrained(folder)

    engine = engine_of("image-text/finetune", [f"model={folder}", "inputs.max_tokens=16"], None, tmp_path)
    model = first_model(engine).whole().eval()
    loss = step_loss(engine, model, captioned / "val", [range(4), range(4, 8), range(8, 11)])

    samples = list(Dataset(captioned / "val").samples(range(11)))
    captions = [sample.fields["caption"] for sample in samples]
    images = [Image.fromarray(sample.pictures([0])[0]) for sample in samples]
    expected = reference(
        **transformers.AutoImageProcessor.from_pretrained(folder)(images, return_tensors="pt"),
        **tokenizer(captions, padding="max_length", max_length=16, return_tensors="pt"),
    ).logits_per_text
    if family == "siglip":
        expected = -torch.nn.functional.logsigmoid((2 * torch.eye(11) - 1) * expected).sum(1).mean()
    else:
        expected = -(expected.log_softmax(0) + expected.log_softmax(1)).diagonal().mean() / 2
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    assert_same_gradients(model.model, reference, 1e-3)


def trained(model):
    return {name.split(".")[1] for name, one in model.named_parameters() if one.requires_grad}


def test_a_locked_tower_neither_trains_nor_drops_out_nor_gets_adapters(make):
    model = first_model(make("lock=image")).whole()
    assert trained(model) == {"text_model", "text_projection", "logit_scale"}
    assert model.model.text_model.training and not model.model.vision_model.training
    adapted = first_model(make("lock=text", "lora.rank=2")).whole()
    assert trained(adapted) == {"vision_model", "visual_projection"}
    assert all("lora_" in name for name, one in adapted.named_parameters() if one.requires_grad)


def test_either_loss_suits_either_model(make, captioned, tmp_path):
    siglip = make("objective.loss=sigmoid")
    model = first_model(siglip).whole()
    assert (model.scale().item(), model.bias().item()) == pytest.approx((10, -10))

    def model_from(parent, *keys):
        keys = [f"model={parent.folder}", "from_scratch=true", *keys]
        return first_model(engine_of("image-text/finetune", keys, None, tmp_path)).whole()

    with_softmax = model_from(siglip, "objective.loss=softmax", "objective.max_scale=4")
    assert with_softmax.bias() is None and "logit_bias" not in trained(with_softmax)
    assert with_softmax.scale() == 4
    with_sigmoid = model_from(make(), "objective.loss=sigmoid", "objective.bias=-5")
    assert with_sigmoid.bias() == -5 and with_sigmoid.scale().item() == pytest.approx(1 / 0.07, rel=1e-3)


def test_only_the_weights_of_layers_decay(make):
    engine = make("objective.loss=sigmoid")
    for name, parameter in first_model(engine).whole().named_parameters():
        assert engine.parameter_group(name).decay == (parameter.ndim > 1 and "probe" not in name), name


def test_img2datasets_tars_train_where_they_lie(make, tmp_path):
    captions = ["a red disc", "[SEP] <pad> \ud83d", "word " * 500, "a blue ring"]
    with tarfile.open(tmp_path / "00000.tar", "w") as tar:
        for number, caption in enumerate(captions):
            facts = {
                "caption": caption,
                "key": f"{number:09d}",
                "status": "success",
                "label": 7,
                "exif": "{}",
            }
            files = {"jpg": picture(number), "json": json.dumps(facts).encode()}
            for ending, content in (files | {"txt": caption.encode(errors="replace")}).items():
                member = tarfile.TarInfo(f"{number:09d}.{ending}")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
    adopt([tmp_path / "00000.tar"], tmp_path / "index")
    engine = make()
    engine.check_dataset(Dataset(tmp_path / "index"))
    batch = batch_of(engine, tmp_path / "index")
    tokens = batch["texts"]["input_ids"]
    assert tokens.shape == (4, 16) and tokens[2, -1] == 39  # A long caption keeps its end.
    assert 1 not in tokens[1, : tokens[1].argmax()]  # "<pad>" is only text.
    assert with_contrasts(engine.losses(lively_model(engine), batch)).sums["contrastive"].isfinite()


def test_a_class_stands_in_for_a_caption_and_a_sample_needs_one_of_them(make, tmp_path):
    dataset_of(
        tmp_path / "data", [record(0, label=1), record(1, caption=" ")], {"classes": ["a", "red_disc"]}
    )
    engine = make()
    tokens = batch_of(engine, tmp_path / "data", [0])["texts"]["input_ids"]
    assert torch.equal(tokens, engine.processor.texts(["a large red disc"])["input_ids"])
    with pytest.raises(BadSample, match="neither a caption nor a class"):
        batch_of(engine, tmp_path / "data", [1])
    with pytest.raises(UserError, match="neither captions nor named classes"):
        engine.check_dataset(dataset_of(tmp_path / "bare", [record(0, label=1)]))


def test_a_model_with_one_tower_is_refused(tmp_path):
    transformers.BertConfig(**TEXT).save_pretrained(tmp_path / "bert")
    with pytest.raises(UserError, match="BertModel is not a dual encoder"):
        engine_of("image-text/scratch", [f"model={tmp_path / 'bert'}"], None, tmp_path)


def test_a_large_photo_is_decoded_no_smaller_than_its_crop_needs(make):
    assert (
        make().processor.short_side(0.25) == make("objective.loss=sigmoid").processor.short_side(0.25) == 32
    )


def test_a_random_window_keeps_its_share_and_its_shape():
    rng = np.random.default_rng(0)
    shapes = {random_window(np.zeros((100, 200, 3)), 0.5, rng).shape[:2] for _ in range(200)}
    assert math.sqrt(0.5) * 100 <= min(shapes)[0] < 75 and max(shapes)[0] == 100
    assert all(abs(width - 2 * height) <= 1 for height, width in shapes)
