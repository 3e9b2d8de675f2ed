import json

import pytest
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ds_train.commands.plan.workload import open_workload
from ds_train.recipe.loading import load_recipe
from tests.support.helpers import SMALL_POLYGON, rows_of
from tests.support.many_runs import train


def wandb_records(path):
    from wandb.proto.wandb_internal_pb2 import Record

    # A LevelDB log: a 7-byte header, then 32 KiB blocks of fragments, each with a 7-byte header of its own.
    content, at, record = path.read_bytes(), 7, b""
    while at < len(content):
        at += -at % 32768 if -at % 32768 < 7 else 0
        length, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        record, at = record + content[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            yield Record.FromString(record)
            record = b""


def values_of(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


@pytest.fixture(scope="module")
def resumed(tiles, tmp_path_factory):
    """A run with previews, in two jobs."""
    run = tmp_path_factory.mktemp("tracked")
    data = [f"data.train={{a: {tiles / 'train'}, b: {tiles / 'val'}}}", f"data.val={tiles / 'val'}"]
    settings = ["train.epochs=1", "train.global_batch=10", "train.micro_batch=5", f"run.dir={run}"]
    logs = ["log.tensorboard=true", "log.wandb=offline", "eval.every=4", "log.profile=4-6"]
    jobs = [["run.stop_after=4"], ["log.peak_tflops=2", "deepspeed=zero2"]]
    train(1, [load_recipe("polygon/tiny", [*SMALL_POLYGON, *data, *settings, *logs, *job]) for job in jobs])
    return run


def test_both_trackers_hold_what_metrics_jsonl_does_across_a_resume(resumed):
    events = EventAccumulator(str(resumed / "tensorboard")).Reload()
    records = [
        one for path in sorted(resumed.glob("wandb/offline-run-*/*.wandb")) for one in wandb_records(path)
    ]
    history = [values_of(record.history.item) for record in records]
    keys = ["loss", "loss/tokens", "lr/encoder", "stream/a/loss", "stream/b/loss/matching", "grad_norm"]
    for key in [*keys, "flop_utilization", "peak_memory_gb", "epoch_mean/loss", "eval/val/token_accuracy"]:
        steps, values = curve_with_steps(rows_of(resumed, key), key)
        assert steps and [event.step for event in events.Scalars(key)] == steps, key
        assert [event.value for event in events.Scalars(key)] == pytest.approx(values), key
        assert curve_with_steps(history, key) == (steps, pytest.approx(values)), key

    previews = [path.read_bytes() for path in sorted(resumed.glob("previews/*.png"))]
    assert [(one.step, one.encoded_image_string) for one in events.Images("preview/val")] == list(
        zip([4, 7], previews, strict=True)
    )
    steps, names = curve_with_steps(history, "preview/val.path")
    assert steps == [4, 7]
    assert [
        next(resumed.glob(f"wandb/offline-run-*/files/{name}")).read_bytes() for name in names
    ] == previews

    jobs = [record.run for record in records if record.HasField("run")]
    assert {job.run_id for job in jobs} == {json.loads((resumed / "run.json").read_text())["id"]}
    assert [values_of(job.config.update)["deepspeed"] for job in jobs] == ["zero1", "zero2"]
    texts = [yaml.safe_load(one.tensor_proto.string_val[0]) for one in events.Tensors("recipe/text_summary")]
    assert [text["deepspeed"] for text in texts] == ["zero1", "zero2"]


def curve_with_steps(rows, key):
    return [row["step"] for row in rows if key in row], [row[key] for row in rows if key in row]


def test_each_job_records_its_part_of_the_profiled_steps(resumed):
    traces = {path.name: json.loads(path.read_text())["traceEvents"] for path in resumed.glob("profiles/*")}
    names = {name: {event.get("name", "") for event in events} for name, events in traces.items()}
    steps = {name: sorted(one for one in found if one.startswith("step ")) for name, found in names.items()}
    assert steps == {"steps-4-4.json": ["step 4"], "steps-5-6.json": ["step 5", "step 6"]}
    assert "aten::addmm" in names["steps-5-6.json"]


def test_flop_utilization_is_the_planned_flops_over_time_and_the_stated_peak(resumed):
    with open_workload(load_recipe(resumed / "recipe.yaml")) as workload:
        per_sample = workload.demand(5, False).flops / 5
    row = rows_of(resumed)[-1]
    assert row["tflops_per_rank"] * 1e12 == pytest.approx(per_sample * row["samples_per_second"])
    assert row["flop_utilization"] == pytest.approx(row["tflops_per_rank"] / 2)
