import io
import threading

import pytest
from rich.console import Console
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ds_train.recipe.loading import load_recipe
from ds_train.tracking import trackers
from ds_train.tracking.metrics_file import MetricsFile
from ds_train.tracking.progress import ProgressDisplay, Speed
from tests.support.helpers import curve


def test_tensorboard_forgets_steps_that_a_resumed_run_repeats(tmp_path):
    for first, last, value in ((1, 4, 1.0), (3, 3, 2.0)):
        writer = trackers.TensorBoard(load_recipe("video-text/tiny", [f"run.dir={tmp_path}"]), first)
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
def test_resuming_sets_aside_later_and_half_written_rows(tmp_path, tail):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "loss": 1}\n{"step": 2, "loss": 2}\n' + tail)
    file = MetricsFile(tmp_path / "metrics.jsonl", resumed_step=2, aside=tmp_path / "aside")
    file.write({"step": 3, "loss": float("nan")})
    file.close()
    assert curve(tmp_path) == [1, 2, None]
    assert (tmp_path / "aside" / "metrics.jsonl").read_text() == tail


def test_an_evaluation_that_is_done_again_is_logged_once(tmp_path):
    rows = ['{"step": 1, "eval/val/loss": 1}', '{"step": 2, "loss": 2}', '{"step": 2, "eval/val/loss": 2}']
    (tmp_path / "metrics.jsonl").write_text("\n".join(rows) + "\n")
    MetricsFile(
        tmp_path / "metrics.jsonl", resumed_step=2, aside=tmp_path / "aside", evaluates_again=True
    ).close()
    assert (tmp_path / "metrics.jsonl").read_text().splitlines() == rows[:2]


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_loss_speed_and_time_left(terminal):
    screen, speed = io.StringIO(), Speed()
    display = ProgressDisplay(10, Console(file=screen, force_terminal=terminal, width=120, _environ={}))
    speed.step(16)
    display.show(4, 1.25, speed)
    display.close()
    assert all(part in screen.getvalue() for part in ("step 4/10", "loss 1.2500", "samples/s", " left"))
    assert ("━" in screen.getvalue()) == ("\x1b" in screen.getvalue()) == terminal
