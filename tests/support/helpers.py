"""Helpers that several test modules share."""

import io
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

from benchmarks.launcher import at_most, deepspeed_options  # noqa: F401
from data_tools.packing.plan import Arrangement
from data_tools.packing.writer import PackOptions, write_dataset
from data_tools.reader import Dataset
from data_tools.shards.record import Entry, Record, Source
from ds_train.checkpoint.saved import SavedModel
from ds_train.checkpoint.zero.reader import ZeroCheckpoint

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared"
DEVICE = torch.device("cuda" if torch.cuda.device_count() else "cpu")
BIN = Path(sys.executable).parent

# Shrinks video-text/tiny further. A 32-pixel frame is still larger than a window, so windows shift.
SMALL = [
    "inputs.size=32",
    "inputs.frames=2",
    "model.text.width=32",
    "model.text.heads=2",
    "log.tensorboard=false",
]

# Shrinks masked-image/tiny and its other phases further.
SMALL_IMAGES = [
    "inputs.size=16",
    "inputs.scales=[1,2,3,4]",
    "tokenizer.widths=[8,8,16]",
    "tokenizer.codes=32",
    "model.heads=1",
    "model.depth=3",
    "log.tensorboard=false",
]

# Shrinks touch-align/tiny further.
SMALL_TOUCH = [
    "model.vision={width: 18, layers: 2, heads: 2, size: 24, patch: 8}",
    "model.text={width: 16, layers: 1, heads: 2, vocabulary: 40}",
    "model.decoder={width: 12, layers: 1, heads: 2}",
    "model.embedding=13",
    "model.lora_rank=3",
    "log.tensorboard=false",
]

# Shrinks video-seg/tiny further, and turns its dropout on.
SMALL_SEG = [
    "inputs.short_side=42",
    "model.width=32",
    "model.heads=2",
    "model.mlp=24",
    "model.queries=3",
    "model.dropout=0.1",
    "model.video.drop_path=0.1",
    "model.text={pretrained: null, width: 16, layers: 1, heads: 2, vocabulary: 40}",
    "log.tensorboard=false",
]

# Shrinks polygon/tiny further, with dropout, all augmentation and the published loss.
SMALL_POLYGON = [
    "model.encoder={pretrained: null, width: 18, layers: 1, heads: 2, patch: 8}",
    "model.width=12",
    "model.layers=2",
    "model.mlp=10",
    "model.slots=14",
    "model.dropout=0.1",
    "inputs={size: 32, rotate: 0.8, recolour: true, order: given}",
    "objective.spread=0",
    "log.tensorboard=false",
]

# Shrinks chat/tiny further.
SMALL_CHAT = [
    "size={width: 16, layers: 2, heads: 2}",
    "generation.max_tokens=6",
    "eval.previews=2",
    "log.tensorboard=false",
]

# Shrinks image-text/tiny further.
SMALL_DUAL = ["size={width: 18, layers: 2, heads: 2, image: 16, vocabulary: 40}", "log.tensorboard=false"]

SMALL_OF = {
    "chat": SMALL_CHAT,
    "image-text": SMALL_DUAL,
    "masked-image": SMALL_IMAGES,
    "polygon": SMALL_POLYGON,
    "touch-align": SMALL_TOUCH,
    "video-seg": SMALL_SEG,
    "video-text": SMALL,
}
# The fixture that has each task's data.
GENERATED = dict(
    zip(SMALL_OF, ("chats", "captioned", "shapes", "tiles", "touches", "referred", "clips"), strict=True)
)


def command(name, *arguments, check=True, timeout=900, **options):
    """Run an installed command in its own process group, which is ended if it overstays."""
    with subprocess.Popen(
        [BIN / name, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        **options,
    ) as process:
        try:
            stdout, stderr = process.communicate(timeout=timeout)
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    assert not check or process.returncode == 0, stdout[-1000:] + stderr[-6000:]
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def need_ranks(ranks):
    if 0 < torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs, or none: set CUDA_VISIBLE_DEVICES= to use CPU ranks")


def launcher_options(ranks):
    need_ranks(ranks)
    return deepspeed_options(ranks)


def launch(ranks, *arguments, **options):
    return command("deepspeed", *launcher_options(ranks), "--module", *arguments, cwd=ROOT, **options)


def rows_of(run, having="loss"):
    rows = map(json.loads, (Path(run) / "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if having in row]


def curve(run, key="loss"):
    """Every logged value of a key. There must be some, or two runs would agree on a misspelt key."""
    values = [row[key] for row in rows_of(run, key)]
    assert values, f"{run} logged no {key!r}"
    return values


def picture(seed, size=(40, 32), kind="JPEG"):
    blotches = np.random.default_rng(seed).integers(0, 256, (4, 5, 3), np.uint8)
    encoded = io.BytesIO()
    Image.fromarray(blotches).resize(size, Image.Resampling.BICUBIC).save(encoded, kind)
    return encoded.getvalue()


def record(number, frames=1, **annotation):
    pictures = [("jpg", picture((number, frame))) for frame in range(frames)]
    return Record({"id": f"id{number}"}, pictures, [annotation or {"caption": f"picture {number}"}], [0])


def dataset_of(folder, records, attributes=None, **options):
    entries = [Entry(str(at), f"record {at}", at, 1) for at in range(len(records))]
    source = Source(lambda _: entries, records.__getitem__, attributes or {})
    write_dataset(source, folder, PackOptions(arrangement=Arrangement(shuffle=False), **options))
    return Dataset(folder)


def tensors(checkpoint):
    """Weights, buffers, Adam's moments and its step counts."""
    saved = ZeroCheckpoint(SavedModel.find(checkpoint).path)
    found = {name: tensor.whole() for name, tensor in saved.weights.items()}
    for name, adam in saved.optimizer.items():
        found |= {f"{name}:{key}": moment.whole() for key, moment in adam.moments.items()}
        found[f"{name}:step"] = adam.step
    return found


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.005)


def flip_byte(path, position):
    """`position` is a share of the file's length, or bytes to find in it."""
    content = bytearray(path.read_bytes())
    content[content.index(position) if isinstance(position, bytes) else int(position * len(content))] ^= 1
    path.write_bytes(content)
