"""Captions to token ids, and those to embeddings, which are computed once."""

from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from data_tools.errors import BadSample, UserError
from ds_train.engines.touch_align.clip import KEY, ClipSizes
from ds_train.engines.touch_align.model import unit
from ds_train.engines.touch_align.text_assets import WEIGHTS
from ds_train.frozen import Frozen
from ds_train.toolkit.text import TOKENIZER, read_tokenizer, token_ids

Tokens = tuple[int, ...]
REMEMBERED = 1 << 17


class Captions:
    def __init__(self, assets: Path, sizes: ClipSizes) -> None:
        self._assets, self._sizes = assets, sizes
        self.tower = Frozen(assets / WEIGHTS, sizes.text_tower)
        self._remembered = lru_cache(REMEMBERED)(self._embed)

    @cached_property
    def tokenizer(self) -> Any:
        if not (path := self._assets / TOKENIZER).is_file():
            raise UserError(
                f"this model's CLIP ({KEY}) came without a tokenizer, so it reads only token files"
            )
        return read_tokenizer(path, self._sizes.text.max_position_embeddings)

    def tokens_of(self, fields: Mapping[str, Any]) -> Tokens:
        """Empty if the sample has no text."""
        config, tokens, caption = self._sizes.text, fields.get("tokens"), fields.get("caption")
        if not tokens:
            if not isinstance(caption, str | None):
                raise BadSample("its caption is not text")
            return self.encode(caption) if caption else ()
        is_list = isinstance(tokens, list) and len(tokens) <= config.max_position_embeddings
        if not is_list or not all(type(token) is int and 0 <= token < config.vocab_size for token in tokens):
            raise BadSample(f"its tokens do not fit a text tower of {config.vocab_size:,} ids")
        return tuple(tokens)

    def encode(self, text: str) -> Tokens:
        return tuple(token_ids(self.tokenizer, text))

    def embeddings(self, captions: Sequence[Tokens], device: torch.device) -> Tensor:
        rows = [self._remembered(tokens, device) for tokens in captions]
        return torch.stack(rows) if rows else torch.zeros(0, self._sizes.embedding, device=device)

    @torch.no_grad()
    def _embed(self, tokens: Tokens, device: torch.device) -> Tensor:
        """Alone, so that not even its last bit depends on what else a rank had yet to see."""
        tower, ids = self.tower.on(device), torch.tensor([tokens]).to(device, non_blocking=True)
        return unit(tower.text_projection(tower.text_model(input_ids=ids).last_hidden_state[0, -1]))
