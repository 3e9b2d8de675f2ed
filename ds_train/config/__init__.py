"""The keys that every recipe takes, and the types from which a task makes its own.

A task subclasses `Recipe`, and adds a `Section` for each group of its own keys.
"""

from ds_train.config.checkpoint import Checkpoint
from ds_train.config.data import Data, DatasetEntry, Remote
from ds_train.config.evaluation import Eval
from ds_train.config.log import Log
from ds_train.config.optim import Optim
from ds_train.config.recipe import Recipe
from ds_train.config.run import Run
from ds_train.config.section import IgnoredKeys, Section, check_heads
from ds_train.config.train import Train
from ds_train.config.weights import Init, Lora
from ds_train.util.field_types import (
    DatasetPath,
    Interval,
    Listed,
    LocalPath,
    OneOrMore,
    Probability,
    StepRange,
    split_list,
    step_range,
)

__all__ = [
    "Checkpoint",
    "Data",
    "DatasetEntry",
    "DatasetPath",
    "Eval",
    "IgnoredKeys",
    "Init",
    "Interval",
    "Listed",
    "LocalPath",
    "Log",
    "Lora",
    "OneOrMore",
    "Optim",
    "Probability",
    "Recipe",
    "Remote",
    "Run",
    "Section",
    "StepRange",
    "Train",
    "check_heads",
    "split_list",
    "step_range",
]
