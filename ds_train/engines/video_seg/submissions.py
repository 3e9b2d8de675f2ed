"""The files that each benchmark's own scorer reads."""

import json
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from data_tools.shards.record import DAVIS
from data_tools.util.files import plain_name
from ds_train.engines.video_seg.picture_scores import Answer, coco_results, coco_truth
from ds_train.engines.video_seg.pictures import mask_png
from ds_train.engines.video_seg.segmenter import Segmenter
from ds_train.engines.video_seg.video_scores import annotator_masks, sentence_masks
from ds_train.engines.video_seg.whole import Whole

# A path within the output, and the content.
File = tuple[str, bytes]


def video_files(segmenter: Segmenter, video: Whole, benchmark: str | None) -> Iterator[File]:
    name = plain_name(str(video.fields[0].get("id")))
    if benchmark == DAVIS:
        for at, annotators in enumerate(annotator_masks(segmenter, video)):
            yield from (
                (f"anno_{one}/{name}/{at:05d}.png", mask_png(mask)) for one, mask in annotators.items()
            )
        return
    frames = video.fields[0].get("frame_names") or [f"{at:05d}" for at in range(len(video.frames))]
    expressions = [plain_name(str(fields.get("expression", at))) for at, fields in enumerate(video.fields)]
    for frame, masks in zip(frames, sentence_masks(segmenter, video, benchmark), strict=True):
        for expression, mask in zip(expressions, masks, strict=True):
            yield f"Annotations/{name}/{expression}/{plain_name(frame)}.png", mask_png(mask)


def write(masks: Sequence[File], answers: Sequence[Answer], benchmark: str | None, folder: Path) -> None:
    if benchmark == DAVIS:
        for name, content in masks:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
    elif masks:
        with zipfile.ZipFile(folder / "submission.zip", "w") as archive:
            for name, content in masks:
                archive.writestr(name, content)
    if answers:
        (folder / "results.json").write_text(json.dumps(coco_results(answers)))
        (folder / "truth.json").write_text(json.dumps(coco_truth(answers)))
