"""Every real dataset that the layouts cover packs or indexes, verifies, and previews."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
from pycocotools.coco import COCO

from data_tools.media import rle
from data_tools.reader import Dataset
from tests.support.datasets import by_id, pack, shard, write


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def check(folder, samples):
    assert json.loads(shard("info", folder, "--json", "--sample=20"))["samples"] == samples
    assert "and decode" in shard("verify", folder, "--decode")
    shard("preview", folder, "page.html", "--samples=3", "--overwrite")
    page = Path("page.html").read_text()
    assert page.count("<article>") == min(3, samples) and 'class="error"' not in page


@pytest.mark.parametrize(
    ("command", "source", "options", "samples"),
    [
        ("pack tsv", "msrvtt-tsv", "", 10),
        ("pack tsv", "cc3m-tsv", "", 50),
        ("pack tsv", "image-tsv/train.yaml", "", 3),
        ("pack imagefolder", "imagenet-sample", "", {"train": 40, "val": 10, "unusual": 10}),
        ("pack imagefolder", "msrvtt-videos", "", 4),
        ("pack imagefolder", "touch/octopi/dataset", "--frames=2", 24),
        ("pack imagefolder", "touch/octopi/processed", "", 144),
        ("pack imagefolder", "touch/visgel/images", "", 128),
        ("pack imagefolder", "touch/digit", "", 14),
        ("pack imagefolder", "touch/gelsight", "", 7),
        ("pack imagefolder", "touch/gelsight-mini-markers", "", 1),
        ("pack imagefolder", "buildings/spacenet", "--no-metadata", 2),
        ("pack coco", "coco", "--split=train2017 --all-captions", 185),
        ("pack coco", "coco/annotations/captions_val2017.json", "--resize=128", 16),
        ("pack coco", "buildings/crowdai", "", 2),
        ("pack coco", "buildings/spacenet/coco_sample_2.json", "", 1),
        ("index", "foreign-shards/clip-retrieval/image{1..4}.tar", "", 11),
        ("index", "foreign-shards/webdataset/mpdata.tar", "", 100),
        ("index", "foreign-shards/webdataset/compressed.tar", "", 3),
        ("pack webdataset", "foreign-shards/webdataset/sample.tgz", "", 90),
        ("pack webdataset", "foreign-shards/dalle2-pytorch", "", 14),
    ],
)
def test_real_data(shared, command, source, options, samples):
    shard(*command.split(), shared / "data" / source, "out", *options.split())
    for split, count in (samples if isinstance(samples, dict) else {"": samples}).items():
        check(Path("out", split), count)


def test_cifar(shared):
    with tarfile.open(shared / "data" / "image-classes" / "cifar10-subset.tar.gz") as archive:
        archive.extractall("in", filter="data")
    shard("pack", "imagefolder", next(Path("in").rglob("train")).parent, "out")
    check("out/train", 3500)
    assert np.bincount(list(by_id(Dataset("out/val"), "label").values())).tolist() == [50] * 10


@pytest.mark.parametrize(
    ("folder", "pattern", "masks", "samples"),
    [
        ("video-masks", "**/JPEGImages/**/00000.jpg", ("JPEGImages", "Annotations"), 6),
        ("buildings/orthophotos", "images/*/*.tif", ("/images/", "/polygon_masks/"), 6),
    ],
)
def test_real_masks_pack_from_a_table(shared, folder, pattern, masks, samples):
    rows = []
    for path in (shared / "data" / folder).glob(pattern):
        media = path.parent if path.suffix == ".jpg" else path
        twin = Path(str(media).replace(*masks))
        rows.append(f"{media};{twin if twin.exists() else next(twin.parent.glob(f'{twin.stem}.*'))}\n")
    dataset = pack("table", write("t.csv", "".join(rows)), "--columns=media,mask")
    assert all(len(sample.masks) == sample.frame_count for sample in dataset)
    check("out", samples)


def test_coco_instances_are_those_that_pycocotools_reads(shared):
    path = shared / "data" / "coco" / "annotations" / "instances_train2017.json"
    theirs, ours = COCO(path), by_id(pack("coco", path), "instances")
    assert sum(map(len, ours.values())) == len(theirs.anns) == 411 and len(ours) == 37
    for image, instances in ours.items():
        for instance in instances:
            expected = theirs.anns[instance["id"]]
            assert expected["image_id"] == int(image)
            assert all(
                instance[name] == expected[name] for name in ("segmentation", "bbox", "area", "iscrowd")
            )
            assert instance["category"] == theirs.cats[expected["category_id"]]["name"]
            if instance["iscrowd"]:
                assert np.array_equal(rle.decode(instance["segmentation"]), theirs.annToMask(expected))
