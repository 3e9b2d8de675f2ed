"""Draw masks over their frames."""

import numpy as np
from PIL import Image, ImageOps
from scipy import ndimage

from data_tools.media.videos import evenly_spaced
from ds_train.engines.video_seg import losses
from ds_train.engines.video_seg.model import VideoSeg
from ds_train.engines.video_seg.networks.mask_head import enlarged
from ds_train.task import Batch

_FRAMES = 4
_SIZE = (160, 120)
# The object numbers that choose each mask's tint.
_PREDICTED, _TRUE = 1, 2
_TINTS = np.array(
    [(255, 0, 255), (0, 255, 0), (0, 200, 255), (255, 220, 0), (255, 60, 0), (110, 80, 255), (255, 255, 255)],
    np.uint8,
)


def preview_rows(model: VideoSeg, batch: Batch) -> list[tuple[str, np.ndarray]]:
    """Draw a row for each sample: a frame with the true mask, then a few with the predicted one.

    Returns:
        Each sample's sentence and its images, as `toolkit.previews.sheet` takes them.
    """
    tracks, _ = model(batch)
    logits = losses.masks_of(tracks, losses.best_queries(tracks.logits))[-1, :, :, 0]
    predicted = (enlarged(logits, batch["masks"].shape[-2:]) > 0).cpu().numpy()
    frames = batch["frames"][:, batch["key_frame"] or 0 :].cpu().numpy()
    true = batch["masks"].cpu().numpy()
    shown = evenly_spaced(true.shape[1], _FRAMES)
    rows = []
    for clip, (width, height) in enumerate(batch["sizes"].tolist()):
        views = [
            (shown[0], true[clip, shown[0]] * _TRUE),
            *((frame, predicted[clip, frame] * _PREDICTED) for frame in shown),
        ]
        drawn = (
            Image.fromarray(tinted(frames[clip, frame], objects)[:height, :width]) for frame, objects in views
        )
        rows.append((batch["sentences"][clip], np.array([ImageOps.pad(image, _SIZE) for image in drawn])))
    return rows


def tinted(pixels: np.ndarray, objects: np.ndarray) -> np.ndarray:
    """Draw objects over a frame, each in its own colour and with a white outline.

    Args:
        pixels: uint8 [height, width, 3].
        objects: [height, width], numbered from 1, with 0 for the background.
    """
    drawn = pixels.copy()
    marked = objects > 0
    drawn[marked] = drawn[marked] // 2 + _TINTS[(objects[marked].astype(int) - 1) % len(_TINTS)] // 2
    drawn[ndimage.binary_dilation(marked) & ~marked] = 255
    return drawn
