"""From a clip and a sentence to a class score, a box and a mask for each query in each frame."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.initialization import no_init_weights
from transformers.models.roberta.modeling_roberta import RobertaModel

from ds_train.data.transforms import normalize
from ds_train.engines.video_seg.cells import Cells
from ds_train.engines.video_seg.cluster import ObjectCluster
from ds_train.engines.video_seg.config import Model
from ds_train.engines.video_seg.deformable import LEVELS, DecoderLayer, EncoderLayer, first_offsets
from ds_train.engines.video_seg.layers import Attention, Mlp, sines
from ds_train.engines.video_seg.masks import KERNEL_PARTS, MaskFeatures
from ds_train.task import Batch
from ds_train.toolkit.models.swin_sizes import SWIN_SIZES
from ds_train.toolkit.models.video_swin import VideoSwin

_STRIDE_32 = 2


class Sight(NamedTuple):
    """All that does not depend on the sentence."""

    # [clips, frames, cells, width]
    tokens: Tensor
    cells: Cells
    # The backbone's first stage, as [pictures, channels, rows, columns].
    finest: Tensor
    # Each clip's unpadded width and height.
    sizes: Tensor


class Tracks(NamedTuple):
    """The first four are [layers, clips, frames, queries, n]."""

    logits: Tensor
    # Centre, width and height, as shares of the unpadded picture.
    boxes: Tensor
    # What `masks.mask_logits` takes. The features are [clips, frames, channels, rows, columns].
    kernels: Tensor
    centres: Tensor
    features: Tensor
    # The cluster's [layers, clips, queries, width].
    objects: Tensor


class VideoSeg(nn.Module):
    def __init__(self, config: Model, roberta: Any) -> None:
        super().__init__()
        self.width = width = config.width
        swin, layers = SWIN_SIZES[config.video.size], range(config.layers)
        self.backbone = VideoSwin(swin, config.video.drop_path, patch_frames=1, has_final_norm=False)
        convolutions = [nn.Conv2d(swin.width << stage, width, 1) for stage in (1, 2, 3)]
        convolutions.append(nn.Conv2d(self.backbone.channels, width, 3, stride=2, padding=1))
        self.projections = nn.ModuleList(
            nn.Sequential(one, nn.GroupNorm(width // 8, width)) for one in convolutions
        )
        with no_init_weights():
            self.text = RobertaModel(roberta).requires_grad_(not config.text.frozen)
        self.text_projection = nn.Sequential(
            nn.Linear(roberta.hidden_size, width), nn.LayerNorm(width, eps=1e-12), nn.Dropout(config.dropout)
        )
        self.picture_fusion, self.word_fusion = Attention(config), Attention(config)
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
        """Every layer's tracks, and each sentence as fused with its clip."""
        sight = self.look(batch)
        words, sentences = self.read(batch["tokens"], batch["text_mask"])
        tracks = self.follow(sight, words, sentences, batch["text_mask"])
        return tracks, self._fused_sentences(sight, words, batch["text_mask"])

    def look(self, batch: Batch) -> Sight:
        """`frames` is [clips, frames, height, width, 3]. With a `key_frame`, only that one goes on."""
        frames, sizes, key = batch["frames"], batch["sizes"], batch.get("key_frame")
        frames = normalize(frames) if frames.dtype == torch.uint8 else frames
        padded = frames.shape[2], frames.shape[3]
        real = Cells.of([padded], sizes, padded).real.view(len(frames), 1, *padded, 1)
        stages = self.backbone.pyramid((frames * real).permute(0, 4, 1, 2, 3).to(self.level_positions.dtype))
        kept = slice(None) if key is None else slice(key, key + 1)
        finest, *coarser = (stage[:, kept].flatten(0, 1).permute(0, 3, 1, 2) for stage in stages)
        levels = [
            project(one) for project, one in zip(self.projections, [*coarser, coarser[-1]], strict=True)
        ]
        tokens = torch.cat([level.flatten(2).mT for level in levels], dim=1).unflatten(0, (len(frames), -1))
        return Sight(
            tokens,
            Cells.of([(level.shape[2], level.shape[3]) for level in levels], sizes, padded),
            finest,
            sizes,
        )

    def read(self, tokens: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
        """Words, and a vector for each sentence."""
        # With a flat mask, transformers would wait for the device to see whether it hides anything.
        encoded = self.text(input_ids=tokens, attention_mask=real[:, None, None])
        joined = self.text_projection(
            torch.cat([encoded.last_hidden_state, encoded.pooler_output[:, None]], dim=1)
        )
        return joined[:, :-1], joined[:, -1]

    def follow(
        self, sight: Sight, words: Tensor, sentences: Tensor, real: Tensor, layer: str = "all"
    ) -> Tracks:
        """`layer` may also be "last", or "first": that layer with the last one's cluster."""
        cells, tokens = sight.cells, sight.tokens
        places = sines(real.cumsum(dim=1) / real.sum(dim=1, keepdim=True), self.width).to(words.dtype)
        tokens = tokens * self.picture_fusion(tokens.flatten(1, 2), words + places, words, real).reshape(
            tokens.shape
        )
        levels = torch.cat(
            [row.expand(count, -1) for row, count in zip(self.level_positions, cells.counts, strict=True)]
        )
        positions = (cells.positions(self.width).to(tokens.dtype) + levels)[:, None]
        for encode in self.encoder:
            tokens = encode(tokens, positions, cells)
        outputs, references = self._decode(tokens, cells)

        chosen = {"all": range(len(outputs)), "last": [len(outputs) - 1], "first": [0]}[layer]
        objects = self.cluster(torch.stack(outputs[-len(chosen) :]), sentences)
        joined = torch.stack([outputs[at] for at in chosen]) + objects[:, :, None]
        features = self.mask_features([*cells.maps(tokens)[_STRIDE_32::-1], sight.finest])
        return Tracks(
            torch.stack([self.class_heads[at](one) for at, one in zip(chosen, joined, strict=True)]).float(),
            torch.stack(
                [
                    _moved(references[at], self.box_heads[at](one))
                    for at, one in zip(chosen, joined, strict=True)
                ]
            ),
            self.controller(joined),
            torch.stack([references[at + 1][..., :2] for at in chosen]) * sight.sizes[:, None, None],
            features.unflatten(0, (len(tokens), -1)),
            objects,
        )

    def _decode(self, tokens: Tensor, cells: Cells) -> tuple[list[Tensor], list[Tensor]]:
        """Each layer's output, and the references before and after each."""
        positions, outputs = self.query_positions, []
        queries = tokens.new_zeros(*tokens.shape[:2], *positions.shape)
        references = [self.first_references(positions).float().sigmoid()]
        for decode, head in zip(self.decoder, self.box_heads, strict=True):
            outputs.append(queries := decode(queries, positions, references[-1], tokens, cells))
            with torch.no_grad():
                references.append(_moved(references[-1], head(queries)))
        return outputs, references

    def _fused_sentences(self, sight: Sight, words: Tensor, real: Tensor) -> Tensor:
        cells, frames = sight.cells, sight.tokens.shape[1]
        level = slice(sum(cells.counts[:_STRIDE_32]), sum(cells.counts[: _STRIDE_32 + 1]))
        values = sight.tokens[:, :, level]
        keys = values + cells._replace(centres=cells.centres[:, level]).positions(self.width)[:, None].to(
            values.dtype
        )
        seen = self.word_fusion(
            words, keys.flatten(1, 2), values.flatten(1, 2), cells.real[:, level].repeat(1, frames)
        )
        return (words.float() * seen * real[..., None]).sum(dim=1) / real.sum(dim=1, keepdim=True)

    def blocks(self) -> Iterator[nn.Module]:
        yield from (*self.backbone.blocks(), *self.encoder)


def _moved(references: Tensor, changes: Tensor) -> Tensor:
    """A point has no width or height to add to."""
    logits = (references.clamp(min=1e-5) / (1 - references).clamp(min=1e-5)).log()
    return (changes.float() + nn.functional.pad(logits, (0, 4 - logits.shape[-1]))).sigmoid()


def initialize(name: str, tensor: Tensor, generator: torch.Generator, heads: int) -> None:
    is_last_of_box_head = name.startswith("box_heads.") and ".layers.2." in name
    if name.endswith("sampling_offsets.bias"):
        tensor.copy_(first_offsets(heads))
    elif name.startswith("class_heads.") and name.endswith("bias"):
        tensor.fill_(-math.log(99))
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
