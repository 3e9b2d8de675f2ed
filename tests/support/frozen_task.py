"""The toy task with enough frozen weights, and a large enough asset, for a run to store them once."""

import numpy as np
import torch
from torch import nn

from tests.support.toy import WIDTH, ToyEngine, ToyModel
from tests.support.toy_config import ToyRecipe, toy_recipe

ROWS = 600_001  # Odd, so that ZeRO-3 pads the table.
ASSET_BYTES = 1 << 20


class FrozenRecipe(ToyRecipe):
    # The step from which `absorb` changes a frozen layer, as it would a moving average.
    drifts_from: int | None = None
    freezes_head: bool = False


class FrozenModel(ToyModel):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(ROWS, WIDTH).requires_grad_(False)
        self.tied_table = self.table
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, inputs):
        rows = torch.tensor([0, ROWS // 2, ROWS - 1], device=inputs.device)
        return super().forward(inputs + self.table(rows).sum(0))


class FrozenEngine(ToyEngine):
    @classmethod
    def write_assets(cls, recipe, origins, folder):
        (folder / "network.bin").write_bytes(np.random.default_rng(0).bytes(ASSET_BYTES))

    def build_model(self):
        model = FrozenModel()
        model.main.requires_grad_(not self.recipe.freezes_head)
        return model

    def initialize(self, name, tensor, generator):
        super().initialize(name, tensor, generator)
        if name == "table.weight":  # As a model that was published in bf16.
            tensor.copy_(tensor.bfloat16())
        if self.recipe.loads_natively:  # So that a weight which is not loaded shows in the loss.
            tensor.zero_()

    def absorb(self, model, statistics):
        super().absorb(model, statistics)
        model.steps += 1
        if self.recipe.drifts_from and model.steps >= self.recipe.drifts_from:
            model.frozen.weight.data.mul_(0.5)


def frozen_recipe(clips, folder, drifts_from=None, freezes_head=False, **changes):
    """Five steps, each of them saved and kept."""
    changes = {"train": {"steps": 5}, "checkpoint": {"every": 1, "keep": 9}, **changes}
    values = toy_recipe(clips, folder, task=__name__, **changes).model_dump(exclude_unset=True)
    return FrozenRecipe.model_validate(values | {"drifts_from": drifts_from, "freezes_head": freezes_head})


RECIPE, ENGINE = FrozenRecipe, FrozenEngine
