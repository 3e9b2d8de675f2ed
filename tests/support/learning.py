"""Whole commands, for the runs that must learn something."""

import json

from data_tools.util.parallel import available_cores
from tests.support.helpers import at_most, command


def train(recipe, folder, *settings, ranks=2):
    ranks = at_most(min(ranks, available_cores()))
    command("ds-train", "train", recipe, f"run.dir={folder}", *settings, "--ranks", ranks, timeout=5400)


def metrics_of(run, data):
    found = json.loads(command("ds-train", "eval", run, f"data.val={data}", timeout=900).stdout)[data.name]
    print(data.name, found)
    return found
