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
        self.swin = VideoSwin(SWIN_SIZES[config.size], config.drop_path)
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


class ReadoutLayer(bert.BertLayer):
    """BERT's last layer, which can skip the video's positions, since no head reads them."""

    def forward(self, hidden: Tensor, mask: Tensor, start: int) -> Tensor:
        """Compute the outputs from position `start` on.

        Args:
            hidden: [pairs, length, width].
            mask: bool [pairs, 1, 1, length], false on padding.
            start: The first position that gets a query.

        Returns:
            [pairs, length - start, width].
        """
        attention = self.attention.self
        kept = hidden[:, start:]
        query, key, value = (
            part.unflatten(-1, (attention.num_attention_heads, -1)).transpose(1, 2)
            for part in (attention.query(kept), attention.key(hidden), attention.value(hidden))
        )
        dropout = attention.dropout.p if self.training else 0.0
        context = functional.scaled_dot_product_attention(query, key, value, mask, dropout)
        return self.feed_forward_chunk(self.attention.output(context.transpose(1, 2).flatten(2), kept))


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
            text_mask: bool [pairs, text tokens], false on padding.
            keep_video: Whether to put the video's outputs before the text's.

        Returns:
            [pairs, text tokens, width], unless the video is kept.
        """
        hidden = torch.cat([video, text], dim=1)
        mask = functional.pad(text_mask, (video.shape[1], 0), value=True)[:, None, None]
        *inner, last = self.layer
        for layer in inner:
            hidden = layer(hidden, mask)
        return last(hidden, mask, 0 if keep_video else video.shape[1])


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

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Fuse each video with its candidate texts. The one pass serves both pretraining losses.

        Args:
            batch: What `data.stack_frames` and `Texts.batch` give, `candidates` as [videos, candidates], and
                in pretraining `masked_at`.

        Returns:
            `match` as [videos, candidates, outputs], and in pretraining `mlm` as [masked words, vocabulary].
        """
        candidates = batch["candidates"]
        video = self.encode_video(batch)[:, None].expand(-1, candidates.shape[1], -1, -1).flatten(0, 1)
        # index_select, unlike indexing, has a backward pass that is deterministic on the CPU.
        text = self.encode_text(batch).index_select(0, candidates.flatten())
        fused = self.fusion(video, text, batch["text_mask"][candidates.flatten()])
        outputs = {"match": self.match(fused).unflatten(0, candidates.shape)}
        if "masked_at" in batch:
            assert self.mlm_head is not None
            outputs["mlm"] = self.mlm_head(fused.flatten(0, 1).index_select(0, batch["masked_at"]))
        return outputs
