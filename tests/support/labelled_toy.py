"""The toy task with each sample's `target` as its label. The inputs of `heavy_row` are infinite."""

import math

import torch

from ds_train.task import Outcome
from tests.support.toy import ToyEngine
from tests.support.toy_config import ToyRecipe


class LabelledEngine(ToyEngine):
    def prepare(self, sample, rng, context):
        row, values = super().prepare(sample, rng, context)
        return row, values * (math.inf if row == self.recipe.heavy_row else 1), sample.fields["target"]

    def collate(self, examples, rng, context):
        batch = super().collate([example[:2] for example in examples], rng, context)
        return batch | {"targets": torch.tensor([example[2] for example in examples])}

    def losses(self, model, batch):
        main, rare, gain = model(batch["inputs"])
        errors = {"main": main * gain - batch["targets"], "rare": rare[batch["is_rare"]]}
        return Outcome({term: error.square().sum() for term, error in errors.items()})


RECIPE, ENGINE = ToyRecipe, LabelledEngine
