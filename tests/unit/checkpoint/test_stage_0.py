"""Naming the masters and moments that stage 0 saves without names."""

import pytest
import torch

from data_tools.errors import UserError
from ds_train.checkpoint.zero.reader import ZeroCheckpoint

# Both norms round to ones, so only their order tells them apart.
MASTERS = {
    "first_norm": torch.full((4,), 1.001),
    "matrix": torch.linspace(0.1, 0.9, 6).view(2, 3),
    "second_norm": torch.full((4,), 0.999),
    "bias": torch.tensor([0.123, 0.456]),
}


def saved(tmp_path, groups, is_fused, **client_state):
    masters = [[MASTERS[name] for name in group] for group in groups]
    stepped = [[torch.cat([one.flatten() for one in group])] for group in masters] if is_fused else masters
    adam = torch.optim.Adam([{"params": group} for group in stepped])
    for tensor in (tensor for group in stepped for tensor in group):
        adam.state[tensor] = {"step": torch.tensor(5.0), "exp_avg": -tensor}
    kept = {"fp32_groups_flat": [group[0] for group in stepped]} if is_fused else {"fp32_groups": masters}
    module = {name: master.bfloat16() for name, master in MASTERS.items()}
    optimizer = {"optimizer_state_dict": adam.state_dict(), **kept}
    torch.save(
        {"module": module, "optimizer": optimizer, **client_state}, tmp_path / "mp_rank_00_model_states.pt"
    )
    return ZeroCheckpoint(tmp_path)


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize(
    "groups", [[list(MASTERS)], [["matrix"], ["first_norm", "second_norm", "bias"]], [["bias", "matrix"]]]
)
def test_masters_and_moments_find_their_parameters(tmp_path, groups, is_fused):
    checkpoint = saved(tmp_path, groups, is_fused)
    assert [list(group.parameters) for group in checkpoint.groups] == groups
    for name, state in checkpoint.optimizer.items():
        assert checkpoint.weights[name].whole().tolist() == MASTERS[name].tolist()
        assert state.moments["exp_avg"].whole().tolist() == (-MASTERS[name]).tolist()


@pytest.mark.parametrize("is_fused", [False, True])
def test_nothing_is_guessed(tmp_path, is_fused):
    checkpoint = saved(tmp_path, [["second_norm"], ["first_norm"], ["matrix"]], is_fused)
    assert checkpoint.weights["matrix"].whole().tolist() == MASTERS["matrix"].tolist()
    assert checkpoint.weights["first_norm"].whole().tolist() == [1.0] * 4
    with pytest.raises(UserError, match="several parameters fit it"):
        _ = checkpoint.groups


@pytest.mark.parametrize("is_fused", [False, True])
def test_saved_names_settle_it(tmp_path, is_fused):
    groups = [["second_norm", "bias"], ["first_norm"]]
    checkpoint = saved(tmp_path, groups, is_fused, parameter_names=groups)
    for name in ("first_norm", "second_norm", "bias"):
        assert checkpoint.optimizer[name].moments["exp_avg"].whole().tolist() == (-MASTERS[name]).tolist()
