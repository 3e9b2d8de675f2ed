from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader

from benchmarks import loaders
from data_tools.reader import Dataset
from ds_train.data.loader import step_jobs
from ds_train.data.sampler import ResumableSampler
from ds_train.distributed.ranks import Ranks
from tests.support.helpers import dataset_of, record
from tests.support.servers import web_server


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    records = [record(at, frames=2, label=at, note=None) for at in range(70)]
    return dataset_of(tmp_path_factory.mktemp("sampler") / "d", records, shard_records=20)


def label_of(sample):
    return sample.fields["label"]


def test_a_dataloader_batches_samples_as_they_are(dataset):
    batch = next(iter(DataLoader(dataset, batch_size=3)))
    assert batch["label"].tolist() == [label_of(dataset[row]) for row in range(3)]
    assert batch["pictures"].shape == (3, 2, 32, 40, 3)
    assert torch.equal(batch["pictures"][2, 1], torch.from_numpy(dataset[2].pictures([1])[0]))


def test_the_order_is_the_trainers(dataset):
    mixture = loaders.mixture_of(dataset, ranks=2, epochs=2)
    sampler = ResumableSampler(dataset, 16, 8, seed=mixture.recipe.run.seed, rank=1, world_size=2)
    jobs = [job for step in range(1, 9) for job in step_jobs(mixture, step, Ranks(rank=1, world=2))]
    assert [*sampler, *sampler] == [[pick.row for pick in job.picks] for job in jobs]


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_a_loop_resumes_on_other_ranks_with_each_sample_once(dataset):
    def loader(sampler, **options):
        return DataLoader(dataset.map(label_of), batch_sampler=sampler, **options)

    first = loader(ResumableSampler(dataset, 10, 5), num_workers=2)
    seen = list(islice(first, 3 * first.batch_sampler.accumulation))
    for rank in range(2):
        sampler = ResumableSampler(dataset, 10, 5, rank=rank, world_size=2)
        sampler.set_step(3)
        sampler.set_epoch(0)
        assert len(sampler) == 4
        seen += loader(sampler)
        assert len(sampler) == 7
    assert sorted(torch.cat(seen).tolist()) == list(range(70))


def test_a_remote_batch_is_fetched_together(tmp_path):
    dataset_of(tmp_path / "d", [record(at, label=at) for at in range(8)])
    with web_server(tmp_path) as server:
        (labels,) = DataLoader(Dataset(f"{server.url}/d").map(label_of), batch_size=8)
        assert sorted(labels.tolist()) == list(range(8))
        assert server.take_counts()[0] == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"global_batch": 10, "world_size": 4}, "must be a multiple"),
        ({"global_batch": 80}, "70 samples do not fill"),
        ({"global_batch": 8, "group": "stills"}, "has no stills, only clips"),
        ({"global_batch": 8, "rank": 1}, "rank 1 is not one of 1"),
    ],
)
def test_impossible_settings_are_refused(dataset, options, message):
    with pytest.raises(ValueError, match=message):
        ResumableSampler(dataset, **options)
