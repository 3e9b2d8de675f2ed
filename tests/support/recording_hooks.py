"""Hooks that write down each call in the run folder. In a run named `failing`, the last rank's raises."""

import json

import torch

from data_tools.errors import UserError
from ds_train.checkpoint.saved import SavedModel
from tests.support.faulty import is_last_rank


def record(event, moment, **more):
    with (event.folder / f"calls-{event.rank}.jsonl").open("a") as file:
        print(json.dumps({"moment": moment, "step": event.step, **event.metrics, **more}), file=file)


def after_step(event):
    record(event, "step")
    torch.rand(3)  # This must not change the run.
    with event.evaluating() as model:
        event.log(gain_size=model.gain.numel())
    if event.folder.name == "failing" and event.step == 3 and is_last_rank():
        raise UserError("the hook objects")


def after_evaluation(event):
    record(event, "evaluation")


def after_save(event):
    record(event, "save", header_step=SavedModel.open(event.checkpoint).header["step"])
