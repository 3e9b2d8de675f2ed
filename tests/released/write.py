"""How the first release, commit 3c782d1, wrote `files/`. They are never written again by later code.

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/released/write.py

It works in /tmp/example, because recipes store absolute paths.
"""

import gzip
import hashlib
import io
import json
import os
import shutil
import subprocess
import tarfile
from pathlib import Path

HERE = Path(__file__).absolute().parent
SCRATCH = Path("/tmp/example")
RECIPE = {
    "task": "tests.released.task",
    "data": {"train": "packed/train", "val": "packed/val", "workers": 0},
    "train": {"steps": 8, "global_batch": 8, "micro_batch": 2},
    "optim": {"lr": 0.02, "weight_decay": 0.1, "clip": 1.0, "warmup": 2, "min_lr": 0.001},
    "checkpoint": {"keep_lowest": "loss"},
    "eval": {"every": 4},
    "log": {"tensorboard": False},
}
RUNS = {
    "stage0": ["deepspeed=zero0", "--ranks=1"],
    "stage1-bf16": ["deepspeed=zero1", "precision=bf16", "--ranks=2"],
    "stage3": ["deepspeed=zero3", "--ranks=2"],
}
SMALL_IMAGES = [
    "inputs.size=16",
    "inputs.scales=[1,2,3,4]",
    "tokenizer.widths=[8,8,16]",
    "tokenizer.codes=32",
    "model.heads=1",
    "model.depth=3",
    "train.steps=3",
    "train.global_batch=8",
    "train.micro_batch=4",
    "log.tensorboard=false",
]
# With these keys, every built-in recipe builds without a download.
OFFLINE = {
    "masked-image": ["tokenizer.weights=null"],
    "polygon": ["model.encoder.pretrained=null"],
    "touch-align": ["model.clip=null"],
    "video-seg": ["model.text.pretrained=null"],
    "video-text": ["model.text.pretrained=null"],
}
# These name the machine, or are DeepSpeed's own code.
LEFT_OUT = shutil.ignore_patterns(".lock", ".watch", "zero_to_fp32.py")


def digest(data):
    return hashlib.sha256(data).hexdigest()[:16]


def dataset_contents(folder):
    """Each sample's fields, and a digest of each of its pictures or token members."""
    from data_tools.reader import Dataset

    dataset = Dataset(folder)
    samples = []
    for row in range(len(dataset)):
        sample = dataset[row]
        names = sample.frames or ["tokens.u16"]
        samples.append({"fields": sample.fields, "members": [digest(data) for data in sample.read(names)]})
    return {"attributes": dataset.manifest.attributes, "samples": samples}


def array_contents(arrays):
    return {name: f"{one.dtype} {list(one.shape)} {digest(one.tobytes())}" for name, one in arrays.items()}


def run(*words):
    subprocess.run(words, check=True)


def logged(folder, key):
    rows = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [row[key] for row in rows if key in row]


def exported_contents(source):
    from safetensors.numpy import load_file

    run("ds-ckpt", "export", source, "whole.safetensors", "--overwrite")
    return array_contents(load_file("whole.safetensors"))


def write_foreign_tar(path):
    from data_tools.reader import Dataset

    path.parent.mkdir()
    pictures = Dataset("packed/val")
    with tarfile.open(path, "w") as tar:
        for row in range(4):
            (frame,) = pictures[row].frames
            members = {frame.rpartition(".")[2]: pictures[row].read([frame])[0], "txt": b"picture %d" % row}
            for suffix, data in members.items():
                entry = tarfile.TarInfo(f"{row:03d}.{suffix}")
                entry.size = len(data)
                tar.addfile(entry, io.BytesIO(data))


def write_datasets():
    run("ds-shard", "generate", "masked-image", "packed", "--train=24", "--val=6")
    write_foreign_tar(Path("adopted/000.tar"))
    run("ds-shard", "index", "adopted/000.tar", "adopted", "--field", "caption=txt")
    images = ["data.train=packed/train", *SMALL_IMAGES]
    run("ds-train", "train", "masked-image/tiny-tokenizer", *images, "run.dir=tokenizer-run")
    run("ds-ckpt", "export", "tokenizer-run", "tokenizer")
    generator = [*SMALL_IMAGES, "tokenizer.weights=tokenizer"]
    run("ds-train", "cache", "masked-image/tiny", "packed/train", "tokens", *generator, "--crops=2")
    run("ds-train", "train", "masked-image/tiny", *generator, "data.train=tokens", "run.dir=generator")


def write_runs(files):
    """Keep each run as it was at step 4, and record how the release went on from there."""
    Path("toy.yaml").write_text(json.dumps(RECIPE))
    expected = {}
    for name, keys in RUNS.items():
        train = ["ds-train", "train", "toy.yaml", f"run.dir={name}", *keys]
        run(*train, "run.stop_after=4")
        shutil.copytree(name, files / name, ignore=LEFT_OUT)
        weights = exported_contents(name)
        run(*train)
        losses = {key: logged(name, key) for key in ("loss", "eval/val/loss")}
        expected[name] = {"weights": weights, **losses}
    return expected


def built_in_shapes():
    from ds_train.commands.plan.workload import open_workload
    from ds_train.modeling.first_weights import model_shapes
    from ds_train.recipe.loading import built_in_recipes, load_recipe

    shapes = {}
    for name in built_in_recipes():
        keys = OFFLINE[name.partition("/")[0]]
        with open_workload(load_recipe(name, keys)) as workload:
            shapes[name] = model_shapes(workload.engine)
    return shapes


def main():
    files = HERE / "files"
    files.mkdir()
    (SCRATCH / "tests/released").mkdir(parents=True)
    shutil.copy(HERE / "task.py", SCRATCH / "tests/released")
    os.chdir(SCRATCH)
    write_datasets()
    runs = write_runs(files)
    run("ds-ckpt", "export", "stage3/checkpoints/step-00000008", "export")
    for name in ("packed", "adopted", "tokens", "tokenizer", "export"):
        shutil.copytree(name, files / name)
    expected = {
        "datasets": {name: dataset_contents(name) for name in ("packed/train", "adopted", "tokens")},
        "exports": {name: exported_contents(name) for name in ("export", "tokenizer")},
        "runs": runs,
        "losses on tokens": logged("generator", "loss"),
    }
    (files / "expected.json").write_text(json.dumps(expected) + "\n")
    (files / "shapes.json.gz").write_bytes(gzip.compress(json.dumps(built_in_shapes()).encode(), mtime=0))


if __name__ == "__main__":
    main()
