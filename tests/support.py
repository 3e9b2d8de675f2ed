"""Helpers that several test modules share."""

import io
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from data_tools.reader import Dataset
from data_tools.record import Record, Source
from data_tools.writer import PackOptions, write_dataset
from ds_train.runtime.launch import free_port

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
BIN = Path(sys.executable).parent

# Shrinks video-text/tiny further. A 32-pixel frame is still larger than a window, so windows shift.
SMALL = [
    "inputs.size=32",
    "inputs.frames=2",
    "model.text.width=32",
    "model.text.heads=2",
    "log.tensorboard=false",
]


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


def launcher_options(ranks):
    return ["--num_gpus", str(ranks), "--master_port", str(free_port())]


def launch(ranks, *arguments, **options):
    return command("deepspeed", *launcher_options(ranks), "--module", *arguments, cwd=ROOT, **options)


def rows_of(run, having="loss"):
    rows = map(json.loads, (Path(run) / "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if having in row]


def curve(run, key="loss"):
    return [row[key] for row in rows_of(run, key)]


def picture(seed, size=(40, 32), kind="JPEG"):
    blotches = np.random.default_rng(seed).integers(0, 256, (4, 5, 3), np.uint8)
    encoded = io.BytesIO()
    Image.fromarray(blotches).resize(size, Image.Resampling.BICUBIC).save(encoded, kind)
    return encoded.getvalue()


def record(number, frames=1, **annotation):
    pictures = [("jpg", picture((number, frame))) for frame in range(frames)]
    return Record({"id": f"id{number}"}, pictures, [annotation or {"caption": f"picture {number}"}], [0])


def dataset_of(folder, records, attributes=None, **options):
    folder.mkdir()
    source = Source(
        len(records), ((at, 1) for at in range(len(records))), records.__getitem__, attributes or {}
    )
    write_dataset(source, folder, PackOptions(**options))
    return Dataset(folder)
