"""Segment a video or pictures, or write a dataset's masks as a benchmark's submission."""

import io
import json
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from fractions import Fraction
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from data_tools.errors import UserError, placed
from data_tools.media import animations, pictures
from data_tools.media.video_files import VideoReader, VideoWriter
from data_tools.packing import media_files
from data_tools.shards.record import DAVIS
from data_tools.util import progress
from data_tools.util.files import plain_name
from ds_train.engines.video_seg.config import Inputs
from ds_train.engines.video_seg.data import resized_frames
from ds_train.engines.video_seg.metrics import annotator_masks, sentence_masks
from ds_train.engines.video_seg.previews import tinted
from ds_train.engines.video_seg.scenes import Scene
from ds_train.engines.video_seg.segmenter import CHUNK, Segmenter, likeliest
from ds_train.engines.video_seg.still_metrics import Answer, coco_results, coco_truth
from ds_train.toolkit.image_files import image_files, read_image

_DEFAULT_FRAME_RATE = Fraction(24)
# PASCAL VOC's palette, which DAVIS uses: an index's bits are dealt out to the colours, highest first.
_PALETTE = [
    sum((index >> 3 * mask_folder + colour & 1) << 7 - mask_folder for mask_folder in range(3))
    for index in range(256)
    for colour in range(3)
]
# A path within the output, and the content.
File = tuple[str, bytes]


def segment_clip(
    segmenter: Segmenter, inputs: Inputs, path: Path, sentences: Sequence[str], folder: Path
) -> list[dict[str, Any]]:
    """Segment a video one chunk at a time, so that its length does not matter.

    Args:
        segmenter: The model.
        inputs: The recipe's `inputs`, for the frames' size.
        path: A video file, an image or a folder of frames.
        sentences: What to segment.
        folder: Gets `masks/<sentence number>/<frame>.png` and `overlay.mp4`.

    Returns:
        A result to print for each sentence.
    """
    mask_folders = [Path("masks", str(number)) for number in range(1, len(sentences) + 1)]
    for mask_folder in mask_folders:
        (folder / mask_folder).mkdir(parents=True)
    done = 0
    frames_with_object = np.zeros(len(sentences), int)
    with ExitStack() as stack:
        frames, rate = _open_frames(path, stack)
        overlay = stack.enter_context(closing(VideoWriter(folder / "overlay.mp4", rate)))
        stack.enter_context(progress.progress("Segmenting"))
        while chunk := list(islice(frames, segmenter.settings.chunk or CHUNK)):
            resized, shape = resized_frames(chunk, inputs)
            for logits in segmenter.logits(resized, sentences, shape):
                masks = (logits > 0).cpu().numpy()
                for mask_folder, mask in zip(mask_folders, masks, strict=True):
                    (folder / mask_folder / f"{done:05d}.png").write_bytes(mask_png(mask))
                overlay.add(tinted(chunk.pop(0), likeliest(logits)))
                frames_with_object += masks.any(axis=(1, 2))
                done += 1
                progress.advance()
    if not done:
        raise UserError(f"{path}: the video has no frames")
    return [
        {"text": sentence, "masks": str(mask_folder), "frames": done, "frames_with_object": count}
        for sentence, mask_folder, count in zip(
            sentences, mask_folders, frames_with_object.tolist(), strict=True
        )
    ]


def segment_images(
    segmenter: Segmenter, inputs: Inputs, path: Path, sentences: Sequence[str], folder: Path
) -> list[dict[str, Any]]:
    """Segment a picture, or each one in a folder and below it. The arguments are those of `segment_clip`.

    `folder` gets `masks/<sentence number>/<name>.png` and `overlays/<name>.png`.

    Returns:
        A result to print for each picture and sentence.
    """
    files = image_files([path])
    stems = Counter(file.with_suffix("") for file in files)
    rows = []
    with progress.progress("Segmenting", len(files)):
        for file in files:
            # Pictures whose names differ only in their extension keep it.
            stem = file if stems[file.with_suffix("")] > 1 else file.with_suffix("")
            name = f"{stem.relative_to(path if path.is_dir() else path.parent)}.png"
            pixels = read_image(file)
            resized, shape = resized_frames([pixels], inputs)
            (logits,) = segmenter.logits(resized, sentences, shape)
            overlay = Image.fromarray(tinted(pixels, likeliest(logits)))
            _write_file(folder / "overlays" / name, pictures.encode(overlay, "png")[1])
            for index, mask in enumerate((logits > 0).cpu().numpy()):
                place = f"masks/{index + 1}/{name}"
                _write_file(folder / place, mask_png(mask))
                rows.append(
                    {"image": str(file), "text": sentences[index], "mask": place, "pixels": int(mask.sum())}
                )
            progress.advance()
    return rows


def _write_file(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def _open_frames(path: Path, stack: ExitStack) -> tuple[Iterator[np.ndarray], Fraction]:
    """Return a video's or folder's frames, and its frame rate. `stack` closes the video."""
    if path.is_file() and media_files.has_extension(path.name, animations.EXTENSIONS):
        payload = media_files.read(str(path))
        if animations.extension_of(payload):
            return animations.Animation(payload).all_frames(), _DEFAULT_FRAME_RATE
    if path.is_dir() or media_files.has_extension(path.name, pictures.EXTENSIONS):
        return _read_images([file for file, _ in media_files.find(str(path))]), _DEFAULT_FRAME_RATE
    video = stack.enter_context(closing(VideoReader(path)))
    return video.frames(), video.rate or _DEFAULT_FRAME_RATE


def _read_images(files: Sequence[str]) -> Iterator[np.ndarray]:
    """Decode image files, which must all have one size."""
    first = None
    for file in files:
        with placed(file):
            pixels = pictures.decode(media_files.read(file))
        first = first or pixels.shape
        if pixels.shape != first:
            raise UserError(
                f"{file}: is {pixels.shape[1]}×{pixels.shape[0]}, but {files[0]} is {first[1]}×{first[0]}. "
                "If they are not the frames of one video, pass image= in place of video="
            )
        yield pixels


def mask_png(mask: np.ndarray) -> bytes:
    """Encode a bool mask as a PNG of 0 and 255, or numbered objects as one with a palette."""
    image = Image.fromarray(mask * np.uint8(255) if mask.dtype == bool else mask)
    if mask.dtype != bool:
        image.putpalette(_PALETTE)
    encoded = io.BytesIO()
    image.save(encoded, "PNG")
    return encoded.getvalue()


def submission_files(segmenter: Segmenter, video: Scene, benchmark: str | None) -> Iterator[File]:
    """Segment a video, and yield its masks under the names that the benchmark's scorer expects."""
    name = plain_name(str(video.fields[0].get("id")))
    if benchmark == DAVIS:
        for index, annotators in enumerate(annotator_masks(segmenter, video)):
            yield from (
                (f"anno_{annotator}/{name}/{index:05d}.png", mask_png(mask))
                for annotator, mask in annotators.items()
            )
        return
    frames = video.fields[0].get("frame_names") or [f"{index:05d}" for index in range(len(video.frames))]
    expressions = [
        plain_name(str(fields.get("expression", index))) for index, fields in enumerate(video.fields)
    ]
    for frame, masks in zip(frames, sentence_masks(segmenter, video, benchmark), strict=True):
        for expression, mask in zip(expressions, masks, strict=True):
            yield f"Annotations/{name}/{expression}/{plain_name(frame)}.png", mask_png(mask)


def write_submission(
    masks: Sequence[File], answers: Sequence[Answer], benchmark: str | None, folder: Path
) -> None:
    """Write DAVIS's folders or Ref-YouTube-VOS's archive for videos, and COCO's files for stills."""
    if benchmark == DAVIS:
        for name, content in masks:
            _write_file(folder / name, content)
    elif masks:
        with zipfile.ZipFile(folder / "submission.zip", "w") as archive:
            for name, content in masks:
                archive.writestr(name, content)
    if answers:
        (folder / "results.json").write_text(json.dumps(coco_results(answers)))
        (folder / "truth.json").write_text(json.dumps(coco_truth(answers)))
