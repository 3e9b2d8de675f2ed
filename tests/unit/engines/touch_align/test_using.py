"""Retrieval, probes and predictions."""

from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import ds_train
from data_tools.errors import UserError
from data_tools.media.videos import Video
from data_tools.reader import Dataset
from ds_train.distributed.ranks import Ranks
from ds_train.engines.touch_align import probe
from ds_train.engines.touch_align.config import Probe
from ds_train.engines.touch_align.metrics import recalls
from ds_train.engines.touch_align.previews import reconstruction_images
from ds_train.training.evaluation import DatasetPass
from tests.support.datasets import pack, video, write
from tests.support.engines import batch_of, export_of, lively_model
from tests.support.helpers import dataset_of, picture, record


def test_retrieval_is_among_a_fixed_number_of_other_keys():
    vectors = np.random.default_rng(0).normal(size=(2, 3000, 16))
    queries, targets = vectors / np.linalg.norm(vectors, axis=2, keepdims=True)
    keys = [at % 500 for at in range(3000)]
    assert recalls(targets, targets, keys, 100) == {"r@1": 100, "r@5": 100, "r@10": 100, "among": 100}
    assert recalls(queries, targets, keys, 100) == pytest.approx(
        {"r@1": 1, "r@5": 5, "r@10": 10, "among": 100}, abs=1.5
    )
    assert recalls(queries, np.ones_like(targets), keys, 100)["r@10"] == 0
    assert recalls(queries[:7], targets[:7], keys[:7], 100)["among"] == 7


@dataclass
class Features:
    """An evaluation whose features are given, and which notes each pass."""

    name: str
    sets: dict
    passes: list = field(default_factory=list)

    @property
    def dataset(self):
        manifest = SimpleNamespace(
            fields=["label"], fingerprint=self.name, attributes=self.sets.get(f"{self.name} has", {})
        )
        rows = range(len(self.sets[self.name][1]))
        return type(
            "Rows",
            (),
            {
                "path": self.name,
                "manifest": manifest,
                "groups": {"stills": rows},
                "__len__": rows.__len__,
                "is_tagged": False,
            },
        )()

    def over(self, path):
        return Features(path.name, self.sets, self.passes)

    def map(self, function, rows, context):
        self.passes.append((self.name, list(rows), context.epoch))
        features, labels = self.sets[self.name]
        return [
            (rows, function({"x": features[list(rows)], "fields": [{"label": labels[at]} for at in rows]}))
        ]


def run_probe(sets, **settings):
    test, config = Features("test", sets), Probe(train="train", lr=0.02, epochs=12, **settings).resolved()
    return probe.run_probe(config, lambda batch: batch["x"], test), test.passes


def blobs(seed, labels=(3, 7, 9, -1)):
    rng = np.random.default_rng(seed)
    chosen = rng.integers(len(labels), size=200)
    return (4 * np.eye(8)[chosen] + rng.normal(size=(200, 8))).astype(np.float32), [
        labels[at] for at in chosen
    ]


def test_the_probes_epoch_does_not_depend_on_its_test_data():
    sets = {"train": blobs(0), "val": blobs(1, (7, 3, 9, -1)), "test": blobs(2)}
    misled, passes = run_probe(sets, val="val")
    agreeing, _ = run_probe(sets | {"test": blobs(2, (7, 3, 9, -1))}, val="val")
    assert [misled[key] for key in ("probe/epoch", "probe/val_accuracy")] == [
        agreeing[key] for key in ("probe/epoch", "probe/val_accuracy")
    ]
    assert misled["probe/accuracy"] > 0.9 > 0.5 > agreeing["probe/accuracy"]
    assert [name for name, *_ in passes] == ["train", "val", "test"]
    with pytest.raises(UserError, match=r"test data, so it cannot be probe\.train or probe\.val"):
        run_probe(sets, val="test")


def test_a_probe_matches_classes_by_name():
    sets = {"train": blobs(0, (0, 1, 2)), "test": blobs(1, (2, 0, 1))}
    names = {
        "train has": {"classes": ["fur", "tin", "wood"]},
        "test has": {"classes": ["tin", "wood", "fur"]},
    }
    assert run_probe(sets | names)[0]["probe/accuracy"] > 0.9 > 0.1 > run_probe(sets)[0]["probe/accuracy"]


def test_the_best_epochs_weights_are_scored(monkeypatch):
    scores, train_epoch = iter([0.2, 0.9, *[0.3] * 10]), probe.Classifier.train_epoch
    monkeypatch.setattr(
        probe.Classifier,
        "accuracy",
        lambda self, data, weights=None: next(scores) if weights is None else float(weights[1][0]),
    )
    monkeypatch.setattr(
        probe.Classifier,
        "train_epoch",
        lambda self, data, epoch: train_epoch(self, data, epoch) or self._weights[1].data.fill_(epoch + 1),
    )
    assert run_probe({"train": blobs(0), "test": blobs(1)})[0] == {
        "probe/accuracy": 2,
        "probe/val_accuracy": 0.9,
        "probe/epoch": 2,
    }


def test_a_probe_holds_out_training_data_and_augments_each_epoch_afresh():
    metrics, passes = run_probe({"train": blobs(0), "test": blobs(1)}, task="tag-hardness")
    assert metrics["probe/accuracy"] > 0.9
    (_, trained, _), (_, held, _), *rest, _ = passes
    assert len(held) == 20 and sorted(trained + held) == list(range(200))
    assert [(rows, epoch) for _, rows, epoch in rest] == [(trained, epoch) for epoch in range(1, 12)]


@torch.no_grad()
def test_probe_features_join_fingers_or_average_patches(make_engine, tmp_path):
    engine = make_engine()
    model, grasps = lively_model(engine), [record(at, frames=2, fingers=2) for at in range(3)]
    batch = batch_of(engine, dataset_of(tmp_path / "feel", grasps).path, range(3), False, kind=probe.KIND)
    patches, sensors = engine.touch_patches(batch), torch.ones(6, dtype=torch.long)
    assert patches.shape[:3] == (6, 9, 1)
    for pooling, each in (
        ("class", model.touch(patches, sensors)),
        ("patches", model.touch(patches, sensors, every_token=True)[:, 6:].mean(1)),
    ):
        np.testing.assert_array_equal(
            engine.features(model, "DIGIT", pooling, batch), torch.hstack([each[:3], each[3:]])
        )


def test_evaluation_reports_every_metric_and_a_preview(make_engine, touches):
    engine = make_engine(
        f"probe.train={touches / 'train'}", "probe.epochs=2", "probe.augment=light", "eval.previews=3"
    )
    evaluation = DatasetPass(
        engine, lively_model(engine), Dataset(touches / "val"), Ranks(), lambda bad: None
    )
    metrics = evaluation.metrics()
    terms = ("touch_vision", "text_vision", "touch_text", "mae_stills", "mae_clips", "next_frame", "matching")
    assert {f"loss/{term}" for term in terms} | {"matching_accuracy", "probe/accuracy"} < metrics.keys()
    assert metrics["touch_to_vision/among"] == metrics["touch_to_text/among"] == 3
    assert evaluation.metrics() == metrics and evaluation.preview().shape[0] == 5 * 100 + 4

    batch = batch_of(engine, touches / "val", range(2), False, kind="clips")
    with torch.no_grad():
        np.testing.assert_array_equal(
            reconstruction_images(evaluation.model, engine.touch_patches(batch), batch)["next frame"],
            batch["touch"][:, 3],
        )


def test_predict_embeds_known_and_unseen_sensors(make_engine, touches, tmp_path, caplog):
    loaded, val = ds_train.load(export_of(make_engine(), tmp_path / "export")), touches / "val"
    for name, sensor in (("own", None), ("unseen", "Our Gel"), ("universal", "-1")):
        assert loaded.predict(data=val, out=tmp_path / f"{name}.npz", sensor=sensor)[0]["samples"] == 63
    own, unseen, universal = (np.load(tmp_path / f"{name}.npz") for name in ("own", "unseen", "universal"))
    assert list(own["kinds"]) == ["still"] * 45 + ["clip"] * 18 and "our-gel: unseen" in caplog.text
    assert list(own["sensors"]) == [name.split("/")[1] for name in own["ids"]] and set(unseen["sensors"]) == {
        "universal"
    }
    assert np.array_equal(unseen["embeddings"], universal["embeddings"])
    assert not np.allclose(own["embeddings"], unseen["embeddings"], atol=1e-3)
    np.testing.assert_allclose(np.linalg.norm(own["embeddings"], axis=1), 1, rtol=1e-6)
    with pytest.raises(UserError, match="already exists"):
        loaded.predict(data=val, out=tmp_path / "own.npz")


def test_predict_ranks_captions_for_any_dataset_of_pictures(make_engine, touches, tmp_path):
    engine = make_engine()
    loaded = ds_train.load(export_of(engine, tmp_path / "export"))
    write(tmp_path / "files" / "press.png", picture(0, kind="PNG"))
    plain = pack("imagefolder", tmp_path / "files", out=tmp_path / "plain").path
    texts = ["fine rings", "a large disc", "pits"]
    file = write(tmp_path / "captions.txt", "\ufeff" + "\r\n\r\n".join(texts))
    _, row = loaded.predict(data=plain, captions=file, top=2, out=tmp_path / "e.npz")
    embeddings = engine.captions.embeddings(list(map(engine.captions.encode, texts)), torch.device("cpu"))
    order = np.argsort(-embeddings.numpy() @ np.load(tmp_path / "e.npz")["embeddings"][0])
    assert [one["caption"] for one in row["captions"]] == [texts[at] for at in order[:2]] and row[
        "id"
    ] == "press.png"
    assert len(loaded.predict(data=touches / "val")[0]["captions"]) == 3
    with pytest.raises(UserError, match="has no captions to choose from"):
        loaded.predict(data=plain)


def test_plain_pictures_and_videos_are_embedded_as_packed_ones_are(make_engine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    loaded = ds_train.load(export_of(make_engine(), tmp_path / "export"))
    content = write("in/press.MP4", video(7)).read_bytes()
    for at, pixels in enumerate(Video(content).frames(range(3, 7))):
        Image.fromarray(pixels).save(write(f"in/frames/{8 + at}.png", ""))
    table = write("lab.csv", "touch,sensor,item\nin/frames,gel-a,mug\n")
    sensor = next(iter(loaded._engine.sensors.rows))
    loaded.predict(data=pack("touch", table).path, sensor=sensor, out="packed.npz")
    captions = write("captions.txt", "fine rings\npits")
    _, *rows = loaded.predict(touch="in", sensor=sensor, out="plain.npz", captions=captions)
    stills = [f"in/frames/{at}.png" for at in (8, 9, 10, 11)]
    clips = [f"in/press.MP4#{at}" for at in (0, 3, 6)]
    assert [row["id"] for row in rows] == [str(tmp_path / name) for name in stills + clips]
    assert [row["kind"] for row in rows] == ["still"] * 4 + ["clip"] * 3 and rows[0]["sensor"] == sensor
    packed, plain = np.load("packed.npz")["features"], np.load("plain.npz")["features"]
    np.testing.assert_allclose(plain[[0, 1, 2, 3, 5]], packed, atol=1e-5)
    np.testing.assert_allclose(plain[6], plain[3], atol=1e-5)  # One frame, three times.
    assert loaded.predict(touch=stills[0], captions=captions)[0]["sensor"] == "universal"
    write("in/cut.png", picture(0, kind="PNG")[:90])
    for options, message in [({"captions": captions}, r"in/cut\.png: "), ({}, "pass captions=FILE")]:
        with pytest.raises(UserError, match=message):
            loaded.predict(touch="in", **options)
