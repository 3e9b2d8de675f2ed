"""One tiny video-text model learns four tasks from scratch, and is scored on held-out generated clips."""

import json
import re

import numpy as np
import pytest

from data_tools.reader import Dataset
from tests.support.helpers import command
from tests.support.learning import metrics_of, train

pytestmark = pytest.mark.full


def described(caption):
    """The colour, shape and direction of each thing in a caption, in either order."""
    return sorted(re.findall(r"(\w+) (\w+) moves (\w+)", caption))


def test_one_model_answers_chooses_captions_and_retrieves(tmp_path):
    command("ds-shard", "generate", "video-text", tmp_path / "data", "--train=24576", timeout=900)
    run, val = tmp_path / "run", tmp_path / "data" / "val"
    train("video-text/tiny-multitask", run, f"data.train={tmp_path / 'data' / 'train'}", ranks=1)
    metrics = metrics_of(run, val)

    truths = {sample.fields["id"]: described(sample.fields["caption"]) for sample in Dataset(val)}
    rows = map(
        json.loads, command("ds-train", "predict", run, f"data={val}", timeout=900).stdout.splitlines()
    )
    is_right = [described(row["caption"]) == truths[row["id"]] for row in rows]
    print("captions with both things wholly right:", np.mean(is_right))

    assert len(is_right) == 512 and np.mean(is_right) >= 0.8
    assert metrics["open_qa_accuracy"] >= 0.8 and metrics["choice_by_matching_accuracy"] >= 0.8
    assert metrics["r@1"] >= 60  # Only the caption's own clip counts, though another may fit it too.
