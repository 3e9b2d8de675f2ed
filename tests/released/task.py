"""The task of the released runs. It uses only the public API, so this file must never need a change."""

import torch
from torch import nn

from data_tools.errors import BadSample
from ds_train.config import Recipe
from ds_train.task import Engine, Outcome, ParameterGroup

WIDTH = 7  # Odd, so that no parameter divides evenly between ranks.
UNUSABLE_ROW = 3


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.first = nn.Linear(WIDTH, WIDTH)
        self.second = nn.Linear(WIDTH, WIDTH)
        self.second.weight = self.first.weight
        self.dropout = nn.Dropout(0.1)
        self.head = nn.Linear(WIDTH, WIDTH)
        self.register_buffer("mean", torch.zeros(WIDTH))
        self.register_buffer("updates", torch.zeros((), dtype=torch.int64))

    def forward(self, inputs):
        hidden = self.frozen((inputs - self.mean).to(self.head.weight.dtype))
        hidden = self.dropout(self.first(hidden).tanh())
        return self.head(self.second(hidden).tanh()).float()


class Reconstruction(Engine):
    """Reconstructs a noisy strip from the middle of each picture."""

    def build_model(self):
        return Model()

    @classmethod
    def write_assets(cls, recipe, origins, folder):
        (folder / "width.txt").write_text(f"{WIDTH}\n")

    def initialize(self, name, tensor, generator):
        tensor.normal_(0, 0.3, generator=generator)

    def parameter_group(self, name):
        if name.startswith("head."):
            return ParameterGroup("head", lr_scale=2.0, decay=False)
        return ParameterGroup("body")

    def prepare(self, sample, rng, context):
        if context.training and sample.row == UNUSABLE_ROW:
            raise BadSample("made to fail")
        (picture,) = sample.pictures([0])
        strip = picture[len(picture) // 2, 10 : 10 + WIDTH, 0] / 128 - 1
        return torch.tensor(strip + rng.normal(0, 0.1, WIDTH), dtype=torch.float32)

    def collate(self, examples, rng, context):
        return {"inputs": torch.stack(examples)}

    def weights(self, context):
        return {"error": 1.0}

    def counts(self, batch):
        return {"error": len(batch["inputs"])}

    def losses(self, model, batch):
        inputs = batch["inputs"]
        statistics = {"sum": inputs.sum(0), "count": inputs.new_tensor(len(inputs))}
        return Outcome({"error": (model(inputs) - inputs).square().sum()}, statistics=statistics)

    def absorb(self, model, statistics):
        model.mean.lerp_(statistics["sum"] / statistics["count"], 0.1)
        model.updates += 1


RECIPE, ENGINE = Recipe, Reconstruction
