"""The toy task with one fault, chosen by the name of the run's folder."""

import os
import random
import signal
from dataclasses import replace

import numpy as np
import psutil
import torch

from data_tools.errors import UserError
from data_tools.storage import waiting
from tests.support.toy import ToyEngine
from tests.support.toy_config import ToyRecipe

STEP = 6


def is_last_rank():
    return int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1


def object_to_it(*_):
    raise UserError("a block objects")


def fill_disk_under(path):
    """Point this process's open file at /dev/full, where every write fails as on a full disk."""
    for file in psutil.Process().open_files():
        if file.path == str(path):
            with open("/dev/full", "wb") as full:  # noqa: PTH123
                os.dup2(full.fileno(), file.fd)


class FaultyEngine(ToyEngine):
    """The name of the run's folder says what goes wrong, on the last rank alone and at `STEP`."""

    def is_armed(self, fault):
        folder = self.recipe.run.dir
        return folder.name.split(".")[0] == fault and not folder.with_name(f"{folder.name}.mended").exists()

    def strikes(self, fault, step, at=STEP):
        return self.is_armed(fault) and step == at and is_last_rank()

    def prepare(self, sample, rng, context):
        row, values = super().prepare(sample, rng, context)
        if self.recipe.run.dir.name.startswith("globals"):
            values = values + torch.rand(()).item() + np.random.rand() + random.random()
        return row, values

    def collate(self, examples, rng, context):
        batch = super().collate(examples, rng, context)
        if self.recipe.run.dir.name.startswith("globals"):
            batch["inputs"] += torch.rand(()) + np.random.rand() + random.random()
        if self.strikes("collate", batch["step"]):
            raise ZeroDivisionError("a bug in collate")
        if self.strikes("stuck", batch["step"]):
            (self.recipe.run.dir / "STOP").touch()
            waiting.sleep(600)  # As for a store that is down.
        if self.strikes("worker", batch["step"]):
            os.kill(os.getpid(), signal.SIGKILL)
        return batch

    def counts(self, batch):
        counts = super().counts(batch)
        if self.recipe.run.dir.name == "empty" or (
            self.recipe.run.dir.name == "gap" and batch["step"] in (0, 2)
        ):
            return dict.fromkeys(counts, 0)
        return {"main": counts["main"]} if self.strikes("count", batch["step"]) else counts

    def losses(self, model, batch):
        step = batch["step"]
        if self.recipe.run.dir.name.startswith("globals"):
            batch["inputs"] = batch["inputs"] + np.random.rand() + random.random()
        if self.is_armed("inside") and step == STEP:
            batch["rows"].tolist()  # This ends a dry run.
            model.module.blocks[1][1].register_forward_hook(object_to_it)
        outcome = super().losses(model, batch)
        if self.is_armed("log") and step == STEP:
            fill_disk_under(self.recipe.run.dir / "metrics.jsonl")
        if self.strikes("diverged", min(step, STEP)):
            return replace(outcome, sums={**outcome.sums, "main": outcome.sums["main"] * float("nan")})
        if self.strikes("forward", step) or self.strikes("evaluation", step, at=0):
            raise UserError("the model objects")
        if self.strikes("keys", step):
            return replace(outcome, measures={"other_row": outcome.measures["mean_row"]})
        if self.strikes("sum", step):
            return replace(outcome, sums={"main": outcome.sums["main"]})
        return outcome

    def preview(self, model, evaluation, count):
        if self.strikes("preview", 0, at=0):
            raise UserError("no picture")
        return np.zeros((4, 4, 3), np.uint8)

    def absorb(self, model, statistics):
        super().absorb(model, statistics)
        if self.strikes("absorb", STEP):
            raise UserError("half absorbed")


RECIPE, ENGINE = ToyRecipe, FaultyEngine
