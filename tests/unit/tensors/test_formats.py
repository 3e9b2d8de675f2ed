import os
import zipfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from data_tools.errors import UserError
from data_tools.sources.touch.token_files import text_fields
from data_tools.util.tensor_types import BFLOAT16
from ds_train.tensors.formats.safetensors_file import write_safetensors
from ds_train.tensors.formats.torch_reader import TorchFile
from ds_train.tensors.formats.torch_writer import write_torch_file
from ds_train.tensors.formats.weight_files import open_tensors
from ds_train.tensors.stored import concatenate, in_memory
from tests.support.helpers import flip_byte

SAVERS = {
    "weights.pt": torch.save,
    "old-format.pt": partial(torch.save, _use_new_zipfile_serialization=False),
    "weights.safetensors": save_file,
}


class Payload:
    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return os.mkdir, (str(self.folder),)


@pytest.mark.parametrize("name", SAVERS)
def test_tensors_read_as_torch_wrote_them(tmp_path, name):
    base = torch.randn(6, 4)
    tensors = {
        str(dtype): (base * 9).to(dtype)
        for dtype in (torch.float32, torch.half, torch.bfloat16, torch.long, torch.bool)
    }
    tensors |= {"scalar": torch.tensor(2.5), "empty": torch.zeros(0, 3)}
    if name.endswith(".pt"):
        tensors |= {"view": base.T[1:, ::2], "parameter": torch.nn.Parameter(base)}
    SAVERS[name](tensors, tmp_path / name)
    stored = open_tensors(tmp_path / name)
    assert stored.keys() == tensors.keys()
    for key, tensor in tensors.items():
        expected = (tensor.float() if tensor.is_floating_point() else tensor).detach().numpy()
        np.testing.assert_array_equal(stored[key].whole(), expected, strict=True)
        np.testing.assert_array_equal(stored[key].read(2, 5), expected.ravel()[2:5])


def test_a_weights_file_cannot_run_code(tmp_path):
    torch.save(
        {"meta": Payload(tmp_path / "ran"), "state_dict": {"weight": torch.ones(2)}}, tmp_path / "weights.pth"
    )
    assert open_tensors(tmp_path / "weights.pth")["weight"].whole().tolist() == [1, 1]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize("size", [0, 2000])
def test_a_cut_file_is_named(tmp_path, name, size):
    SAVERS[name]({"weight": torch.ones(999)}, tmp_path / name)
    os.truncate(tmp_path / name, size)
    with pytest.raises(UserError, match=f"{name}: damaged"):
        open_tensors(tmp_path / name)


def test_written_files_open_in_torch_and_safetensors(tmp_path):
    base = torch.randn(1500, 1000)  # More than one chunk.
    tensors = {str(dtype): (base[:3] * 9).to(dtype) for dtype in (torch.bfloat16, torch.long, torch.bool)}
    tensors |= {
        "fp8": base[0, :3].to(torch.float8_e4m3fn),
        "scalar": torch.tensor(2.5),
        "empty": torch.zeros(0, 3),
    }
    tensors |= {"large": base, "tied": base, "transposed": base.T}
    torch.save(tensors, tmp_path / "source.pt")
    stored = open_tensors(tmp_path / "source.pt")
    write_torch_file(tmp_path / "copy.pt", stored)
    write_safetensors(tmp_path / "copy.safetensors", stored)

    assert zipfile.ZipFile(tmp_path / "copy.pt").testzip() is None
    mapped = torch.load(tmp_path / "copy.pt", weights_only=True, mmap=True)
    for copy in (mapped, load_file(tmp_path / "copy.safetensors")):
        torch.testing.assert_close(copy, tensors, rtol=0, atol=0)
    assert mapped["tied"].data_ptr() == mapped["large"].data_ptr()
    assert mapped["large"].data_ptr() % 64 == 0


def test_copying_a_pickle_runs_none_of_it(tmp_path):
    torch.save({"meta": Payload(tmp_path / "ran"), "weight": torch.ones(2)}, tmp_path / "source.pt")
    write_torch_file(tmp_path / "copy.pt", TorchFile(tmp_path / "source.pt").content)
    assert TorchFile(tmp_path / "copy.pt").content["meta"].args == (str(tmp_path / "ran"),)
    assert not (tmp_path / "ran").exists()


def test_a_tensor_of_an_unsupported_type_hides_no_others(tmp_path):
    torch.save(
        {"odd": torch.ones(2).cdouble(), "sparse": torch.eye(2).to_sparse(), "weight": torch.ones(2)},
        tmp_path / "a.pt",
    )
    assert list(open_tensors(tmp_path / "a.pt")) == ["weight"]
    with pytest.raises(UserError, match=r"b\.pt: cannot be rewritten"):
        write_torch_file(tmp_path / "b.pt", TorchFile(tmp_path / "a.pt").content)


def test_a_flipped_bit_is_found_when_its_tensor_is_read(tmp_path):
    torch.save({"good": torch.ones(9), "bad": torch.full((9,), 7.0)}, tmp_path / "weights.pt")
    flip_byte(tmp_path / "weights.pt", np.full(9, 7, np.float32).tobytes())
    stored = open_tensors(tmp_path / "weights.pt")
    assert stored["good"].whole().sum() == 9
    with pytest.raises(UserError, match=r"weights\.pt: damaged"):
        stored["bad"].whole()


def test_threads_can_read_one_storage_at_once(tmp_path):
    torch.save({"weight": torch.ones(1 << 23)}, tmp_path / "weights.pt")
    with ThreadPoolExecutor(8) as pool:
        for _ in range(5):
            weight = open_tensors(tmp_path / "weights.pt")["weight"]
            assert [values.sum() for values in pool.map(weight.read, range(8), [9] * 8)] == list(
                range(9, 1, -1)
            )


@given(st.lists(st.integers(0, 5), min_size=1, max_size=6), st.data())
def test_any_range_of_joined_pieces_reads_right(sizes, data):
    values = np.arange(sum(sizes))
    joined = concatenate([in_memory(piece) for piece in np.split(values, np.cumsum(sizes)[:-1])])
    start = data.draw(st.integers(0, len(values)))
    stop = data.draw(st.integers(start, len(values)))
    assert joined.read(start, stop).tolist() == values[start:stop].tolist()


def test_bfloat16_rounds_as_in_torch():
    """Every bfloat16, and the float32 values below, at and above the middle between it and the next."""
    bits = (np.arange(1 << 16, dtype=np.uint32)[:, None] << 16) + np.uint32([0, 0x7FFF, 0x8000, 0x8001])
    values = bits.ravel().view(np.float32)
    ours = in_memory(values).astype(BFLOAT16).whole()
    np.testing.assert_array_equal(ours, torch.tensor(values).bfloat16().float().numpy())


@pytest.mark.parametrize("name", ["weights.pt", "old-format.pt"])
@pytest.mark.parametrize("shape", [(6,), (1, 6)])
def test_captions_are_read_by_the_same_reader(tmp_path, name, shape):
    ids = torch.tensor([90, 4, 7, 99, 0, 0]).view(shape)
    SAVERS[name]((ids, ids != 0), tmp_path / name)
    assert text_fields(str(tmp_path / name)) == {"tokens": [90, 4, 7, 99]}


def test_a_small_file_cannot_claim_a_caption_of_any_length(tmp_path):
    endless = torch.ones(1, dtype=torch.long).expand(1 << 40)
    torch.save((endless, endless), tmp_path / "caption.pt")
    assert text_fields(str(tmp_path / "caption.pt")) == {"tokens": [1]}
