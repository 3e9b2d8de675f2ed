"""The video-seg learning targets, as a user runs them."""

import math

import pytest

from data_tools.generators import referred_shapes
from tests.support.helpers import command, dataset_of, rows_of
from tests.support.learning import metrics_of, train

pytestmark = pytest.mark.full


def j_and_f(run, data):
    return metrics_of(run, data)["j_and_f"]


def swapped(folder, count):
    """The held-out clips, in which each object has the next one's sentence."""
    clips = [referred_shapes.make_clip(f"val-0-{number:06d}") for number in range(count)]
    for clip in clips:
        sentences = [one["caption"] for one in clip.annotations]
        for annotation, sentence in zip(clip.annotations, [*sentences[1:], sentences[0]], strict=True):
            annotation["caption"] = sentence
    return dataset_of(folder, clips).path


@pytest.fixture(scope="module")
def real(shared, tmp_path_factory):
    out = tmp_path_factory.mktemp("real") / "clips"
    command("ds-shard", "pack", "ref-youtube-vos", shared / "data" / "video-masks", out)
    return out


def test_generated_clips_are_segmented_by_their_sentences(tmp_path):
    command("ds-shard", "generate", "video-seg", tmp_path, "--val", 256)
    train(
        "video-seg/tiny", tmp_path / "run", *(f"data.{name}={tmp_path / name}" for name in ("train", "val"))
    )
    score = j_and_f(tmp_path / "run", tmp_path / "val")
    assert score > 60 and j_and_f(tmp_path / "run", swapped(tmp_path / "swapped", 256)) <= score / 2


def test_real_clips_are_fitted(real, tmp_path):
    train("video-seg/tiny", tmp_path, f"data.train={real}", f"data.val={real}", "train.steps=400")
    assert j_and_f(tmp_path, real) > 70


def test_swin_tiny_and_roberta_base_take_steps_at_full_resolution(real, tmp_path):
    settings = ["train.steps=2", "train.global_batch=1", "train.checkpoint_activations=true", "log.every=1"]
    settings += ["precision=fp32"]  # Few CPUs have fast bf16.
    train(
        "video-seg/joint",
        tmp_path,
        f"data.train={real}",
        "model.video.weights=null",
        "data.workers=0",
        "checkpoint.keep_highest=[]",
        *settings,
        ranks=1,
    )
    rows = rows_of(tmp_path)
    assert len(rows) == 2 and all(0 < row["grad_norm"] < math.inf and "skipped" not in row for row in rows)
