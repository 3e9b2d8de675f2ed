import json

import pytest
from typer.testing import CliRunner

from data_tools.errors import UserError
from ds_train.commands.main import app
from ds_train.commands.plan.layouts import Planner
from ds_train.commands.plan.report import report
from ds_train.commands.plan.workload import open_workload
from ds_train.util.units import bytes_text, parse_bytes
from tests.support.toy_config import toy_recipe


def plan(*arguments):
    result = CliRunner().invoke(app, ["plan", *arguments, "--json"], catch_exceptions=False)
    return json.loads(result.stdout)


def test_the_users_data_and_json_are_planned(tiles, tmp_path):
    (own := tmp_path / "own.json").write_text(
        '{"zero_optimization": {"stage": 2, "reduce_bucket_size": 1e9}}'
    )
    made = plan("polygon/tiny", f"data.train={tiles / 'train'}", "train.epochs=3", f"deepspeed={own}")
    assert made["steps"] == 3 and made["flops"] == 3 * made["flops_per_step"] and not made["generated_data"]
    assert made["presets"][str(own)]["buffers"] > 8e9 > 100 * made["presets"]["zero2"]["buffers"]


def test_a_task_that_reads_its_tensors_still_gets_its_states(clips, tmp_path, caplog):
    with open_workload(toy_recipe(clips, tmp_path)) as workload:
        made = Planner(workload, 2, 1e9).plan()
    assert made["presets"]["zero1"]["weights"] == 4 * made["parameters"] and not made["recommended"]
    assert "activations are left out" in caplog.text and "?" in "".join(report(made))


def test_each_optimizers_state_and_the_average_are_counted(clips, tmp_path):
    def planned(**optim):
        with open_workload(toy_recipe(clips, tmp_path, optim=optim)) as workload:
            planner = Planner(workload, 2, 1e9)
            return planner.footprint(planner.own)

    trained, matrices = 136, 98
    adamw, muon = planned(), planned(name="muon")
    assert adamw.optimizer == 12 * trained / 2
    assert planned(name="sgd").optimizer == 8 * trained / 2
    assert planned(ema=0.9).checkpoint == adamw.checkpoint + 4 * trained
    assert muon.optimizer == adamw.optimizer - 4 * matrices / 2
    assert muon.buffers > adamw.buffers and muon.sent_per_step > adamw.sent_per_step


@pytest.mark.parametrize(
    ("text", "size"),
    [("80GB", 80e9), (" 80 g ", 80e9), ("80", 80e9), ("40960MiB", 40 << 30), ("1.5tb", 1.5e12)],
)
def test_sizes_are_read_as_people_write_them(text, size):
    assert parse_bytes(text, "--memory") == size


@pytest.mark.parametrize("text", ["", "0GB", "-8GB", "lots", "80GB each", "nan"])
def test_other_sizes_are_refused(text):
    with pytest.raises(UserError, match="--memory is"):
        parse_bytes(text, "--memory")


def test_sizes_are_shown_with_three_digits():
    assert list(map(bytes_text, (0, 999, 999_700, 4.016e9))) == ["0", "999 B", "1 MB", "4.02 GB"]
