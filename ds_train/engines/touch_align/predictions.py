"""What `predict` gives for embedded touches: a file of them, or each one's nearest captions."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from data_tools.errors import UserError
from data_tools.util.files import text_lines
from data_tools.util.lists import MAX_ENTRY_LENGTH
from ds_train.engines.touch_align.captions import Captions, Tokens
from ds_train.engines.touch_align.config import PredictOptions
from ds_train.toolkit.outputs import check_free, output_file

MAX_CAPTIONS = 100_000


class Embedded(NamedTuple):
    fields: dict[str, Any]
    kind: str
    # The sensor whose tokens were used.
    sensor: str
    features: np.ndarray

    @property
    def embedding(self) -> np.ndarray:
        return self.features / np.linalg.norm(self.features)


def check_output(options: PredictOptions) -> None:
    if options.out and options.out.suffix.lower() != ".npz":
        raise UserError(f"{options.out}: embeddings are written as an .npz file; give it that ending")
    if options.out:
        check_free(options.out, options.overwrite)


def write_embeddings(out: Path, samples: Sequence[Embedded]) -> dict[str, Any]:
    arrays: dict[str, Any] = {
        "embeddings": [one.embedding for one in samples],
        "features": [one.features for one in samples],
        "ids": [str(one.fields.get("id", "")) for one in samples],
        "kinds": [one.kind for one in samples],
        "sensors": [one.sensor for one in samples],
    }
    with output_file(out) as file:
        np.savez(file, **arrays)
    return {"out": str(out), "samples": len(samples)}


def listed_captions(path: Path, captions: Captions) -> dict[Tokens, str]:
    found: dict[Tokens, str] = {}
    for number, text in text_lines(path, MAX_ENTRY_LENGTH):
        found.setdefault(captions.encode(text), text.strip())
        if len(found) > MAX_CAPTIONS:
            raise UserError(f"{path}, line {number}: over the limit of {MAX_CAPTIONS:,} captions")
    if not found:
        raise UserError(f"{path}: is empty; write one caption on each line")
    return found


def own_captions(samples: Sequence[Embedded], captions: Captions) -> dict[Tokens, str]:
    found = {captions.tokens_of(one.fields): one.fields.get("caption") for one in samples}
    return {
        tokens: text or captions.tokenizer.decode(tokens).strip() for tokens, text in found.items() if tokens
    }


def nearest(
    samples: Sequence[Embedded],
    candidates: dict[Tokens, str],
    captions: Captions,
    top: int,
    device: torch.device,
) -> Iterator[dict[str, Any]]:
    texts, embeddings = list(candidates.values()), captions.embeddings(list(candidates), device).cpu().numpy()
    for one in samples:
        scores = embeddings @ one.embedding
        best = [
            {"caption": texts[at], "score": round(float(scores[at]), 4)}
            for at in np.argsort(-scores, kind="stable")[:top]
        ]
        yield {"id": one.fields.get("id"), "kind": one.kind, "sensor": one.sensor, "captions": best}
