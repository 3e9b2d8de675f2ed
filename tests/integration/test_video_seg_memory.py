"""Segmenting a video takes the memory of one chunk, however long it is."""

from ds_train.checkpoint.saved import SavedModel
from ds_train.distributed.ranks import Ranks
from ds_train.inference import predict_saved
from tests.support.datasets import video, write
from tests.support.engines import engine_of, export_of
from tests.support.helpers import SMALL_SEG
from tests.support.memory import peak_bytes


def predict(export, *arguments):
    return predict_saved(SavedModel.find(export), arguments, Ranks())


def test_a_long_video_takes_no_more_memory(referred, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    export = export_of(
        engine_of("video-seg/tiny", SMALL_SEG, referred / "train", tmp_path), tmp_path / "model"
    )

    def peak(length):
        arguments = [f"video={write('clip.mp4', video(length))}", "text=a", "overwrite=true"]
        return peak_bytes(predict, export, *arguments)

    short = peak(72)
    assert peak(216) < 1.2 * short
