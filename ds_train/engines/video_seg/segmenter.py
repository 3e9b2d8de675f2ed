"""Masks for several sentences about one clip. The backbone runs once for all of them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ds_train.engines.video_seg import losses
from ds_train.engines.video_seg.config import Inference
from ds_train.engines.video_seg.data import stack_frames
from ds_train.engines.video_seg.masks import enlarged, mask_logits
from ds_train.engines.video_seg.model import Tracks, VideoSeg
from ds_train.engines.video_seg.sampling import Shape
from ds_train.engines.video_seg.text import Sentences
from ds_train.engines.video_seg.whole import Whole

CHUNK = 36


@dataclass
class Segmenter:
    model: VideoSeg
    sentences: Sentences
    settings: Inference

    def tracks(
        self, frames: np.ndarray, sentences: Sequence[str], key_frame: int | None = None
    ) -> Iterator[Tracks]:
        """One sentence at a time, so that memory does not grow with their number."""
        device = self.model.level_positions.device
        batch = {name: value.to(device) for name, value in stack_frames([frames]).items()}
        sight = self.model.look(batch | {"key_frame": key_frame})
        for sentence in sentences:
            text = self.sentences.batch([sentence])
            tokens, real = text["tokens"].to(device), text["text_mask"].to(device)
            yield self.model.follow(sight, *self.model.read(tokens, real), real, self.settings.layer)

    def logits(self, frames: np.ndarray, sentences: Sequence[str], shape: Shape) -> Iterator[Tensor]:
        """For each frame, [sentences, *shape]. Only each sentence's best query gets a mask."""
        chosen = [
            losses.masks_of(tracks, losses.best_queries(tracks.logits))[0, 0, :, 0]
            for tracks in self.tracks(frames, sentences)
        ]
        return (enlarged(frame, shape) for frame in torch.stack(chosen, dim=1))

    def video_logits(self, video: Whole, usual_chunk: int | None) -> Iterator[Tensor]:
        chunk = self.settings.chunk or usual_chunk or len(video.frames)
        for start in range(0, len(video.frames), chunk):
            yield from self.logits(video.frames[start : start + chunk], video.sentences, video.shape)

    def candidates(self, picture: Whole) -> Iterable[tuple[np.ndarray, list[float]]]:
        """For each sentence about a still or key frame, every query's mask and score."""
        for tracks in self.tracks(picture.frames, picture.sentences, picture.key_frame):
            logits = mask_logits(tracks.features[0, 0], tracks.kernels[0, 0, 0], tracks.centres[0, 0, 0])
            masks = (enlarged(logits, picture.frames.shape[1:3]) > 0).byte()
            masks = functional.interpolate(masks[None], picture.shape)[0].bool()
            yield masks.cpu().numpy(), losses.query_scores(tracks.logits)[0, 0].tolist()


def likeliest(logits: Tensor) -> np.ndarray:
    """For each pixel, the likeliest sentence from 1, or 0 where none reaches a half."""
    best, which = logits.max(dim=0)
    return ((which + 1) * (best >= 0)).byte().cpu().numpy()
