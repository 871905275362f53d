"""MLflow. Only a job's driver writes to it, in batches: SQLite takes one writer, and other nodes can't reach it."""

from __future__ import annotations

import contextlib
import logging
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol
from urllib.parse import urlsplit

from filelock import FileLock

from retlab import workspace
from retlab.errors import RetlabError, UserError

if TYPE_CHECKING:
    from mlflow import MlflowClient

SQLITE = "sqlite:///"
EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}  # not the UI's pages for LLM traces
FLUSH_SECONDS = 5
MAX_PARAMETER_LENGTH = 6000


def tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or f"{SQLITE}{workspace.working_folder() / 'mlflow.db'}"


def shown_uri() -> str:
    """Without a user name, password or query."""
    parts = urlsplit(tracking_uri())
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}" if parts.scheme else parts.path


def is_on_this_machine() -> bool:
    """A server on loopback may be a tunnel, so only a store that is a file counts."""
    return urlsplit(tracking_uri()).scheme in ("sqlite", "file")


def takes_pictures(wanted: bool | None, synthetic: bool) -> bool:
    """Unless the user has said, pictures of real eyes go only to a store on this machine."""
    return (is_on_this_machine() or synthetic) if wanted is None else wanted


def job_tags(kind: str, folder: object, synthetic: bool) -> dict[str, str]:
    return {
        "retlab.kind": kind,
        "retlab.folder": str(folder),
        "retlab.data": "synthetic" if synthetic else "photographs",
    }


class RunLog(Protocol):
    id: str

    def log_metrics(self, metrics: Mapping[str, float], step: int = 0) -> None: ...

    def log_file(self, path: str, content: bytes) -> None: ...


class RunSource(Protocol):
    """A `Tracker`, or what passes a run's metrics on to the process that has one."""

    def run(
        self, name: str, parameters: Mapping[str, Any], tags: Mapping[str, str], resume: str | None, /
    ) -> contextlib.AbstractContextManager[RunLog]: ...


class Tracker:
    def __init__(self, experiment: str) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "3")  # MLflow's own 7 take minutes to fail
        import mlflow

        logging.getLogger("mlflow").setLevel(logging.ERROR)
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        database = _sqlite_file()
        try:
            with _creation_lock(database):
                self.client: MlflowClient = mlflow.MlflowClient(tracking_uri())
                found = self.client.get_experiment_by_name(experiment)
                artifacts = (database.parent / "mlartifacts").as_uri() if database else None
                self.experiment_id = (
                    found.experiment_id
                    if found
                    else self.client.create_experiment(experiment, artifacts, EXPERIMENT_TAGS)
                )
        except Exception as error:  # MLflow passes on its HTTP and database clients' errors
            raise UserError(
                f"Can't use MLflow at {shown_uri()} ({type(error).__name__}). "
                "Check MLFLOW_TRACKING_URI, or unset it to track in a local file."
            ) from error
        if found and found.lifecycle_stage == "deleted":
            raise UserError(
                f"The MLflow experiment '{experiment}' was deleted. Set tracking.experiment to another name."
            )

    @contextlib.contextmanager
    def run(
        self, name: str, parameters: Mapping[str, Any], tags: Mapping[str, str], resume: str | None = None
    ) -> Iterator[TrackedRun]:
        run = self.start(name, parameters, tags, resume)
        status = "FAILED"
        try:
            yield run
            status = "FINISHED"
        except (KeyboardInterrupt, SystemExit):
            status = "KILLED"
            raise
        finally:
            run.end(status)

    def start(
        self, name: str, parameters: Mapping[str, Any], tags: Mapping[str, str], resume: str | None
    ) -> TrackedRun:
        """Go on with the run `resume` if this store has it, or else start one."""
        from mlflow.entities import Param

        earlier = self._find(resume)
        if earlier is None:
            run_id = self.client.create_run(self.experiment_id, tags=dict(tags), run_name=name).info.run_id
            params = [Param(key, str(value)[:MAX_PARAMETER_LENGTH]) for key, value in parameters.items()]
            self.client.log_batch(run_id, params=params)
        else:
            run_id = earlier.info.run_id
            self.client.update_run(run_id, status="RUNNING")
        return TrackedRun(self.client, run_id, list(earlier.data.metrics) if earlier else [])

    def children(self, parent: str) -> dict[str, str]:
        """Run ids by name."""
        found = self.client.search_runs(
            [self.experiment_id], f"tags.`mlflow.parentRunId` = '{parent}'", max_results=50_000
        )
        return {run.info.run_name: run.info.run_id for run in found}

    def link_to(self, pretraining_run: str | None) -> dict[str, str]:
        """Tags that give a run's description a link to the run that made its encoder, if this store has it."""
        if (run := self._find(pretraining_run)) is None:
            return {}
        address = f"#/experiments/{run.info.experiment_id}/runs/{run.info.run_id}"
        return {"mlflow.note.content": f"The encoder comes from [this pre-training run]({address})."}

    def _find(self, run_id: str | None) -> Any:
        from mlflow.exceptions import MlflowException

        try:
            run = self.client.get_run(run_id) if run_id else None
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return None
            raise
        return run if run and run.info.lifecycle_stage == "active" else None


class TrackedRun:
    def __init__(self, client: MlflowClient, run_id: str, logged: list[str]) -> None:
        self.client, self.id = client, run_id
        self._pending: list[Any] = []
        self._flushed = time.monotonic()
        self._last_steps = {
            key: max(metric.step for metric in client.get_metric_history(run_id, key)) for key in logged
        }

    def log_metrics(self, metrics: Mapping[str, float], step: int = 0) -> None:
        """Steps that are repeated after a resume are logged only the first time."""
        from mlflow.entities import Metric

        for key, value in metrics.items():
            if step > self._last_steps.get(key, -1):
                self._last_steps[key] = step
                self._pending.append(Metric(key, value, int(time.time() * 1000), step))
        if time.monotonic() - self._flushed > FLUSH_SECONDS:
            self.flush()

    def log_file(self, path: str, content: bytes) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            folder, _, name = path.rpartition("/")
            (Path(scratch) / name).write_bytes(content)
            self.client.log_artifact(self.id, str(Path(scratch) / name), folder or None)

    def end(self, status: str, note: str = "") -> None:
        self.flush()
        if note:
            self.client.set_tag(self.id, "retlab.note", note[:MAX_PARAMETER_LENGTH])
        self.client.set_terminated(self.id, status)

    def flush(self) -> None:
        if self._pending:
            self.client.log_batch(self.id, metrics=self._pending)
        self._pending, self._flushed = [], time.monotonic()


def ui(port: int = 5000) -> None:
    """Serve MLflow's UI for the local store on loopback, until interrupted."""
    if tracking_uri().startswith("http"):
        raise UserError(f"MLFLOW_TRACKING_URI is a server, which has its own UI: open {shown_uri()}")
    if (database := _sqlite_file()) and not database.exists():
        raise UserError(f"There is no {database}. Run `retlab ui` in the folder in which you ran the job.")
    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    environment = os.environ | {
        "MLFLOW_BACKEND_STORE_URI": tracking_uri(),
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",  # a pool of processes that only its LLM features use
    }
    print(f"MLflow is starting at http://127.0.0.1:{port} for {shown_uri()}. Ctrl-C stops it.", flush=True)
    with subprocess.Popen(command, env=environment) as server:
        try:
            if server.wait():
                raise RetlabError(f"MLflow's server stopped. Is port {port} free? --port chooses another.")
        finally:
            server.terminate()


def _sqlite_file() -> Path | None:
    uri = tracking_uri()
    return Path(uri.removeprefix(SQLITE)).absolute() if uri.startswith(SQLITE) else None


def _creation_lock(database: Path | None) -> contextlib.AbstractContextManager[Any]:
    """Jobs that race to create one SQLite store collide in its migrations."""
    if database is None:
        return contextlib.nullcontext()
    database.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(f"{database}.lock")
