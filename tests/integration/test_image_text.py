"""The image-text task on real ranks, and with the real SigLIP."""

import json
import tarfile

import pytest
import torch
import transformers
from PIL import Image

import ds_train
from data_tools.reader import Dataset
from ds_train.checkpoint.export import ExportOptions, export
from ds_train.checkpoint.saved import SavedModel
from ds_train.modeling.first_weights import first_model
from ds_train.modeling.hub import pretrained_weights, processor_files
from ds_train.testing import check_task
from tests.support.dual_encoders import assert_same_gradients, step_loss
from tests.support.engines import engine_of
from tests.support.helpers import SMALL_DUAL, command, picture, rows_of
from tests.support.many_runs import LAYOUTS, TWENTY_STEPS, Resuming, TaskRuns, train_layouts

pytestmark = pytest.mark.full

SIGLIP = "google/siglip-base-patch16-224"


@pytest.fixture(scope="module")
def runs(data_of, tmp_path_factory):
    settings = [*SMALL_DUAL, *TWENTY_STEPS, *data_of("image-text"), "objective.loss=sigmoid"]
    return TaskRuns("image-text/tiny", settings, tmp_path_factory.mktemp("image-text")).with_reference()


def test_the_export_opens_with_from_pretrained(runs, tmp_path):
    export(SavedModel.find(runs.reference), tmp_path / "export", ExportOptions())
    (tmp_path / "photo.jpg").write_bytes(picture(0))
    (ours,) = ds_train.load(runs.reference).predict(image=tmp_path / "photo.jpg", text="a large red disc")

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    images = transformers.AutoImageProcessor.from_pretrained(tmp_path / "export")
    theirs = transformers.AutoModel.from_pretrained(tmp_path / "export")(
        **tokenizer("a large red disc", padding="max_length", max_length=16, return_tensors="pt"),
        **images(Image.open(tmp_path / "photo.jpg"), return_tensors="pt"),
    )
    assert ours["similarity"] == pytest.approx(
        (theirs.image_embeds * theirs.text_embeds).sum().item(), abs=1e-4
    )


@pytest.mark.parametrize(("ranks", "layouts"), LAYOUTS)
def test_every_layout_gives_the_same_curve_and_metrics(runs, tmp_path, ranks, layouts):
    (expected,) = rows_of(runs.reference, "eval/val/loss")
    for run in train_layouts(runs.recipe, tmp_path, ranks, layouts):
        runs.check(run)
        (found,) = rows_of(run, "eval/val/loss")
        for key in ("image_to_text/r@5", "text_to_image/r@5", "zero_shot/top5"):
            assert found[f"eval/val/{key}"] == expected[f"eval/val/{key}"]


class TestResuming(Resuming):
    pass


@pytest.mark.parametrize(
    "keys", [[], ["objective.loss=softmax", "lock=image", "lora.rank=2", "lora.dropout=0.1"]]
)
def test_it_trains_as_a_plain_loop_does_on_one_large_batch(runs, keys):
    check_task("image-text/tiny", *runs.settings, *keys, steps=6)


def test_the_real_siglip_has_transformers_loss_and_gradients(shared, tmp_path):
    command("ds-shard", "pack", "coco", shared / "data/coco", tmp_path / "coco", "--split=val2017")
    engine = engine_of("image-text/finetune", [], None, tmp_path)
    model = first_model(engine).whole()
    loss = step_loss(engine, model, tmp_path / "coco", [range(3), range(3, 6), range(6, 8)])

    samples = list(Dataset(tmp_path / "coco").samples(range(8)))
    inputs = transformers.AutoProcessor.from_pretrained(SIGLIP)(
        text=[sample.fields["caption"] for sample in samples],
        images=[Image.fromarray(sample.pictures([0])[0]) for sample in samples],
        padding="max_length",
        return_tensors="pt",
    )
    reference = transformers.AutoModel.from_pretrained(SIGLIP)
    expected = reference(**inputs, return_loss=True).loss
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-4)
    print(loss, expected.item(), assert_same_gradients(model.model, reference, 1e-3))


def test_the_real_siglip_classifies_cifar_as_a_plain_script_does(shared, tmp_path):
    with tarfile.open(shared / "data/image-classes/cifar10-subset.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    (val,) = tmp_path.rglob("val")
    command("ds-shard", "pack", "imagefolder", val, tmp_path / "cifar")
    processor_files("model", SIGLIP)
    weights = pretrained_weights("model", SIGLIP)
    command("ds-ckpt", "import", "image-text/finetune", weights, tmp_path / "siglip", "precision=fp32")
    keys = [f"data.val={tmp_path / 'cifar'}", "data.workers=0", "eval.micro_batch=25"]
    found = json.loads(command("ds-train", "eval", tmp_path / "siglip", *keys, timeout=3600).stdout)["cifar"]

    model = transformers.AutoModel.from_pretrained(SIGLIP)
    processor = transformers.AutoProcessor.from_pretrained(SIGLIP)
    folders = sorted(val.iterdir())
    prompts = [f"a photo of a {folder.name}." for folder in folders]
    right = 0
    for label, folder in enumerate(folders):
        images = [Image.open(file) for file in folder.iterdir()]
        inputs = processor(text=prompts, images=images, padding="max_length", return_tensors="pt")
        with torch.no_grad():
            right += (model(**inputs).logits_per_image.argmax(1) == label).sum().item()
    print(found, right)
    assert found["samples"] == 500 and found["zero_shot/top1"] == pytest.approx(right / 5)
    assert right > 250  # The plain script gets 328. Agreeing at chance would prove nothing.
