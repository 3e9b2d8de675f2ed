import logging

import pytest
import torch

from data_tools.errors import UserError
from ds_train.config import Optim
from ds_train.distributed.ranks import Ranks
from ds_train.task import ParameterGroup
from ds_train.zero.groups import Group
from ds_train.zero.optimizer import Optimizer


def take_steps(total, **terms):
    model = torch.nn.Linear(2, 2)
    groups = [
        Group(ParameterGroup(name, terms=terms[name]), "adamw", {name: parameter})
        for name, parameter in model.named_parameters()
    ]
    optimizer = Optimizer(groups, Optim(lr=1), total, Ranks())
    for done in range(total):
        optimizer.set_rates(done)
        optimizer.move_only(["class"])
        optimizer.check_groups_train()


@pytest.mark.parametrize(("total", "refused_at"), [(3, 3), (1000, 50)])
def test_a_run_that_trains_no_group_is_refused(total, refused_at):
    with pytest.raises(UserError, match=f"trained in {refused_at} steps.* waits for clas,.* were class"):
        take_steps(total, weight=("clas",), bias=("clas",))


def test_one_untrained_group_is_named_and_allowed(caplog):
    with caplog.at_level(logging.INFO, "ds_train.zero.optimizer"):
        take_steps(3, weight=(), bias=("rare",))
    assert "'bias' waits for rare" in caplog.text and "'weight'" not in caplog.text
