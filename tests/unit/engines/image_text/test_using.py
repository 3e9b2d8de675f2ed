import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import ds_train
from data_tools.errors import UserError
from data_tools.shards.record import Record
from ds_train.checkpoint.export import ExportOptions
from ds_train.checkpoint.saved import SavedModel
from ds_train.commands.import_weights import import_published
from ds_train.distributed.ranks import Ranks
from ds_train.engines.image_text import metrics
from ds_train.inference import evaluate_saved
from tests.support.engines import engine_of, lively_model
from tests.support.helpers import SMALL_DUAL, dataset_of, picture

NAMES = ["red disc", "blue ring", "green cross", "white triangle", "cyan disc", "orange ring", "purple cross"]
FILES = [f"{number:02d}.png" for number in range(12)]


@pytest.fixture(scope="module")
def folder(captioned, tmp_path_factory):
    """Has a transformers model, the `export` that is imported from it, and `photos`."""
    folder = tmp_path_factory.mktemp("image-text")
    engine = engine_of("image-text/tiny", SMALL_DUAL, captioned / "train", folder)
    shutil.copytree(engine.folder, folder / "model")
    lively_model(engine).model.save_pretrained(folder / "model")
    keys = ["precision=fp32", "data.workers=0", "eval.micro_batch=5", "inputs.prompts=['a {}', 'a large {}']"]
    import_published(
        "image-text/finetune", folder / "model/model.safetensors", folder / "export", keys, ExportOptions()
    )
    (folder / "photos").mkdir()
    for number, name in enumerate(FILES):
        (folder / "photos" / name).write_bytes(picture(number, kind="PNG"))
    (folder / "photos" / "._00.png").write_text("a Mac's notes")
    return folder


@pytest.fixture(scope="module")
def loaded(folder):
    return ds_train.load(folder / "export")


@pytest.fixture(scope="module")
def plainly(folder):
    """Gives the embeddings of the photos and of some texts, through transformers alone."""
    model = transformers.AutoModel.from_pretrained(folder / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "model")
    photos = [Image.open(folder / "photos" / name) for name in FILES]
    pixels = transformers.AutoImageProcessor.from_pretrained(folder / "model")(photos, return_tensors="pt")

    @torch.no_grad()
    def embed(texts):
        outputs = model(**pixels, **tokenizer(texts, padding=True, return_tensors="pt"))
        return outputs.image_embeds, outputs.text_embeds

    return embed


def class_similarities(plainly):
    images, short = plainly([f"a {name}" for name in NAMES])
    _, long = plainly([f"a large {name}" for name in NAMES])
    return images @ torch.nn.functional.normalize(short + long).T


def test_files_and_texts_are_embedded_as_transformers_does(loaded, folder, plainly, tmp_path):
    images, texts = plainly(["a red disc, above"])
    (row,) = loaded.predict(text="a red disc, above")
    assert row["text"] == "a red disc, above" and np.allclose(row["embedding"], texts[0], atol=1e-5)
    loaded.predict(image=folder / "photos", out=tmp_path / "all.npz")
    saved = np.load(tmp_path / "all.npz")
    assert [name[-6:] for name in saved["names"]] == FILES
    assert np.allclose(saved["embeddings"], images, atol=1e-5)
    with pytest.raises(UserError, match="already exists"):
        loaded.predict(image=folder / "photos", out=tmp_path / "all.npz")


def test_texts_rank_images(loaded, folder, plainly, tmp_path):
    (tmp_path / "texts.txt").write_text("\ufeffred disc\n\nblue ring\n", newline="\r\n")
    images, texts = plainly(NAMES[:2])
    rows = loaded.predict(image=folder / "photos", text=str(tmp_path / "texts.txt"), top=3)
    assert rows == loaded.predict(image=folder / "photos", text="[red disc, blue ring]", top=3)
    assert rows[0]["similarity"] == pytest.approx((texts @ images.T).max().item(), abs=1e-4)
    for name, text in zip(NAMES, texts, strict=False):
        found = [row["image"][-6:] for row in rows if row["text"] == name]
        assert found == [FILES[index] for index in (images @ text).topk(3).indices]


def test_files_are_classified_by_the_mean_of_the_prompts(loaded, folder, plainly):
    rows = loaded.predict(image=folder / "photos", classes=",".join(NAMES), top=7)
    expected = (loaded.model.scale() * class_similarities(plainly)).softmax(1).detach()
    assert np.allclose([[row["probabilities"][name] for name in NAMES] for row in rows], expected, atol=1e-4)
    assert [row["class"] for row in rows] == [NAMES[index] for index in expected.argmax(1)]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "give image=FILE"),
        ({"image": "nowhere.jpg"}, "nowhere.jpg: no such file"),
        ({"image": __file__}, "test_using.py: not a JPEG"),
        ({"image": "a.jpg", "text": "a", "classes": "b"}, "not both"),
        ({"text": "a", "out": "a.json"}, "out is an .npz file"),
    ],
)
def test_mistakes_are_named(loaded, keys, message):
    with pytest.raises(UserError, match=message):
        loaded.predict(**keys)


def test_evaluation_counts_any_of_an_images_captions_and_only_the_classes_in_use(folder, plainly, tmp_path):
    captions = [
        [f"a large {NAMES[number % 7]}", f"{NAMES[number % 5]} above {NAMES[number % 3]}"]
        for number in range(12)
    ]
    records = [
        Record(
            {"id": name, "label": number % 7},
            [("png", (folder / "photos" / name).read_bytes())],
            [{"caption": caption} for caption in captions[number]],
            [0, 1],
        )
        for number, name in enumerate(FILES)
    ]
    dataset_of(tmp_path / "val", records, {"classes": [*NAMES, *(f"{name} small" for name in NAMES)]})
    found = evaluate_saved(SavedModel.find(folder / "export"), [f"data.val={tmp_path / 'val'}"], Ranks())[
        "val"
    ]

    distinct = sorted({caption for own in captions for caption in own})
    images, texts = plainly(distinct)
    is_right = torch.tensor([[caption in own for caption in distinct] for own in captions])
    scores = images @ texts.T
    questions = {
        "image_to_text/r@": (scores, is_right),
        "text_to_image/r@": (scores.T, is_right.T),
        "zero_shot/top": (class_similarities(plainly), torch.eye(7, dtype=bool)[torch.arange(12) % 7]),
    }
    for name, (scores, is_right) in questions.items():
        for k in (1, 5):
            hits = is_right.gather(1, scores.topk(k).indices).any(1)
            assert found[f"{name}{k}"] == pytest.approx(100 * hits.double().mean()), (name, k)
    assert found["samples"] == 24 and 0 < found["text_to_image/r@5"] < 100


def test_ranks_are_right_across_blocks_and_ties_and_nans_count_against_the_model(monkeypatch):
    monkeypatch.setattr(metrics, "_QUERIES_AT_ONCE", 2)
    scores = torch.tensor([[3, 2, 1], [1, 2, 3], [1, 1, 1], [torch.nan] * 3, [2, 3, 1]])
    matches = np.array([[0, 0], [1, 0], [1, 1], [2, 1], [3, 2], [4, 2]])
    assert metrics.best_ranks(scores, torch.eye(3), matches).tolist() == [1, 2, 3, 3, 3]
