"""Real data that the `datasets` library has saved packs to the same samples as its original files."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest

from data_tools.reader import Dataset
from tests.support.datasets import pack, shard, write

pytestmark = pytest.mark.full


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    return pytest.importorskip("datasets", minversion="4")


def content(dataset, *names):
    """Each sample's picture, byte for byte, with these fields. The classes come first."""
    samples = [
        (sample.read(sample.frames), json.dumps([sample.fields.get(name) for name in names], sort_keys=True))
        for sample in dataset
    ]
    return [dataset.manifest.attributes["classes"], *sorted(samples)]


def save_with_pictures(table, path):
    """Write Parquet with the pictures inside, as `push_to_hub` does."""
    from datasets.table import embed_table_storage

    table.with_format("arrow").map(embed_table_storage, batched=True).to_parquet(write(path, ""))


def test_cifar(datasets, shared):
    with tarfile.open(shared / "data/image-classes/cifar10-subset.tar.gz") as tar:
        tar.extractall("files", filter="data")
    top = next(Path("files").rglob("train")).parent
    shard("pack", "imagefolder", top, "original")

    loaded = datasets.load_dataset("imagefolder", data_dir=str(top))
    loaded.save_to_disk("arrow")
    for split, table in loaded.items():
        save_with_pictures(table, f"parquet/data/{split}-00000-of-00001.parquet")
        # An image folder without class folders, whose metadata has the labels.
        names = table.features["label"].names
        rows = []
        for number, row in enumerate(table.cast_column("image", datasets.Image(decode=False))):
            write(f"folder/{split}/{number}.jpg", Path(row["image"]["path"]).read_bytes())
            rows.append({"file_name": f"{number}.jpg", "label": names[row["label"]]})
        datasets.Dataset.from_list(rows).to_csv(f"folder/{split}/metadata.csv")

    for layout, form in (("table", "parquet"), ("table", "arrow"), ("imagefolder", "folder")):
        shard("pack", layout, form, f"from-{form}")
        for split, original, count in (("train", "train", 3500), ("validation", "val", 500)):
            packed = Dataset(f"from-{form}/{split}")
            assert len(packed) == count
            assert content(packed, "label", "class") == content(
                Dataset(f"original/{original}"), "label", "class"
            )


def test_coco(datasets, shared):
    top = shared / "data/coco"
    original = pack("coco", top, "--split=train2017", "--all-captions", out="original")
    instances, captions = (
        json.loads((top / f"annotations/{kind}_train2017.json").read_text())
        for kind in ("instances", "captions")
    )
    names = [category["name"] for category in instances["categories"]]
    labels = {category["id"]: label for label, category in enumerate(instances["categories"])}
    rows = [
        {
            "id": image["id"],
            "file_name": image["file_name"],
            "captions": [one["caption"] for one in captions["annotations"] if one["image_id"] == image["id"]],
            "instances": [
                {"id": one["id"], "area": one["area"], "label": labels[one["category_id"]]}
                for one in instances["annotations"]
                if one["image_id"] == image["id"]
            ],
        }
        for image in instances["images"]
    ]
    table = datasets.Dataset.from_list(rows)
    shutil.copytree(top / "train2017", "folder")
    table.to_json("folder/metadata.jsonl", double_precision=15)
    table = table.add_column("image", [f"folder/{name}" for name in table["file_name"]])
    kinds = {**table.features["instances"].feature, "label": datasets.ClassLabel(names=names)}
    table = table.cast_column("image", datasets.Image()).cast_column("instances", datasets.List(kinds))
    save_with_pictures(table, "coco.parquet")

    def samples(dataset):
        return sorted(
            (
                *(sample.fields["id"], sample.fields["caption"], sample.read(sample.frames)),
                [(one["id"], round(one["area"], 6), one["label"]) for one in sample.fields["instances"]],
            )
            for sample in dataset
        )

    from_parquet = pack("table", "coco.parquet", out="parquet")
    assert len(original) == 185 and from_parquet.manifest.attributes == original.manifest.attributes
    assert samples(from_parquet) == samples(pack("imagefolder", "folder")) == samples(original)
