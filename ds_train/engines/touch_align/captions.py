"""Tokenize captions, and embed them with the frozen text tower."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from data_tools.errors import BadSample, UserError
from ds_train.engines.touch_align.assets import KEY, TEXT_WEIGHTS, ClipSizes
from ds_train.engines.touch_align.model import unit
from ds_train.frozen import Frozen
from ds_train.toolkit.text import TOKENIZER, read_tokenizer, token_ids

Tokens = tuple[int, ...]
# The most captions that pass the text tower at once.
_BATCH = 256


class Captions:
    """A model's tokenizer and frozen text tower."""

    def __init__(self, assets: Path, sizes: ClipSizes) -> None:
        self._assets = assets
        self._sizes = sizes
        self.tower = Frozen(assets / TEXT_WEIGHTS, sizes.text_tower)

    @cached_property
    def tokenizer(self) -> Any:
        """The saved tokenizer. It is opened on first use, since a model may have none."""
        path = self._assets / TOKENIZER
        if not path.is_file():
            raise UserError(
                f"this model's CLIP ({KEY}) came without a tokenizer, so it reads only token files"
            )
        return read_tokenizer(path, self._sizes.text.max_position_embeddings)

    def tokens_of(self, fields: Mapping[str, Any]) -> Tokens:
        """Return a sample's `tokens`, or else its tokenized `caption`, or else nothing."""
        config = self._sizes.text
        tokens, caption = fields.get("tokens"), fields.get("caption")
        if not tokens:
            if not isinstance(caption, str | None):
                raise BadSample("its caption is not text")
            return self.encode(caption) if caption else ()
        is_list = isinstance(tokens, list) and len(tokens) <= config.max_position_embeddings
        if not is_list or not all(type(token) is int and 0 <= token < config.vocab_size for token in tokens):
            raise BadSample(f"its tokens do not fit a text tower of {config.vocab_size:,} ids")
        return tuple(tokens)

    def encode(self, text: str) -> Tokens:
        """Return a text's token ids, with its start and end."""
        return tuple(token_ids(self.tokenizer, text))

    def embeddings(self, captions: Sequence[Tokens], device: torch.device) -> Tensor:
        """Return the unit embeddings of tokenized captions, as [captions, embedding].

        Nothing is kept between calls. A caption's last bits depend on the others in its batch, so a cache
        would make them depend on which micro-batches a rank had seen.
        """
        if not captions:
            return torch.zeros(0, self._sizes.embedding, device=device)
        distinct = sorted(dict.fromkeys(captions), key=len)
        batches = [distinct[start : start + _BATCH] for start in range(0, len(distinct), _BATCH)]
        embeddings = torch.cat([self._embed(batch, device) for batch in batches])
        row_of = {tokens: row for row, tokens in enumerate(distinct)}
        rows = torch.tensor([row_of[tokens] for tokens in captions])
        return embeddings[rows.to(device, non_blocking=True)]

    @torch.no_grad()
    def _embed(self, captions: Sequence[Tokens], device: torch.device) -> Tensor:
        """Embed one batch. Attention is causal, so the padding after a caption needs no mask."""
        tower = self.tower.on(device)
        ids = pad_sequence([torch.tensor(tokens) for tokens in captions], batch_first=True)
        last = torch.tensor([len(tokens) - 1 for tokens in captions]).to(device, non_blocking=True)
        hidden = tower.text_model(input_ids=ids.to(device, non_blocking=True)).last_hidden_state
        return unit(tower.text_projection(hidden[torch.arange(len(ids), device=device), last]))
