"""A sample that needs a few frames of a remote record does not fetch the others."""

import random

from benchmarks import loaders
from data_tools.reader import Dataset
from data_tools.shards.record import Record
from ds_train.data.loader import training_batches
from ds_train.distributed.ranks import Ranks
from ds_train.task import Batcher
from tests.support.helpers import dataset_of
from tests.support.servers import web_server


def clips(folder, frame_bytes):
    noise = random.Random(0)
    records = [
        Record({"id": at}, [("bin", noise.randbytes(frame_bytes)) for _ in range(16)]) for at in range(8)
    ]
    return dataset_of(folder / "d", records)


class TwoFrames(Batcher):
    def __init__(self, error=0):
        self.error = error

    def frames_needed(self, sample, rng, context):
        return rng.choice(16, 2, replace=False) + self.error

    def prepare(self, sample, rng, context):
        return sample.fields, sample.read(sample.frames[at] for at in rng.choice(16, 2, replace=False))

    def collate(self, examples, rng, context):
        return {"examples": examples}

    def counts(self, batch):
        return {}


def batch(dataset, batcher):
    ((part,),) = training_batches(batcher, loaders.mixture_of(dataset), range(1, 2), Ranks())
    return part.batch


def test_reading_two_frames_fetches_two(tmp_path):
    local = clips(tmp_path, 1024)
    with web_server(tmp_path) as server:
        sample = Dataset(f"{server.url}/d")[3]
        names = sample.frames[2::10]
        assert sample.read(names * 2) == local[3].read(names * 2)
        assert server.take_counts() == (2, 2 * (512 + 1024))
        assert (sample.fields, sample.key) == (local[3].fields, local[3].key)
        assert server.take_counts() == (1, 1024)


def test_the_loader_fetches_the_frames_that_the_task_names(tmp_path):
    local = clips(tmp_path, 10_240)
    with web_server(tmp_path) as server:
        remote = Dataset(f"{server.url}/d")
        assert batch(remote, TwoFrames()) == batch(local, TwoFrames())
        assert server.take_counts()[1] == 8 * (1024 + 2 * (512 + 10_240))
        assert batch(remote, TwoFrames(error=1)) == batch(local, TwoFrames())  # Slower, but still right.


def test_records_too_small_to_repay_more_requests_come_whole(tmp_path):
    clips(tmp_path, 100)
    with web_server(tmp_path) as server:
        batch(Dataset(f"{server.url}/d"), TwoFrames())
        assert server.take_counts()[0] == 1
