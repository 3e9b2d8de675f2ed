import io
import json
import threading

import pytest
from rich.console import Console
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ds_train.recipe import load_recipe
from ds_train.tracking import trackers
from ds_train.tracking.metrics_file import MetricsFile
from ds_train.tracking.progress import ProgressDisplay, Speed
from tests.support import SMALL, command, curve, rows_of


def wandb_history(run):
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = run.glob("wandb/offline-run-*/*.wandb")
    # A LevelDB log: a 7-byte header, then 32 KiB blocks of fragments, each with a 7-byte header of its own.
    content, at, record, rows = path.read_bytes(), 7, b"", []
    while at < len(content):
        at += -at % 32768 if -at % 32768 < 7 else 0
        length, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        record, at = record + content[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            items = Record.FromString(record).history.item
            rows.append(
                {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
            )
            record = b""
    return rows


def test_both_trackers_hold_what_metrics_jsonl_does(clips, tmp_path):
    data = [f"data.train={{a: {clips / 'train'}, b: {clips / 'val'}}}", f"data.val={clips / 'val'}"]
    settings = ["train.epochs=1", "train.global_batch=20", "train.micro_batch=10", f"run.dir={tmp_path}"]
    logging = ["log.tensorboard=true", "log.wandb=offline"]
    result = command("ds-train", "train", "video-text/tiny", *SMALL, *data, *settings, *logging)
    assert "step 11/11  loss " in result.stderr and "\x1b" not in result.stderr

    events, history = EventAccumulator(str(tmp_path / "tensorboard")).Reload(), wandb_history(tmp_path)
    keys = ["loss", "loss/mlm", "loss/vtm", "lr/backbone", "lr/rest", "stream/a/loss", "stream/b/loss/vtm"]
    for key in [*keys, "epoch_mean/loss", "eval/val/vtm_accuracy"]:
        expected = {row["step"]: row[key] for row in rows_of(tmp_path, key)}
        assert expected
        assert {event.step: event.value for event in events.Scalars(key)} == pytest.approx(expected), key
        assert {row["step"]: row[key] for row in history if key in row} == pytest.approx(expected), key


def test_tensorboard_forgets_steps_that_a_resumed_run_repeats(tmp_path):
    for first, last, value in ((1, 4, 1.0), (3, 3, 2.0)):
        writer = trackers.TensorBoard(tmp_path, first)
        for step in range(first, last + 1):
            writer.log(step, {"loss": value})
        writer.close()
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [(event.step, event.value) for event in events] == [(1, 1), (2, 1), (3, 2)]


def test_wandb_without_a_key_logs_offline_and_does_not_prompt(tmp_path, monkeypatch, caplog):
    asked = {}

    def init(**options):
        asked.update(options)
        raise ConnectionAbortedError  # Nothing may go online, whatever the code under test decides.

    monkeypatch.setattr("wandb.init", init)
    monkeypatch.setenv("NETRC", str(tmp_path / "absent"))
    for name in ("WANDB_MODE", "WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(ConnectionAbortedError):
        trackers.Wandb(load_recipe("video-text/tiny", ["log.wandb=online"]), "id")
    assert asked["mode"] == "offline" and asked["settings"].x_disable_stats
    assert "no API key" in caplog.text


def test_a_failing_tracker_is_reported_once(tmp_path, caplog):
    (tmp_path / "tensorboard").write_text("a file is in the way")
    (tracker,) = trackers.start_trackers(load_recipe("video-text/tiny", [f"run.dir={tmp_path}"]), "id", 1)
    for step in range(5):
        tracker.log(step, {"loss": 1.0})
    tracker.close()
    assert caplog.text.count("tensorboard failed") == 1


def test_a_hung_tracker_blocks_nothing(monkeypatch, caplog):
    monkeypatch.setattr(trackers, "_BACKLOG", 3)
    release = threading.Event()
    tracker = trackers.Background("stuck", release.wait)
    for step in range(10):
        tracker.log(step, {"loss": 1.0})
    tracker.close(timeout=0.05)
    assert "stuck is not keeping up" in caplog.text and "did not finish" in caplog.text
    release.set()


@pytest.mark.parametrize("tail", ['{"step": 3, "loss": 9}\n', '{"step": 2, "lo'])
def test_resuming_drops_later_and_half_written_rows(tmp_path, tail):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "loss": 1}\n{"step": 2, "loss": 2}\n' + tail)
    file = MetricsFile(tmp_path / "metrics.jsonl", resumed_step=2)
    file.write({"step": 3, "loss": float("nan")})
    file.close()
    assert curve(tmp_path) == [1, 2, None]


def test_an_evaluation_that_is_done_again_is_logged_once(tmp_path):
    rows = ['{"step": 1, "eval/val/loss": 1}', '{"step": 2, "loss": 2}', '{"step": 2, "eval/val/loss": 2}']
    (tmp_path / "metrics.jsonl").write_text("\n".join(rows) + "\n")
    MetricsFile(tmp_path / "metrics.jsonl", resumed_step=2, evaluates_again=True).close()
    assert (tmp_path / "metrics.jsonl").read_text().splitlines() == rows[:2]


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_loss_speed_and_time_left(terminal):
    screen, speed = io.StringIO(), Speed()
    display = ProgressDisplay(10, Console(file=screen, force_terminal=terminal, width=120, _environ={}))
    speed.step(16)
    display.show(4, 1.25, speed)
    display.close()
    assert all(part in screen.getvalue() for part in ("step 4/10", "loss 1.2500", "samples/s", " left"))
    assert ("━" in screen.getvalue()) == terminal
