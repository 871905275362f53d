"""The runs that a job writes. Once a job has begun, no fault of MLflow's stops it."""

from __future__ import annotations

import base64
import contextlib
import time
import uuid
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Protocol

from retlab.errors import UserError
from retlab.io.records import fingerprint, read_record
from retlab.io.storage import Location
from retlab.tracking.location import is_on_this_machine, shown_uri, sqlite_file
from retlab.tracking.outbox import Outbox, Warn
from retlab.tracking.store import PARENT, Store, Unreachable

if TYPE_CHECKING:
    from mlflow import MlflowClient

FLUSH_SECONDS = 5


def job_tags(kind: str, folder: object, synthetic: bool) -> dict[str, str]:
    return {
        "retlab.kind": kind,
        "retlab.folder": str(folder),
        "retlab.data": "synthetic" if synthetic else "photographs",
    }


class RunLog(Protocol):
    """What takes one run's metrics and files."""

    id: str

    def log_metrics(self, metrics: Mapping[str, float], step: int = 0) -> None: ...

    def log_file(self, path: str, content: bytes) -> None: ...


class RunSource(Protocol):
    """A `Tracker`, or what passes a run's metrics on to the process that has one."""

    def run(
        self, name: str, parameters: Mapping[str, Any], tags: Mapping[str, str], resume: str | None, /
    ) -> contextlib.AbstractContextManager[RunLog]: ...


class Tracker:
    """A job's one writer to MLflow."""

    def __init__(self, experiment: str, folder: Location | None = None, warn: Warn = print) -> None:
        """What can't be sent waits in the job's `folder`. For a new job, a store that can't be used is a mistake."""
        self.experiment, self.store = experiment, Store()
        self.outbox = Outbox(self.store, folder, warn)
        try:
            self.store.experiment_id(experiment)
        except Unreachable as error:
            if folder is None or read_record(folder) is None:
                remedy = "Check MLFLOW_TRACKING_URI, or unset it to track in a local file."
                if sqlite_file():
                    remedy = "Mend that and repeat the command, or set MLFLOW_TRACKING_URI to another store."
                # Without the cause, which may quote a password.
                raise UserError(f"Can't use MLflow at {shown_uri()} ({error}). {remedy}") from None

    @property
    def client(self) -> MlflowClient:
        return self.store.client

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
            if PARENT not in tags:
                self.outbox.close()

    def start(
        self, name: str, parameters: Mapping[str, Any], tags: Mapping[str, str], resume: str | None
    ) -> TrackedRun:
        """Go on with the run `resume` if the store has it. A run that MLflow hasn't seen yet goes by an alias."""
        alias = resume or f"alias-{fingerprint([tags[PARENT], name]) if PARENT in tags else uuid.uuid4().hex}"
        texts = {key: str(value) for key, value in parameters.items()}
        about = {"experiment": self.experiment, "name": name, "parameters": texts, "tags": dict(tags)}
        self.outbox.send({"do": "start", "run": alias, **about}, new=resume is None)
        return TrackedRun(self.outbox, self.store.known_ids.get(alias, alias))

    def children(self, parent: str) -> dict[str, str]:
        """Run ids by name. None are known while MLflow is down."""
        with contextlib.suppress(Unreachable):
            return {} if self.outbox.is_down else self.store.children(self.experiment, parent)
        return {}

    def link_to(self, pretraining_run: str | None) -> dict[str, str]:
        """Tags that give a run's description a link to the run that made its encoder, if the store has it."""
        with contextlib.suppress(Unreachable):
            if pretraining_run and not self.outbox.is_down and (run := self.store.find(pretraining_run)):
                address = f"#/experiments/{run.info.experiment_id}/runs/{run.info.run_id}"
                return {"mlflow.note.content": f"The encoder comes from [this pre-training run]({address})."}
        return {}


class TrackedRun:
    """An MLflow run, whose metrics are sent in batches."""

    def __init__(self, outbox: Outbox, run_id: str) -> None:
        self.outbox, self.id = outbox, run_id
        self._points: list[tuple[str, float, int, int]] = []
        self._flushed = time.monotonic()

    def log_metrics(self, metrics: Mapping[str, float], step: int = 0) -> None:
        """Steps that are repeated after a resume are logged only the first time."""
        self._points += [(key, float(value), int(time.time() * 1000), int(step)) for key, value in metrics.items()]
        if time.monotonic() - self._flushed > FLUSH_SECONDS:
            self.flush()

    def log_file(self, path: str, content: bytes) -> None:
        encoded = base64.b64encode(content).decode()
        self._send("file", path=path, content=encoded, for_this_machine=is_on_this_machine())

    def end(self, status: str, note: str = "") -> None:
        self.flush()
        self._send("end", status=status, note=note, time=int(time.time() * 1000))

    def flush(self) -> None:
        points, self._points = self._points, []
        if points:
            self._send("metrics", points=points)
        self._flushed = time.monotonic()

    def _send(self, action: str, **details: Any) -> None:
        self.outbox.send({"do": action, "run": self.id, **details})
