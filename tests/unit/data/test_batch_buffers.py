import pickle
import time

import pytest
import torch

from benchmarks import loaders
from ds_train.data.batch_buffers import BatchBuffers
from tests.support.helpers import dataset_of, record


def test_tensors_arrive_with_their_values_types_and_strides():
    images = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    batch = {
        "images": images,
        "view": images[1, :, 2:],
        "half": torch.randn(3).bfloat16(),
        "mask": torch.tensor([True, False]).expand(3, 2),
        "empty": torch.empty(0, 4),
        "scalar": torch.tensor(7),
        "lazy": torch.randn(2, dtype=torch.cfloat).conj(),
    }
    buffers = BatchBuffers(2)
    sent = pickle.dumps(buffers.post(0, {**batch, "sparse": torch.eye(2).to_sparse(), "names": ["a"]}))
    buffers.post(1, torch.zeros(999))
    arrived = pickle.loads(sent)
    buffers.post(2, torch.zeros(999))  # The first buffer is used again.
    for name, tensor in batch.items():
        torch.testing.assert_close(arrived[name], tensor, rtol=0, atol=0, check_stride=True)
    assert arrived["view"].untyped_storage().data_ptr() == arrived["images"].data_ptr()
    assert torch.equal(arrived["sparse"].to_dense(), torch.eye(2)) and arrived["names"] == ["a"]


@pytest.mark.parametrize("workers", [1, 3])
def test_workers_that_run_ahead_overwrite_no_batch(tmp_path, workers, monkeypatch):
    monkeypatch.setattr(loaders, "SIZE", 8)
    dataset = dataset_of(tmp_path / "d", [record(at) for at in range(32)])
    expected = list(loaders.ours(loaders.mixture_of(dataset, epochs=4)))
    arrived = []
    for batch in loaders.ours(loaders.mixture_of(dataset, workers=workers, epochs=4)):
        arrived.append(batch)
        time.sleep(0.02)
    assert torch.equal(torch.stack(arrived), torch.stack(expected))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_batches_for_a_gpu_arrive_pinned():
    arrived = pickle.loads(pickle.dumps(BatchBuffers(1, pinned=True).post(0, torch.arange(9)[2:])))
    assert arrived.is_pinned() and arrived.cuda(non_blocking=True).tolist() == list(range(2, 9))
