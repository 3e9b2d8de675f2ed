from types import SimpleNamespace

import pytest
import torch
from torch import nn

from data_tools.errors import UserError
from ds_train.zero.groups import muon_matrices, optimizer_groups
from tests.support.toy import ToyEngine
from tests.support.toy_config import toy_recipe


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(8, 2)
        self.position_table = nn.Parameter(torch.zeros(5, 2))
        self.qkv = nn.Parameter(torch.zeros(24, 8))
        self.relative = nn.Embedding(5, 2)
        self.gate = nn.Linear(8, 1)
        self.box_head = nn.Linear(8, 4)

    def forward(self, hidden):
        return hidden


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.output = nn.Linear(8, 11)  # Not last, and not named like a head.
        self.words = nn.Embedding(11, 8)
        self.blocks = nn.ModuleList([Block(), Block()])


def engine_with(tmp_path, **optim):
    return SimpleNamespace(recipe=toy_recipe(tmp_path, tmp_path, optim=optim), blocks=lambda model: [])


def test_muon_takes_hidden_matrices_and_no_embedding_table_or_head(tmp_path):
    found = muon_matrices(engine_with(tmp_path, name="muon", no_muon="blocks.1"), Language())
    assert found == {
        "blocks.0.qkv",
        "blocks.0.attention.in_proj_weight",
        "blocks.0.attention.out_proj.weight",
    }


def test_in_a_plain_stack_the_last_layer_is_the_head(tmp_path):
    stack = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2))
    assert muon_matrices(engine_with(tmp_path, name="muon"), stack) == {"0.weight", "2.weight"}


def test_muon_is_refused_where_it_would_do_nothing(tmp_path):
    with pytest.raises(UserError, match="muon would do nothing"):
        muon_matrices(engine_with(tmp_path, name="muon"), nn.Sequential(nn.Conv2d(3, 4, 3), nn.Linear(4, 2)))
    with pytest.raises(UserError, match="no_muon: 'block' matches no parameter"):
        muon_matrices(engine_with(tmp_path, name="muon", no_muon="block"), Language())


def test_an_odd_size_pushes_no_other_parameter_off_its_16_byte_boundary(tmp_path):
    model = nn.ParameterList(torch.zeros(size) for size in (1, 64, 12, 24, 3, 4096))
    (group,) = optimizer_groups(ToyEngine(toy_recipe(tmp_path, tmp_path), None), model)
    assert [parameter.numel() for parameter in group.parameters.values()] == [4096, 64, 24, 12, 1, 3]
