from dataclasses import dataclass
from typing import NamedTuple

import torch
from transformers import BatchEncoding, BatchFeature

from ds_train.data.loader import moved


@dataclass(frozen=True)
class Boxes:
    corners: torch.Tensor
    name: str


class Pair(NamedTuple):
    first: torch.Tensor
    count: int


def test_every_tensor_of_a_nested_batch_moves_and_the_original_stays():
    one = torch.ones(2)
    batch = {
        "targets": [{"boxes": Boxes(one, "a")}, (one, Pair(one, 3))],
        "text": BatchEncoding({"input_ids": one}),
        "image": BatchFeature({"pixel_values": one}),
        "words": ["a", "b"],
    }

    def tensors_of(batch):
        first, (plain, pair) = batch["targets"]
        return [
            first["boxes"].corners,
            plain,
            pair.first,
            batch["text"].input_ids,
            batch["image"].pixel_values,
        ]

    result = moved(batch, torch.device("meta"))
    assert all(tensor.is_meta for tensor in tensors_of(result))
    assert all(tensor is one for tensor in tensors_of(batch))
    assert result["words"] is batch["words"]
    assert moved(batch["text"], torch.device("meta")).input_ids.is_meta
