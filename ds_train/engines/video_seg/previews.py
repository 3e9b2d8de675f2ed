"""For each sample, a few frames with the predicted mask, and the first with the true one."""

import numpy as np
from PIL import Image, ImageOps

from data_tools.media.videos import evenly_spaced
from ds_train.engines.video_seg import losses
from ds_train.engines.video_seg.masks import enlarged
from ds_train.engines.video_seg.model import VideoSeg
from ds_train.engines.video_seg.pictures import tinted
from ds_train.task import Batch

_FRAMES, _SIZE = 4, (160, 120)
_PREDICTED, _TRUE = 1, 2


def preview_rows(model: VideoSeg, batch: Batch) -> list[tuple[str, np.ndarray]]:
    tracks, _ = model(batch)
    logits = losses.masks_of(tracks, losses.best_queries(tracks.logits))[-1, :, :, 0]
    found = (enlarged(logits, batch["masks"].shape[-2:]) > 0).cpu().numpy()
    frames, true = batch["frames"][:, batch["key_frame"] or 0 :].cpu().numpy(), batch["masks"].cpu().numpy()
    shown = evenly_spaced(true.shape[1], _FRAMES)
    rows = []
    for clip, (width, height) in enumerate(batch["sizes"].tolist()):
        views = [
            (shown[0], true[clip, shown[0]] * _TRUE),
            *((at, found[clip, at] * _PREDICTED) for at in shown),
        ]
        drawn = (Image.fromarray(tinted(frames[clip, at], objects)[:height, :width]) for at, objects in views)
        rows.append((batch["sentences"][clip], np.array([ImageOps.pad(one, _SIZE) for one in drawn])))
    return rows
