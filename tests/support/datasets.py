"""Source files for ds-shard's tests, and ways to look at what it makes of them."""

import io
import tarfile
from pathlib import Path

import av
import numpy as np
from PIL import Image
from typer.testing import CliRunner

from data_tools.cli.main import app
from data_tools.reader import Dataset

# What Pillow does to stored pixels for each EXIF orientation, and so the reverse of how a camera stores them.
UNDO = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_90",
    7: "TRANSVERSE",
    8: "ROTATE_270",
}


def shard(*arguments):
    """Run ds-shard in this process, and return what it printed."""
    parallel = arguments[0] in ("pack", "index", "verify") and not any(
        "--workers" in str(one) for one in arguments
    )
    result = CliRunner().invoke(
        app, [*map(str, arguments), *["--workers=1"] * parallel], catch_exceptions=False
    )
    assert result.exit_code == 0, result.output
    return result.stdout


def pack(layout, source, *options, out="out"):
    shard("pack", layout, source, out, *options)
    return Dataset(out)


def write(path, content):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def encoded(image, kind="PNG", orientation=None, **options):
    exif, file = Image.Exif(), io.BytesIO()
    if orientation:
        exif[0x0112] = orientation
        options["exif"] = exif
    image.save(file, kind, **options)
    return file.getvalue()


def as_stored(upright, orientation):
    return upright.transpose(Image.Transpose[UNDO[orientation]]) if orientation in UNDO else upright


def video(frames=24, container="mp4", codec="libx264", rotation=0, **options):
    """A bar that moves on with each frame. H.264 gets reordered frames and several keyframes."""
    file = io.BytesIO()
    with av.open(file, "w", format=container, options=options) as out:
        tuning = (
            {"g": "10", "bf": "2", "b_strategy": "0", "sc_threshold": "0"}
            if codec == "libx264"
            else {"g": "10"}
        )
        stream = out.add_stream(codec, rate=25, options=tuning)
        stream.width, stream.height, stream.pix_fmt = 64, 48, "yuv420p"
        if rotation:
            stream.set_display_rotation(rotation)
        for at in range(frames):
            pixels = np.full((48, 64, 3), 40, np.uint8)
            pixels[:24, 2 * at : 2 * at + 8] = 255
            out.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        out.mux(stream.encode(None))
    return file.getvalue()


def tar_of(path, members, kind=tarfile.GNU_FORMAT, mode="w"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode, format=kind) as tar:
        for name, content in members.items() if isinstance(members, dict) else members:
            payload = content if isinstance(content, bytes) else content.encode()
            info = tarfile.TarInfo(name)
            info.size, info.mtime = len(payload), 1.5 if kind == tarfile.PAX_FORMAT else 1
            tar.addfile(info, io.BytesIO(payload))
    return Path(path)


def by_id(dataset, *names):
    """Each sample's values of these fields, or with none, the bytes of its frames."""
    if not names:
        return {sample.fields["id"]: sample.read(sample.frames) for sample in dataset}
    values = {sample.fields["id"]: tuple(sample.fields.get(name) for name in names) for sample in dataset}
    return {name: value[0] if len(names) == 1 else value for name, value in values.items()}


def files_in(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()
    }
