import json
import sys
import threading

import pytest

from retlab import tracking
from retlab.errors import UserError
from retlab.io.records import claim
from retlab.io.storage import Location
from retlab.tracking.overview import save_overview
from support import free_port
from support.processes import is_listening, running, wait_until
from support.relay import Relay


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


def test_the_overview_shows_the_score_and_the_settings_that_differ():
    tracker = tracking.Tracker("sweep")
    for weight in (0, 0.1):
        with tracker.run("trial", {"loss.hmi_weight": weight, "seed": 0}, {"retlab.kind": "trial"}) as run:
            run.log_metrics({"validation/macro_auroc": 0.8})
    address, experiment = save_overview(tracker.store), tracker.client.get_experiment_by_name("sweep")
    assert address.startswith(f"#/experiments/{experiment.experiment_id}/runs?")
    view = json.loads(experiment.tags[f"mlflow.sharedViewState.{address.rpartition('=')[2]}"])
    assert view["selectedColumns"] == ["metrics.`validation/macro_auroc`", "params.`loss.hmi_weight`"]


def test_what_a_job_logs_while_the_server_is_down_arrives_later(tmp_path, monkeypatch):
    """The server is `retlab ui`, which must serve the local store and stop with its command."""
    tracking.Tracker("outage")
    port, log, folder, warnings = free_port(), tmp_path / "ui.log", Location.of(tmp_path / "job"), []
    monkeypatch.setattr("retlab.tracking.outbox.RETRY_SECONDS", 0)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with running([sys.executable, "-m", "retlab", "ui", "--port", str(port)], log) as command:
        wait_until(lambda: "startup complete" in log.read_text() and is_listening(port), log)
        relay = Relay(port)
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:hunter2@127.0.0.1:{relay.port}")
        claim(folder, "search", {})
        parent = None
        for steps in ((1, 2), (2, 3)):  # the second job begins while it is down
            tracker = tracking.Tracker("outage", folder, warnings.append)
            with tracker.run("parent", {}, {}, parent and parent.id) as parent:
                relay.close()
                with tracker.run("child", {"seed": 1}, {"mlflow.parentRunId": parent.id}) as child:
                    for step in steps:
                        child.log_metrics({"loss": 1 / step}, step)
        assert ["is down" in warnings[0], "still down" in warnings[1], len(warnings)] == [True, True, 4]
        assert "hunter2" not in str([warnings, [(folder / entry.path).read_bytes() for entry in folder.files()]])

        relay.open()
        tracking.send_waiting(folder, pytest.fail)
        assert folder.names() == ["retlab.json"]
        tracker = tracking.Tracker("outage")
        stored = tracker.store.find(child.id)
        assert tracker.children(parent.id) == {"child": stored.info.run_id}
        assert (stored.info.status, stored.data.params) == ("FINISHED", {"seed": "1"})
        assert [point.step for point in tracker.client.get_metric_history(stored.info.run_id, "loss")] == [1, 2, 3]
        relay.close()
        command.terminate()
        wait_until(lambda: not is_listening(port), log, seconds=60)


def test_a_run_that_is_deleted_under_a_job_doesnt_stop_it():
    warnings = []
    tracker = tracking.Tracker("deleting", warn=warnings.append)
    with tracker.run("run", {}, {}) as run:
        tracker.client.delete_run(run.id)
        run.log_metrics({"loss": 1})
    assert len(warnings) == 1
    assert "refused" in warnings[0]


def test_a_slow_or_refused_file_holds_up_no_metric_and_is_sent_later(tmp_path, monkeypatch):
    folder, warnings, released = Location.of(tmp_path / "job"), [], threading.Event()
    claim(folder, "run", {})
    tracker = tracking.Tracker("uploads", folder, warnings.append)

    def hang_then_refuse(*_):
        released.wait()
        raise PermissionError

    monkeypatch.setattr(tracker.client, "log_artifact", hang_then_refuse)
    with tracker.run("run", {}, {}) as run:
        run.log_file("pictures/one.png", b"picture")
        run.log_metrics({"loss": 1})
        run.flush()
        assert tracker.client.get_run(run.id).data.metrics == {"loss": 1}
        released.set()
    assert tracker.client.get_run(run.id).info.status == "FINISHED"
    assert warnings == ["MLflow didn't take 1 files (pictures/one.png). The same command offers them again."]
    tracking.send_waiting(folder, pytest.fail)
    assert [one.path for one in tracker.client.list_artifacts(run.id, "pictures")] == ["pictures/one.png"]
    assert folder.names() == ["retlab.json"]
