"""Which tokenizer and which classes a new model gets."""

import pytest
import torch
from safetensors.torch import load_file

from data_tools.errors import BadSample, UserError
from data_tools.generators.labelled_shapes import CLASSES
from data_tools.reader import Dataset
from data_tools.shards.record import Record
from ds_train.modeling.first_weights import whole_model
from ds_train.modeling.weight_sources import starting_weights
from tests.support.engines import batch_of, export_of
from tests.support.helpers import dataset_of, picture


def labelled(folder, labels, classes=None):
    records = [Record({"id": str(at), "label": one}, [("jpg", picture(at))]) for at, one in enumerate(labels)]
    return dataset_of(folder, records, {"classes": classes} if classes else None)


@pytest.fixture
def tokenizer(make_engine, tmp_path):
    return export_of(make_engine("tokenizer.codes=48", recipe="tiny-tokenizer"), tmp_path / "tokenizer")


def test_a_trained_tokenizer_brings_its_own_sizes(make_engine, tokenizer, tmp_path):
    engine = make_engine(f"tokenizer.weights={tokenizer}")
    assert engine.build_model().next_scale.head.out.out_features == 48
    quantizer = engine.tokenizer.quantizer(torch.device("cpu"))
    assert torch.equal(
        quantizer.refiners[0].weight,
        load_file(tokenizer / "model.safetensors")["quantizer.refiners.0.weight"],
    )

    generator = export_of(engine, tmp_path / "generator")
    for key in ("tokenizer.weights", "init.weights"):
        assert (
            make_engine(f"{key}={generator}").fingerprint == engine.fingerprint != make_engine().fingerprint
        )


def test_mistakes_about_the_tokenizer_are_named(make_engine, tokenizer, phase_one, tmp_path):
    torch.save({"encoder.conv_in.bias": torch.zeros(3)}, tmp_path / "other.pth")
    mistakes = {
        "no such tokenizer": [f"tokenizer.weights={tmp_path / 'absent'}"],
        "pass it as tokenizer.weights": [f"init.weights={tokenizer}"],
        "is not the tokenizer that": [f"init.weights={phase_one}", f"tokenizer.weights={tokenizer}"],
        r"encoder.stem.bias: \[3\] in the file": [f"tokenizer.weights={tmp_path / 'other.pth'}"],
        "needs inputs.size=16, not 32": ["inputs.size=32"],
    }
    for message, settings in mistakes.items():
        with pytest.raises(UserError, match=message):
            make_engine(*settings)


def test_classes_are_matched_by_name(make_engine, phase_one, tmp_path):
    fewer = labelled(tmp_path / "fewer", [1, 0], [CLASSES[6], CLASSES[2]])
    engine = make_engine(f"init.weights={phase_one}", data=fewer.path)
    engine.check_dataset(fewer)
    assert batch_of(engine, fewer.path, [0, 1], training=False)["labels"].tolist() == [2, 6]


def test_other_classes_need_a_new_table(make_engine, phase_one, tmp_path):
    others = labelled(tmp_path / "others", [0], list("abcdefgh"))  # As many as the parent's.
    with pytest.raises(UserError, match=r"no class 'a'.*model.new_classes=true"):
        make_engine(f"init.weights={phase_one}", data=others.path).check_dataset(others)

    pets = labelled(tmp_path / "pets", [0, 1], ["cat", "dog"])
    engine = make_engine(f"init.weights={phase_one}", "model.new_classes=true", data=pets.path)
    engine.check_dataset(pets)
    model, parent = whole_model(engine, starting_weights(engine)), load_file(phase_one / "model.safetensors")
    assert torch.equal(model.classes.weight, parent["classes.weight"][-1].expand(3, -1))
    assert torch.equal(model.positions, parent["positions"])


def test_weights_without_names_take_those_of_as_many_classes(make_engine, phase_one, shapes):
    bare = f"model.weights={phase_one / 'model.safetensors'}"
    engine = make_engine(bare, "model.classes=8")
    assert list(engine.classes.names) == CLASSES
    assert starting_weights(engine).keys() == engine.build_model().state_dict().keys()
    with pytest.raises(UserError, match="it has 8 classes, and the model has 1000"):
        make_engine(bare).check_dataset(Dataset(shapes / "train"))


@pytest.mark.parametrize("label", [5, -1, "2", True, None])
def test_a_label_outside_the_table_is_a_bad_sample(make_engine, tmp_path, label):
    numbered = labelled(tmp_path / "numbered", [4, label])
    engine = make_engine("model.classes=5", data=numbered.path)
    assert batch_of(engine, numbered.path, [0], training=False)["labels"].tolist() == [4]
    with pytest.raises(BadSample, match="is not from 0 to 4"):
        batch_of(engine, numbered.path, [1])


def test_clips_and_unlabelled_pictures_are_refused(make_engine, clips, tmp_path):
    with pytest.raises(UserError, match="one still picture, but it has 22 clips"):
        make_engine().check_dataset(Dataset(clips / "val"))
    with pytest.raises(UserError, match="one folder per class"):
        make_engine().check_dataset(
            dataset_of(tmp_path / "bare", [Record({"id": "a"}, [("jpg", picture(0))])])
        )
