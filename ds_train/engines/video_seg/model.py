"""The video-seg model: from a clip and a sentence to each query's class, box and mask in every frame."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.initialization import no_init_weights
from transformers.models.roberta.modeling_roberta import RobertaModel

from ds_train.data.transforms import normalize
from ds_train.engines.video_seg.config import Model
from ds_train.engines.video_seg.networks.deformable import LEVELS, DecoderLayer, EncoderLayer, first_offsets
from ds_train.engines.video_seg.networks.feature_levels import Cells
from ds_train.engines.video_seg.networks.layers import Attention, Mlp, sines
from ds_train.engines.video_seg.networks.mask_head import KERNEL_PARTS, MaskFeatures
from ds_train.engines.video_seg.networks.object_cluster import ObjectCluster
from ds_train.task import Batch
from ds_train.toolkit.models.swin_sizes import SWIN_SIZES
from ds_train.toolkit.models.video_swin import VideoSwin

# The index of the feature level at stride 32.
_STRIDE_32 = 2


class VideoFeatures(NamedTuple):
    """A batch of encoded clips. Nothing here depends on the sentence."""

    # [clips, frames, cells, width]
    tokens: Tensor
    cells: Cells
    # The backbone's first stage, as [pictures, channels, rows, columns].
    finest: Tensor
    # Each clip's unpadded width and height.
    sizes: Tensor


class Tracks(NamedTuple):
    """Each query's predictions through a clip. The first four are [layers, clips, frames, queries, n]."""

    logits: Tensor
    # Centre, width and height, as shares of the unpadded picture.
    boxes: Tensor
    # What `mask_logits` takes. The features are [clips, frames, channels, rows, columns].
    kernels: Tensor
    centres: Tensor
    features: Tensor
    # The cluster's [layers, clips, queries, width].
    objects: Tensor


class VideoSeg(nn.Module):
    """Video Swin and RoBERTa, a Deformable DETR on each frame, the object cluster and the heads.

    Args:
        config: The recipe's `model`.
        roberta: The text encoder's `RobertaConfig`.
    """

    def __init__(self, config: Model, roberta: Any) -> None:
        super().__init__()
        self.width = width = config.width
        swin = SWIN_SIZES[config.video.size]
        layers = range(config.layers)
        self.backbone = VideoSwin(swin, config.video.drop_path, patch_frames=1, has_final_norm=False)
        convolutions = [nn.Conv2d(swin.width * 2**stage, width, 1) for stage in (1, 2, 3)]
        convolutions.append(nn.Conv2d(self.backbone.channels, width, 3, stride=2, padding=1))
        self.projections = nn.ModuleList(
            nn.Sequential(convolution, nn.GroupNorm(width // 8, width)) for convolution in convolutions
        )
        with no_init_weights():
            self.text = RobertaModel(roberta).requires_grad_(not config.text.frozen)
        self.text_projection = nn.Sequential(
            nn.Linear(roberta.hidden_size, width), nn.LayerNorm(width, eps=1e-12), nn.Dropout(config.dropout)
        )
        self.picture_fusion = Attention(config)
        self.word_fusion = Attention(config)
        self.level_positions = nn.Parameter(torch.empty(LEVELS, width))
        self.query_positions = nn.Parameter(torch.empty(config.queries, width))
        self.encoder = nn.ModuleList(EncoderLayer(config) for _ in layers)
        self.first_references = nn.Linear(width, 2)
        self.decoder = nn.ModuleList(DecoderLayer(config) for _ in layers)
        self.box_heads = nn.ModuleList(Mlp(width, width, width, 4) for _ in layers)
        self.cluster = ObjectCluster(config)
        self.class_heads = nn.ModuleList(nn.Linear(width, config.classes) for _ in layers)
        self.controller = Mlp(width, width, width, sum(KERNEL_PARTS))
        self.mask_features = MaskFeatures(width, swin.width)

    def forward(self, batch: Batch) -> tuple[Tracks, Tensor]:
        """Track the queries through a batch of clips, in every decoder layer.

        Args:
            batch: What `encode_video` takes, with `tokens` and `text_mask` as [clips, length].

        Returns:
            The tracks, and each sentence as fused with its clip, [clips, width].
        """
        video = self.encode_video(batch)
        words, sentences = self.encode_text(batch["tokens"], batch["text_mask"])
        tracks = self.track(video, words, sentences, batch["text_mask"])
        return tracks, self._fused_sentences(video, words, batch["text_mask"])

    def encode_video(self, batch: Batch) -> VideoFeatures:
        """Run the backbone, and project its stages to the four feature levels.

        Args:
            batch: Has `frames` as [clips, frames, height, width, 3], and `sizes` as [clips, 2]. With a
                `key_frame`, only that frame's features are kept.
        """
        frames, sizes, key = batch["frames"], batch["sizes"], batch.get("key_frame")
        frames = normalize(frames) if frames.dtype == torch.uint8 else frames
        padded = frames.shape[2], frames.shape[3]
        real = Cells.of([padded], sizes, padded).real.view(len(frames), 1, *padded, 1)
        stages = self.backbone.pyramid((frames * real).permute(0, 4, 1, 2, 3).to(self.level_positions.dtype))
        kept = slice(None) if key is None else slice(key, key + 1)
        finest, *coarser = (stage[:, kept].flatten(0, 1).permute(0, 3, 1, 2) for stage in stages)
        levels = [
            project(stage) for project, stage in zip(self.projections, [*coarser, coarser[-1]], strict=True)
        ]
        tokens = torch.cat([level.flatten(2).mT for level in levels], dim=1).unflatten(0, (len(frames), -1))
        shapes = [(level.shape[2], level.shape[3]) for level in levels]
        return VideoFeatures(tokens, Cells.of(shapes, sizes, padded), finest, sizes)

    def encode_text(self, tokens: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
        """Encode [clips, length] tokens, whose padding is where `real` is false.

        Returns:
            The words as [clips, length, width], and the sentences as [clips, width].
        """
        # With a flat mask, transformers would wait for the device to see whether it hides anything.
        encoded = self.text(input_ids=tokens, attention_mask=real[:, None, None])
        joined = self.text_projection(
            torch.cat([encoded.last_hidden_state, encoded.pooler_output[:, None]], dim=1)
        )
        return joined[:, :-1], joined[:, -1]

    def track(
        self, video: VideoFeatures, words: Tensor, sentences: Tensor, real: Tensor, layer: str = "all"
    ) -> Tracks:
        """Fuse the words into the video's features, decode each frame's queries, and apply the heads.

        Args:
            video: What `encode_video` returned.
            words: [clips, length, width].
            sentences: [clips, width].
            real: bool [clips, length], false on padding.
            layer: Which decoder layers answer: "all", "last", or "first", which takes the last one's cluster.
        """
        cells, tokens = video.cells, video.tokens
        word_positions = sines(real.cumsum(dim=1) / real.sum(dim=1, keepdim=True), self.width).to(words.dtype)
        gates = self.picture_fusion(tokens.flatten(1, 2), words + word_positions, words, real)
        tokens = tokens * gates.reshape(tokens.shape)
        levels = torch.cat(
            [row.expand(count, -1) for row, count in zip(self.level_positions, cells.counts, strict=True)]
        )
        positions = (cells.positions(self.width).to(tokens.dtype) + levels)[:, None]
        for encode in self.encoder:
            tokens = encode(tokens, positions, cells)
        outputs, references = self._decode(tokens, cells)

        chosen = {"all": range(len(outputs)), "last": [len(outputs) - 1], "first": [0]}[layer]
        objects = self.cluster(torch.stack(outputs[-len(chosen) :]), sentences)
        joined = torch.stack([outputs[index] for index in chosen]) + objects[:, :, None]
        features = self.mask_features([*cells.maps(tokens)[_STRIDE_32::-1], video.finest])
        logits = [self.class_heads[index](queries) for index, queries in zip(chosen, joined, strict=True)]
        boxes = [
            _refined_boxes(references[index], self.box_heads[index](queries))
            for index, queries in zip(chosen, joined, strict=True)
        ]
        return Tracks(
            logits=torch.stack(logits).float(),
            boxes=torch.stack(boxes),
            kernels=self.controller(joined),
            centres=torch.stack([references[index + 1][..., :2] for index in chosen])
            * video.sizes[:, None, None],
            features=features.unflatten(0, (len(tokens), -1)),
            objects=objects,
        )

    def _decode(self, tokens: Tensor, cells: Cells) -> tuple[list[Tensor], list[Tensor]]:
        """Return each decoder layer's output, and the references before the first layer and after each."""
        positions = self.query_positions
        outputs = []
        queries = tokens.new_zeros(*tokens.shape[:2], *positions.shape)
        references = [self.first_references(positions).float().sigmoid()]
        for decode, head in zip(self.decoder, self.box_heads, strict=True):
            queries = decode(queries, positions, references[-1], tokens, cells)
            outputs.append(queries)
            with torch.no_grad():
                references.append(_refined_boxes(references[-1], head(queries)))
        return outputs, references

    def _fused_sentences(self, video: VideoFeatures, words: Tensor, real: Tensor) -> Tensor:
        """Gate the words by what they attend to at stride 32, and average them, as [clips, width]."""
        cells = video.cells
        frames = video.tokens.shape[1]
        level = slice(sum(cells.counts[:_STRIDE_32]), sum(cells.counts[: _STRIDE_32 + 1]))
        values = video.tokens[:, :, level]
        positions = cells._replace(centres=cells.centres[:, level]).positions(self.width)
        keys = values + positions[:, None].to(values.dtype)
        attended = self.word_fusion(
            words, keys.flatten(1, 2), values.flatten(1, 2), cells.real[:, level].repeat(1, frames)
        )
        return (words.float() * attended * real[..., None]).sum(dim=1) / real.sum(dim=1, keepdim=True)

    def blocks(self) -> Iterator[nn.Module]:
        """Yield the layers to recompute or compile one at a time."""
        yield from (*self.backbone.blocks(), *self.encoder)


def _refined_boxes(references: Tensor, changes: Tensor) -> Tensor:
    """Add [..., 4] changes to reference boxes, as logits. A point counts as logits of 0 in size."""
    logits = (references.clamp(min=1e-5) / (1 - references).clamp(min=1e-5)).log()
    return (changes.float() + nn.functional.pad(logits, (0, 4 - logits.shape[-1]))).sigmoid()


def initialize(name: str, tensor: Tensor, generator: torch.Generator, heads: int) -> None:
    """Give a parameter that no file supplies its first value, in place, mostly as Deformable DETR does."""
    is_last_of_box_head = name.startswith("box_heads.") and ".layers.2." in name
    if name.endswith("sampling_offsets.bias"):
        tensor.copy_(first_offsets(heads))
    elif name.startswith("class_heads.") and name.endswith("bias"):
        tensor.fill_(-math.log(99))  # A probability of 1%.
    elif (
        name.endswith(("bias", "sampling_offsets.weight", "attention_weights.weight")) or is_last_of_box_head
    ):
        tensor.zero_()
        if name == "box_heads.0.layers.2.bias":
            tensor[2:] = -2.0
    elif tensor.ndim == 1:
        tensor.fill_(1.0)
    elif name.endswith("_positions"):
        tensor.normal_(generator=generator)
    elif name.endswith(("position_embeddings.weight", "token_type_embeddings.weight")):
        tensor.zero_()  # What all sentences share would drown their words.
    elif name.startswith(("text.", "backbone.layers.")):
        tensor.normal_(0.0, 0.02, generator=generator)
    else:
        nn.init.xavier_uniform_(tensor, generator=generator)
