"""A task with enough trained and frozen weights for each of thousands of ranks to have a share of both."""

from typing import Any

import torch
from torch import nn

from ds_train.config import Recipe
from ds_train.task import Engine, Outcome

_WIDTH = 2048


class WideEngine(Engine[Recipe]):
    """Three wide layers, the first of them frozen, that learn to output zeros."""

    def build_model(self) -> nn.Module:
        frozen = nn.Linear(_WIDTH, _WIDTH).requires_grad_(False)
        return nn.Sequential(frozen, nn.Linear(_WIDTH, _WIDTH), nn.Linear(_WIDTH, _WIDTH))

    def prepare(self, sample: Any, rng: Any, context: Any) -> Any:
        return torch.tensor(rng.normal(size=_WIDTH), dtype=torch.float32)

    def collate(self, examples: Any, rng: Any, context: Any) -> Any:
        return {"inputs": torch.stack(examples)}

    def weights(self, context: Any) -> dict[str, float]:
        return {"square": 1.0}

    def counts(self, batch: Any) -> dict[str, Any]:
        return {"square": len(batch["inputs"])}

    def losses(self, model: Any, batch: Any) -> Outcome:
        return Outcome({"square": model(batch["inputs"]).square().sum()})


RECIPE = Recipe
ENGINE = WideEngine
