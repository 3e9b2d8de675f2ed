"""A task small enough to run at every stage and precision, with what the core must get right for any task:
uneven counts, a head that some steps leave idle, frozen and tied weights, dropout and a running average."""

import time

import numpy as np
import torch
from torch import nn

from data_tools.errors import BadSample
from ds_train.task import Engine, Outcome, ParameterGroup
from tests.support import mishaps
from tests.support.toy_config import ToyRecipe

WIDTH = 7  # Odd, so that no parameter divides evenly between ranks.


class ToyModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Dropout(0.1)) for _ in "abc"
        )
        self.blocks[2][0].weight = self.blocks[1][0].weight
        self.main, self.rare = nn.Linear(WIDTH, 1), nn.Linear(WIDTH, 1)
        self.gain = nn.Parameter(torch.ones(1))
        self.register_buffer("mean", torch.zeros(WIDTH))

    def forward(self, inputs):
        hidden = self.frozen((inputs - self.mean).to(self.gain.dtype))
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.main(hidden)[:, 0].float(), self.rare(hidden)[:, 0].float(), self.gain.float() * 1


class ToyEngine(Engine):
    def build_model(self):
        model = ToyModel()
        if self.recipe.ballast:
            model.register_buffer("ballast", torch.zeros(self.recipe.ballast))
        return model

    def initialize(self, name, tensor, generator):
        tensor.normal_(0, 0.3, generator=generator)

    def parameter_group(self, name):
        if name.startswith("rare."):
            return ParameterGroup("rare", lr_scale=2.0, terms=("rare",))
        return ParameterGroup("body", decay=not name.endswith("bias"))

    def blocks(self, model):
        return model.blocks

    def prepare(self, sample, rng, context):
        time.sleep(self.recipe.sample_seconds)
        if sample.row in self.recipe.undecodable:
            raise BadSample("made to fail")
        return sample.row, np.random.default_rng(sample.row).normal(size=WIDTH) + rng.normal(0, 0.1, WIDTH)

    def collate(self, examples, rng, context):
        rows = torch.tensor([row for row, _ in examples])
        inputs = torch.tensor(np.stack([values for _, values in examples]), dtype=torch.float32)
        step = round(context.progress * self.recipe.train.steps) + 1 if context.training else 0
        return {"rows": rows, "inputs": inputs, "is_rare": rows % 12 == 0, "step": step}

    def weights(self, context):
        return {"main": 1.0, "rare": 0.5}

    def counts(self, batch):
        return {"main": len(batch["rows"]), "rare": int(batch["is_rare"].sum())}

    def losses(self, model, batch):
        inputs, rows = batch["inputs"], batch["rows"].tolist()  # This ends a dry run, before any mishap.
        mishaps.strike(self.recipe, batch["step"])
        time.sleep(self.recipe.step_seconds / self.recipe.train.micro_batches)
        main, rare, gain = model(inputs)
        sums = {
            "main": (main * gain - inputs[:, 0]).square().sum(),
            "rare": (rare - inputs[:, 1])[batch["is_rare"]].square().sum(),
        }
        if self.recipe.heavy_row is not None:
            sums = {term: total * 0 for term, total in sums.items()}
            sums["main"] = sums["main"] + gain.sum() * sum(
                4096 if row == self.recipe.heavy_row else 1 for row in rows
            )
        if set(rows) & set(self.recipe.infinite_loss):
            sums["main"] = sums["main"] + float("inf")
        if set(rows) & set(self.recipe.nan_gradient):
            sums["main"] = sums["main"] + (main[0] * 0).sqrt()
        statistics = {"sum": inputs.sum(0), "count": inputs.new_tensor(len(inputs))}
        return Outcome(sums, {"mean_row": (batch["rows"].sum(), len(rows))}, statistics)

    def absorb(self, model, statistics):
        model.mean.lerp_(statistics["sum"] / statistics["count"], 0.1)


RECIPE, ENGINE = ToyRecipe, ToyEngine
