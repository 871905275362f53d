import json
import socket
import sys
import urllib.request

import pytest

from retlab import tracking
from retlab.errors import UserError
from support import free_port
from support.processes import running, wait_until


def test_a_resumed_run_logs_no_step_twice():
    tracker = tracking.Tracker("resuming")
    with tracker.run("run", {"seed": 1}, {}) as first:
        for step in (1, 2, 3):
            first.log_metrics({"loss": 1 / step}, step)
    with tracker.run("run", {"seed": 1}, {}, resume=first.id) as second:
        for step in (2, 3, 4):
            second.log_metrics({"loss": 1 / step}, step)
    assert second.id == first.id
    assert [metric.step for metric in tracker.client.get_metric_history(first.id, "loss")] == [1, 2, 3, 4]


def test_a_failure_is_recorded_with_the_metrics_before_it():
    tracker = tracking.Tracker("failing")
    with pytest.raises(ZeroDivisionError), tracker.run("run", {}, {}, resume="0" * 32) as run:  # noqa: PT012
        run.log_metrics({"loss": 2.0})
        raise ZeroDivisionError
    stored = tracker.client.get_run(run.id)
    assert (stored.info.status, stored.data.metrics) == ("FAILED", {"loss": 2.0})


def test_a_dead_server_is_named_without_its_password(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:hunter2@127.0.0.1:{free_port()}")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with pytest.raises(UserError, match=r"http://127\.0\.0\.1") as refusal:
        tracking.Tracker("any")
    assert "hunter2" not in str(refusal.value)
    assert not tracking.is_on_this_machine()


def test_the_ui_serves_the_local_store_and_stops_with_its_command(tmp_path):
    tracking.Tracker("shown")
    port, log = free_port(), tmp_path / "ui.log"

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with running([sys.executable, "-m", "retlab", "ui", "--port", str(port)], log) as command:
        wait_until(lambda: "startup complete" in log.read_text() and is_listening(), log)
        address = f"http://127.0.0.1:{port}/api/2.0/mlflow/experiments/get-by-name?experiment_name=shown"
        assert json.load(urllib.request.urlopen(address))["experiment"]["name"] == "shown"
        command.terminate()
        wait_until(lambda: not is_listening(), log, seconds=60)
