"""Starting from a CLIP, from stage 1, and from a model that lacks a sensor."""

import shutil

import numpy as np
import pytest
import torch
from transformers import CLIPModel, CLIPTokenizer

from data_tools.errors import UserError
from data_tools.reader import Dataset
from ds_train.engines.touch_align.model import unit
from ds_train.engines.touch_align.networks.towers import patchify
from ds_train.engines.touch_align.sensor_table import UNIVERSAL_ROW
from ds_train.modeling.first_weights import whole_model
from ds_train.modeling.weight_sources import starting_weights
from tests.support.datasets import pack, write
from tests.support.engines import export_of, lively_model
from tests.support.helpers import picture


def first_model(engine):
    return whole_model(engine, starting_weights(engine)).eval().requires_grad_(False)


@torch.no_grad()
def test_the_towers_start_as_transformers_clip(make_engine, clip_folder):
    engine, clip = make_engine(f"model.clip={clip_folder}"), CLIPModel.from_pretrained(clip_folder)
    model, photos, text = first_model(engine), torch.randn(2, 3, 24, 24), "A  rough Tab"
    theirs = clip(
        **CLIPTokenizer.from_pretrained(clip_folder)([text], return_tensors="pt"), pixel_values=photos
    )
    torch.testing.assert_close(unit(model.vision(patchify(photos[:, None], 6))), theirs.image_embeds)
    torch.testing.assert_close(
        engine.captions.embeddings([engine.captions.encode(text)], photos.device), theirs.text_embeds
    )
    assert torch.equal(model.touch.kernel, model.vision.kernel.expand(-1, 3, -1, -1, -1))
    assert torch.equal(
        model.touch.layers[1].mlp.fc1.weight, clip.vision_model.encoder.layers[1].mlp.fc1.weight
    )

    end = engine.captions.encode("")[-1]
    assert engine.captions.encode("a <|endoftext|> b").count(end) == 1
    assert (len(long := engine.captions.encode("word " * 99)), long[-1]) == (77, end)


def test_only_lora_trains_in_the_vision_layers_and_vectors_do_not_decay(make_engine):
    engine = make_engine()
    for name, parameter in engine.build_model().named_parameters():
        assert parameter.requires_grad == (not name.startswith("vision.layers.") or "lora" in name), name
        assert engine.parameter_group(name).decay == (parameter.ndim > 1 or "mask_token" in name), name


def test_stage_2_takes_touch_from_stage_1_and_the_rest_from_clip(make_engine, clip_folder, tmp_path):
    first = make_engine(f"model.clip={clip_folder}", recipe="tiny-stage1")
    parent = export_of(first, tmp_path / "stage1")
    assert sorted(path.name for path in first.folder.iterdir()) == ["clip.json", "sensors.json"]
    model = first_model(make_engine(f"model.clip={clip_folder}", f"init.weights={parent}"))
    from_clip = first_model(make_engine(f"model.clip={clip_folder}"))
    for part, source in (
        ("touch", lively_model(first)),
        ("decoder", lively_model(first)),
        ("vision", from_clip),
    ):
        torch.testing.assert_close(
            getattr(model, part).state_dict(), getattr(source, part).state_dict(), rtol=0, atol=0
        )


def test_fine_tuning_adds_sensors_beyond_the_published_table(make_engine, tmp_path):
    write(tmp_path / "a.jpg", picture(0))
    rows = "".join(
        f"a.jpg,{name},{name}\n" for name in ["DIGIT", "GelSight", *(f"Ours {at}" for at in range(6))]
    )
    lab = pack("touch", write(tmp_path / "lab.csv", f"touch,sensor,item\n{rows}"), out=tmp_path / "lab")
    first = make_engine()
    assert first.sensors.rows == {"digit": 1, "duragel": 4, "gelsight-mini": 3}
    assert first.sensors.row_of("GelSight") == UNIVERSAL_ROW

    second = make_engine(f"init.weights={export_of(first, tmp_path / 'parent')}", data=lab.path)
    assert [second.sensors.row_of(f"ours_{at}") for at in range(6)] == [5, 6, 7, 8, 10, 11]
    before, after = lively_model(first).touch.sensors.detach(), first_model(second).touch.sensors
    np.testing.assert_array_equal(after, before[[9, 1, 2, 3, 4, *[9] * 7]])


def test_what_is_not_a_clip_is_named(make_engine, clip_folder, touches, tmp_path):
    write(tmp_path / "bert" / "config.json", '{"model_type": "bert"}')
    with pytest.raises(UserError, match="is a bert model, not a whole CLIP"):
        make_engine(f"model.clip={tmp_path / 'bert'}")
    shutil.copytree(clip_folder, tmp_path / "bare", ignore=shutil.ignore_patterns("vocab.json"))
    with pytest.raises(UserError, match="without a tokenizer"):
        make_engine(f"model.clip={tmp_path / 'bare'}").check_dataset(Dataset(touches / "train"))
