"""Tokenize captions, and embed each distinct one once with the frozen text tower."""

from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from data_tools.errors import BadSample, UserError
from ds_train.engines.touch_align.assets import KEY, TEXT_WEIGHTS, ClipSizes
from ds_train.engines.touch_align.model import unit
from ds_train.frozen import Frozen
from ds_train.toolkit.text import TOKENIZER, read_tokenizer, token_ids

Tokens = tuple[int, ...]
CACHED_CAPTIONS = 1 << 17


class Captions:
    """A model's tokenizer and frozen text tower, with a cache of the embeddings."""

    def __init__(self, assets: Path, sizes: ClipSizes) -> None:
        self._assets = assets
        self._sizes = sizes
        self.tower = Frozen(assets / TEXT_WEIGHTS, sizes.text_tower)
        self._cached_embedding = lru_cache(CACHED_CAPTIONS)(self._embed)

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
        """Return the unit embeddings of tokenized captions, as [captions, embedding]."""
        rows = [self._cached_embedding(tokens, device) for tokens in captions]
        return torch.stack(rows) if rows else torch.zeros(0, self._sizes.embedding, device=device)

    @torch.no_grad()
    def _embed(self, tokens: Tokens, device: torch.device) -> Tensor:
        """Embed one caption alone, so that not even its last bit depends on a rank's other captions."""
        tower = self.tower.on(device)
        ids = torch.tensor([tokens]).to(device, non_blocking=True)
        return unit(tower.text_projection(tower.text_model(input_ids=ids).last_hidden_state[0, -1]))
