"""The video-text model: BERT's layers fuse Video Swin's features with word embeddings."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.models.bert import modeling_bert as bert

from ds_train.data.transforms import normalize
from ds_train.engines.video_text.config import MAX_CELLS, MAX_FRAMES, VideoModel
from ds_train.task import Batch
from ds_train.toolkit.models.swin_sizes import SWIN_SIZES
from ds_train.toolkit.models.video_swin import VideoSwin


class VideoEncoder(nn.Module):
    """Turns clips into tokens: for each frame, a class token and then its cells row by row."""

    def __init__(self, config: VideoModel, width: int) -> None:
        super().__init__()
        size = SWIN_SIZES[config.size]
        size = size._replace(blocks=size.blocks[: config.stages], heads=size.heads[: config.stages])
        self.swin = VideoSwin(size, config.drop_path)
        self.projection = (
            nn.Identity() if self.swin.channels == width else nn.Linear(self.swin.channels, width)
        )
        self.class_token = nn.Parameter(torch.zeros(width))
        self.cell_embedding = nn.Parameter(torch.zeros(1 + MAX_CELLS, width))
        self.frame_embedding = nn.Parameter(torch.zeros(MAX_FRAMES, width))
        self.norm = nn.LayerNorm(width)

    def forward(self, frames: Tensor) -> Tensor:
        """Encode clips.

        Args:
            frames: [clips, frames, height, width, 3], as uint8 or as floats that are already normalised.

        Returns:
            [clips, frames × (1 + cells), channels].
        """
        if frames.dtype == torch.uint8:
            frames = normalize(frames, self.class_token.dtype)
        cells = self.projection(self.swin(frames.permute(0, 4, 1, 2, 3))).flatten(2, 3)
        tokens = torch.cat([self.class_token.expand(*cells.shape[:2], 1, -1), cells], dim=2)
        tokens = (
            tokens + self.cell_embedding[: tokens.shape[2]] + self.frame_embedding[: tokens.shape[1], None]
        )
        return self.norm(tokens).flatten(1, 2)


def split_heads(layer: bert.BertLayer, projected: Tensor) -> Tensor:
    """Turn [pairs, length, width] into [pairs, heads, length, width / heads]."""
    return projected.unflatten(-1, (layer.attention.self.num_attention_heads, -1)).transpose(1, 2)


def keys_and_values(layer: bert.BertLayer, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """Project a layer's input, [pairs, length, width], to keys and values that are split into heads."""
    attention = layer.attention.self
    return split_heads(layer, attention.key(hidden)), split_heads(layer, attention.value(hidden))


def attend(layer: bert.BertLayer, hidden: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """Run a BERT layer at some positions, [pairs, positions, width], given the keys and values they see."""
    attention = layer.attention.self
    dropout = attention.dropout.p if layer.training else 0.0
    query = split_heads(layer, attention.query(hidden))
    context = functional.scaled_dot_product_attention(query, key, value, mask, dropout)
    return layer.feed_forward_chunk(layer.attention.output(context.transpose(1, 2).flatten(2), hidden))


class ReadoutLayer(bert.BertLayer):
    """BERT's last layer, which can skip the video's positions, since no head reads them."""

    def forward(self, hidden: Tensor, mask: Tensor, kept: Tensor) -> Tensor:
        """Compute the outputs of some positions.

        Args:
            hidden: [pairs, length, width].
            mask: bool [pairs, 1, 1 or positions, length], true where attention may go.
            kept: [pairs, positions, width], the part of `hidden` that gets queries.

        Returns:
            [pairs, positions, width].
        """
        return attend(self, kept, *keys_and_values(self, hidden), mask)


class Fusion(nn.Module):
    """BERT's layers, run over a video's tokens followed by a text's."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        inner = [bert.BertLayer(config) for _ in range(config.num_hidden_layers - 1)]
        self.layer = nn.ModuleList([*inner, ReadoutLayer(config)])

    def forward(self, video: Tensor, text: Tensor, text_mask: Tensor, *, keep_video: bool = False) -> Tensor:
        """Fuse pairs of a video and a text.

        Args:
            video: [pairs, video tokens, width].
            text: [pairs, text tokens, width].
            text_mask: bool [pairs, text tokens], false on padding. For captioning it is [pairs, text tokens,
                text tokens], true where a token sees another, and the video then sees none of the text.
            keep_video: Whether to put the video's outputs before the text's.

        Returns:
            [pairs, text tokens, width], unless the video is kept.
        """
        hidden = torch.cat([video, text], dim=1)
        if text_mask.ndim == 2:
            mask = functional.pad(text_mask, (video.shape[1], 0), value=True)[:, None, None]
        else:
            mask = functional.pad(text_mask, (0, 0, video.shape[1], 0), value=False)
            mask = functional.pad(mask, (video.shape[1], 0), value=True)[:, None]
        *inner, last = self.layer
        for layer in inner:
            hidden = layer(hidden, mask)
        start = 0 if keep_video else video.shape[1]
        rows = mask if text_mask.ndim == 2 else mask[:, :, start:]
        return last(hidden, rows.contiguous(), hidden[:, start:].contiguous())


class MlmHead(nn.Module):
    """BERT's head for masked words. Here it is not tied to the word embeddings."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.transform = bert.BertPredictionHeadTransform(config)
        self.decoder = nn.Linear(config.hidden_size, config.vocab_size)

    def forward(self, hidden: Tensor) -> Tensor:
        """Map [..., width] to logits, [..., vocabulary]."""
        return self.decoder(self.transform(hidden))


class MatchHead(nn.Module):
    """A two-layer MLP that scores a match, or each of a QA model's answers."""

    def __init__(self, width: int, outputs: int, dropout: float) -> None:
        super().__init__()
        self.dropout = nn.Dropout(dropout)
        self.hidden = nn.Linear(width, 2 * width)
        self.output = nn.Linear(2 * width, outputs)

    def forward(self, hidden: Tensor) -> Tensor:
        """Map [pairs, width] to logits, [pairs, outputs]."""
        return self.output(functional.relu(self.hidden(self.dropout(hidden))))


class VideoText(nn.Module):
    """The whole model.

    Args:
        video: The recipe's `model.video`.
        text: A `BertConfig`.
        has_mlm_head: Whether it predicts masked words.
        match_outputs: The outputs of the head that reads each pair at [CLS]. With 0 there is no such head,
            and the MLM head reads the pair's last token.
    """

    def __init__(self, video: VideoModel, text: Any, *, has_mlm_head: bool, match_outputs: int) -> None:
        super().__init__()
        self.video = VideoEncoder(video, text.hidden_size)
        self.text = bert.BertEmbeddings(text)
        self.fusion = Fusion(text)
        self.mlm_head = MlmHead(text) if has_mlm_head else None
        self.match_head = (
            MatchHead(text.hidden_size, match_outputs, text.hidden_dropout_prob) if match_outputs else None
        )

    def blocks(self) -> Iterator[nn.Module]:
        """Yield the layers to recompute or compile one at a time."""
        yield from self.video.swin.blocks()
        yield from self.fusion.layer

    def encode_video(self, batch: Batch) -> Tensor:
        """Return [videos, tokens, width]. A video with several clips gets their mean."""
        tokens = self.video(batch["frames"])
        if len(tokens) == len(batch["clip_counts"]):
            return tokens
        return torch.stack([clips.mean(0) for clips in tokens.split(batch["clip_counts"])])

    def encode_text(self, batch: Batch) -> Tensor:
        """Embed what `Texts.batch` gives, as [texts, length, width]."""
        return self.text(batch["tokens"], position_ids=batch["positions"])

    def match(self, fused: Tensor) -> Tensor:
        """Read out fused texts, [pairs, length, width], as logits, [pairs, outputs or vocabulary]."""
        if self.match_head is not None:
            return self.match_head(fused[:, 0])
        assert self.mlm_head is not None
        return self.mlm_head(fused[:, -1])

    def read(self, video: Tensor, texts: Batch) -> dict[str, Tensor]:
        """Fuse videos with one objective's texts. The one pass serves both matching and masked words.

        Args:
            video: [videos, tokens, width].
            texts: What `Texts.batch` gives. `candidates`, [videos, candidates], names the texts that each
                video is matched with; without it, each video has one text. `masked_at` locates masked words.

        Returns:
            With candidates, `match` as [videos, candidates, outputs]. With masked words, `mlm` as [masked
            words, vocabulary].
        """
        text = self.encode_text(texts)
        outputs = {}
        if "candidates" in texts:
            candidates = texts["candidates"]
            paired = candidates.flatten()
            video = video[:, None].expand(-1, candidates.shape[1], -1, -1).flatten(0, 1)
            # index_select, unlike indexing, has a backward pass that is deterministic on the CPU.
            fused = self.fusion(video, text.index_select(0, paired), texts["text_mask"][paired])
            outputs["match"] = self.match(fused).unflatten(0, candidates.shape)
        else:
            fused = self.fusion(video, text, texts["text_mask"])
        if "masked_at" in texts:
            assert self.mlm_head is not None
            outputs["mlm"] = self.mlm_head(fused.flatten(0, 1).index_select(0, texts["masked_at"]))
        return outputs

    def forward(self, batch: Batch) -> dict[str, dict[str, Tensor]]:
        """Encode each video once, and `read` it with the texts of each objective.

        Args:
            batch: What `data.stack_frames` gives, and under `texts` a batch for each kind of objective.

        Returns:
            What `read` gives, for each kind of objective.
        """
        video = self.encode_video(batch)
        return {kind: self.read(video, texts) for kind, texts in batch["texts"].items()}
