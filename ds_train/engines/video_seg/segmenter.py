"""Segment a clip for several sentences. The backbone runs once for all of them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ds_train.engines.video_seg import losses
from ds_train.engines.video_seg.config import Inference, Shape
from ds_train.engines.video_seg.data import Sentences, stack_frames
from ds_train.engines.video_seg.model import Tracks, VideoSeg
from ds_train.engines.video_seg.networks.mask_head import enlarged, mask_logits
from ds_train.engines.video_seg.scenes import Scene

# How many frames the model sees at once, unless `inference.chunk` or the benchmark says otherwise.
CHUNK = 36


@dataclass
class Segmenter:
    """A whole model in use. Its `frames` arguments are uint8 [frames, height, width, 3], already resized."""

    model: VideoSeg
    sentences: Sentences
    settings: Inference

    def tracks(
        self, frames: np.ndarray, sentences: Sequence[str], key_frame: int | None = None
    ) -> Iterator[Tracks]:
        """Yield the tracks of one sentence at a time, so that memory does not grow with their number."""
        device = self.model.level_positions.device
        batch = {name: value.to(device) for name, value in stack_frames([frames]).items()}
        video_features = self.model.encode_video(batch | {"key_frame": key_frame})
        for sentence in sentences:
            text = self.sentences.batch([sentence])
            tokens, real = text["tokens"].to(device), text["text_mask"].to(device)
            yield self.model.track(
                video_features, *self.model.encode_text(tokens, real), real, self.settings.layer
            )

    def logits(self, frames: np.ndarray, sentences: Sequence[str], shape: Shape) -> Iterator[Tensor]:
        """Yield, for each frame, the mask logits of each sentence's best query, as [sentences, *shape]."""
        chosen = [
            losses.masks_of(tracks, losses.best_queries(tracks.logits))[0, 0, :, 0]
            for tracks in self.tracks(frames, sentences)
        ]
        return (enlarged(frame, shape) for frame in torch.stack(chosen, dim=1))

    def video_logits(self, video: Scene, usual_chunk: int | None) -> Iterator[Tensor]:
        """Yield `logits` for a whole video, chunk by chunk. With no chunk size, it is one chunk."""
        chunk = self.settings.chunk or usual_chunk or len(video.frames)
        for start in range(0, len(video.frames), chunk):
            yield from self.logits(video.frames[start : start + chunk], video.sentences, video.shape)

    def candidates(self, scene: Scene) -> Iterable[tuple[np.ndarray, list[float]]]:
        """Yield, for each sentence about a still or key frame, every query's bool mask and score."""
        for tracks in self.tracks(scene.frames, scene.sentences, scene.key_frame):
            logits = mask_logits(tracks.features[0, 0], tracks.kernels[0, 0, 0], tracks.centres[0, 0, 0])
            masks = (enlarged(logits, scene.frames.shape[1:3]) > 0).byte()
            masks = functional.interpolate(masks[None], scene.shape)[0].bool()
            yield masks.cpu().numpy(), losses.query_scores(tracks.logits)[0, 0].tolist()


def likeliest(logits: Tensor) -> np.ndarray:
    """Label each pixel of [sentences, height, width] logits with its likeliest sentence, counted from 1.

    A pixel is 0 where no sentence reaches a probability of a half.
    """
    best, sentence = logits.max(dim=0)
    return torch.where(best >= 0, sentence + 1, 0).byte().cpu().numpy()
