"""The example's `predict`, on the tutorial's pictures."""

import pytest
import torch
from transformers import Dinov2Config, Dinov2ForImageClassification

from data_tools.errors import UserError
from ds_train.recipe.loading import load_recipe
from examples import draw_pictures
from examples.classify import ClassifyEngine, PredictOptions
from tests.support.helpers import ROOT


@pytest.fixture
def predict(tmp_path):
    """With a model that gives every picture the odds 1:1:2."""
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 28}
    model = Dinov2ForImageClassification(Dinov2Config(**sizes, id2label=dict(enumerate(draw_pictures.SIDES))))
    model.classifier.weight.data.zero_()
    model.classifier.bias.data = torch.tensor([1.0, 1.0, 2.0]).log()
    engine = ClassifyEngine(load_recipe(ROOT / "examples" / "classify.yaml"), tmp_path)
    return lambda image: list(engine.predict(model.eval(), PredictOptions(image=image), None, None))


def test_it_names_the_likeliest_class_of_a_drawn_picture(predict, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(draw_pictures, "PICTURES_PER_CLASS", 2)
    draw_pictures.main()
    assert len(list(tmp_path.glob("pictures/*/*.png"))) == 6
    assert predict("new.png") == [{"class": "triangle", "probability": 0.5}]
    with pytest.raises(SystemExit, match="already exists"):
        draw_pictures.main()


@pytest.mark.parametrize("name", ["missing.png", "text.png", "."])
def test_it_refuses_what_is_not_an_image(predict, tmp_path, name):
    (tmp_path / "text.png").write_text("not a picture")
    with pytest.raises(UserError, match="cannot be read as an image"):
        predict(tmp_path / name)
