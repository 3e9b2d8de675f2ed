"""The touch-align learning targets, on two ranks, as a user runs them."""

import json
import math

import numpy as np
import pytest

from data_tools.reader import Dataset
from tests.support.datasets import write
from tests.support.helpers import at_most, command, curve, rows_of

pytestmark = pytest.mark.full


def run(*arguments):
    return command("ds-train", *arguments, timeout=3600).stdout


def train(recipe, folder, *settings):
    run("train", f"touch-align/{recipe}", f"run.dir={folder}", *settings, "--ranks", at_most(2))


def test_generated_presses_are_learnt(tmp_path):
    command("ds-shard", "generate", "touch-align", tmp_path)
    command(
        "ds-shard", "generate", "touch-align", tmp_path / "probe", "--seed", 1, "--train", 2048, "--val", 256
    )
    train("tiny", tmp_path / "trained", f"data.train={tmp_path / 'train'}")
    # The first step of a warm-up from zero changes nothing, so this saves first weights.
    train("tiny", tmp_path / "untrained", f"data.train={tmp_path / 'train'}", "run.stop_after=1")
    settings = [
        f"data.val={tmp_path / 'val'}",
        *(f"probe.{split}={tmp_path / 'probe' / split}" for split in ("train", "val")),
    ]
    trained, untrained = (
        json.loads(run("eval", tmp_path / name, *settings))["val"] for name in ("trained", "untrained")
    )
    print(trained, untrained, sep="\n")
    for target in ("vision", "text"):
        assert trained[f"touch_to_{target}/among"] == 100 and trained[f"touch_to_{target}/r@1"] >= 10
    assert trained["matching_accuracy"] > 0.8
    assert trained["probe/accuracy"] > untrained["probe/accuracy"]


def test_real_touches_pack_train_and_embed(shared, tmp_path):
    real = shared / "data" / "touch"
    labels = json.loads((real / "octopi" / "labels.json").read_text())
    for at, label in enumerate(labels.values()):
        write(tmp_path / "text" / f"octopi_{at}.txt", f"{label['name']}: {label['descriptions'][0]}")
    frames = {
        at: sorted(real.glob(f"octopi/processed/physiclear_{name}_0/*.jpg")) for at, name in enumerate(labels)
    }
    indexes = {
        "contact_text_octopi.csv": (
            real / "octopi",
            [f"{path.relative_to(real / 'octopi')},{at}" for at, paths in frames.items() for path in paths],
        ),
        "contact_visgel.csv": (
            real / "visgel",
            [
                path.relative_to(real / "visgel/images/touch")
                for path in real.glob("visgel/images/touch/*/*.jpg")
            ],
        ),
        "lab.csv": (
            real,
            [
                "touch,sensor,item",
                *(f"digit/{path.name},DIGIT,ball" for path in real.glob("digit/*.png")),
                *(f"gelsight/{path.name},GelSight,{path.stem}" for path in real.glob("gelsight/*.jpg")),
                "gelsight-mini-markers/mini_example.avi,Mini with markers,pen",
            ],
        ),
    }
    packed = [tmp_path / name.removesuffix(".csv") for name in indexes]
    for (name, (root, rows)), out in zip(indexes.items(), packed, strict=True):
        command(
            "ds-shard",
            "pack",
            "touch",
            write(tmp_path / name, "\n".join(map(str, rows))),
            out,
            "--root",
            root,
            "--resize",
            96,
        )
    groups = [Dataset(out).manifest.groups for out in packed]
    assert groups == [
        {"clips": 108, "stills": 144},
        {"clips": 58, "stills": 64},
        {"clips": 216, "stills": 240},
    ]

    settings = [
        f"data.train=[{', '.join(map(str, packed))}]",
        "data.train.contact_text_octopi.repeat=3",
        "train.global_batch=32",
        "train.micro_batch=16",
    ]
    train("tiny-stage1", tmp_path / "stage1", *settings, "train.steps=100")
    train("tiny", tmp_path / "stage2", *settings, "train.steps=400", f"init.weights={tmp_path / 'stage1'}")
    for stage, term in (("stage1", "mae_stills"), ("stage2", "touch_text")):
        losses = curve(tmp_path / stage, f"loss/{term}")
        assert np.mean(losses[-10:]) < 0.7 * np.mean(losses[:10])

    run("predict", tmp_path / "stage2", f"data={packed[2]}", f"out={tmp_path / 'lab.npz'}")
    embedded = np.load(tmp_path / "lab.npz")
    assert np.isfinite(embedded["embeddings"]).all() and set(embedded["sensors"]) == {
        "digit",
        "gelsight",
        "mini-with-markers",
    }
    rows = list(map(json.loads, run("predict", tmp_path / "stage2", f"data={packed[0]}").splitlines()))
    names = {f"physiclear_{name}_0": label["name"] for name, label in labels.items()}
    named = np.mean(
        [row["captions"][0]["caption"].startswith(names[row["id"].split("/")[1]]) for row in rows]
    )
    print(f"{named:.1%} of Octopi's training samples are nearest to their own caption")
    assert named > 3 / len(labels)


def test_vit_l14_takes_a_step_in_each_stream(shared, tmp_path):
    """With random weights, which need no download."""
    frames = sorted((shared / "data" / "touch" / "visgel" / "images" / "touch").glob("*/*.jpg"))
    presses = [("a", "digit", frames[:4]), ("a", "duragel", frames[4:8]), ("b", "digit", frames[-5:])]
    rows = [
        {"item": item, "sensor": sensor, "touch": list(map(str, paths)), "caption": f"{item} by {sensor}"}
        | {"photo": [str(path).replace("images/touch", "images/vision") for path in paths]}
        for item, sensor, paths in presses
    ]
    command(
        "ds-shard",
        "pack",
        "touch",
        write(tmp_path / "t.jsonl", "\n".join(map(json.dumps, rows))),
        tmp_path / "data",
    )
    settings = [
        "train.epochs=1",
        "train.global_batch=4",
        "train.micro_batch=2",
        "optim.warmup=0",
        "log.every=1",
    ]
    settings += ["precision=fp32", "deepspeed=zero3", "data.workers=0", "checkpoint.background=false"]
    train("vit-l14", tmp_path / "run", *settings, "model.clip=null", f"data.train={tmp_path / 'data'}")
    rows = rows_of(tmp_path / "run")
    assert {row["stream"] for row in rows} == {"stills", "clips", "still-triplets", "clip-triplets"}
    assert all(0 < row["grad_norm"] < math.inf and "skipped" not in row for row in rows)
