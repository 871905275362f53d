"""Applying updates to MLflow. An update is plain JSON, and applying it twice does no harm."""

from __future__ import annotations

import base64
import contextlib
import functools
import logging
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from retlab.errors import UserError, first_line
from retlab.tracking.location import is_on_this_machine, sqlite_file, tracking_uri
from retlab.tracking.names import LONGEST_NAME, mlflow_name, mlflow_pairs, mlflow_text
from retlab.tracking.sqlite_store import backup_folder, ensure_store

if TYPE_CHECKING:
    from mlflow import MlflowClient

Update = dict[str, Any]  # `do` is start, metrics, file or end, and `run` an id or an alias
PARENT, ALIAS = "mlflow.parentRunId", "retlab.alias"
EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}  # not the UI's pages for LLM traces
ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",  # MLflow's own limits take minutes to fail, and the outbox retries
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
}
FINAL_ANSWERS = ("INVALID_PARAMETER_VALUE", "INVALID_STATE", "RESOURCE_DOES_NOT_EXIST")


class Unreachable(Exception):
    """A request that may work later. A server's own message is left out, since it may quote a password."""


class Refused(Unreachable):
    """A request that will never work, as for a run that was deleted."""


class Store:
    """The tracking store, as far as retlab uses it."""

    def __init__(self) -> None:
        self.known_ids: dict[str, str] = {}  # by id or alias
        self._experiments: dict[str, str] = {}
        self._last_steps: dict[str, dict[str, int]] = {}  # by run and metric

    @functools.cached_property
    def client(self) -> MlflowClient:
        for name, value in ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        import mlflow

        logging.getLogger("mlflow").setLevel(logging.CRITICAL)
        logging.getLogger("urllib3.connectionpool").setLevel(logging.ERROR)
        with _creation_lock():
            if database := sqlite_file():
                ensure_store(database)
            return mlflow.MlflowClient(tracking_uri())

    def experiment_id(self, name: str) -> str:
        if name not in self._experiments:
            with _asking():
                client = self.client
                with _creation_lock():
                    found = client.get_experiment_by_name(name)
                    if found:
                        number = found.experiment_id
                    else:
                        number = client.create_experiment(name, _artifacts_folder(), EXPERIMENT_TAGS)
            if found and found.lifecycle_stage == "deleted":
                raise UserError(f"The MLflow experiment '{name}' was deleted. Set tracking.experiment to another name.")
            self._experiments[name] = number
        return self._experiments[name]

    def find(self, run: str) -> Any:
        """The active run with this id or alias, or None."""
        if not re.fullmatch(r"[\w-]+", run):
            return None
        found = None
        with contextlib.suppress(Refused), _asking():
            found = self.client.get_run(self.known_ids.get(run, run))
        if found is None or found.info.lifecycle_stage != "active":
            with _asking():
                experiments = [experiment.experiment_id for experiment in self.client.search_experiments()]
                found = next(iter(self.client.search_runs(experiments, f"tags.`{ALIAS}` = '{run}'")), None)
        if found:
            self.known_ids[run] = found.info.run_id
        return found

    def children(self, experiment: str, parent: str) -> dict[str, str]:
        within, wanted = [self.experiment_id(experiment)], f"tags.`{PARENT}` = '{self._id(parent)}'"
        with _asking():
            found = self.client.search_runs(within, wanted, max_results=50_000)
        return {run.info.run_name: run.info.run_id for run in found}

    def apply(self, update: Update, new: bool = False) -> None:
        """`new` spares the search for a run that can't exist yet."""
        with _asking():
            if update["do"] == "start":
                self._start(update, None if new else self.find(update["run"]))
            else:
                action = {"metrics": self._metrics, "file": self._file, "end": self._end}[update["do"]]
                action(self._id(update["run"]), update)

    def _id(self, run: str) -> str:
        if run not in self.known_ids and self.find(run) is None:
            raise Refused("it has no such run")
        return self.known_ids[run]

    def _start(self, update: Update, run: Any) -> None:
        from mlflow.entities import Param

        if run is None:
            tags = mlflow_pairs(update["tags"]) | {ALIAS: update["run"]}
            tags |= {PARENT: self._id(tags[PARENT])} if PARENT in tags else {}
            name = mlflow_text(update["name"], LONGEST_NAME)
            run = self.client.create_run(self.experiment_id(update["experiment"]), tags=tags, run_name=name)
            self._last_steps[run.info.run_id] = {}
        else:
            self.client.update_run(run.info.run_id, status="RUNNING")
        self.known_ids[update["run"]] = self.known_ids[run.info.run_id] = run.info.run_id
        parameters = mlflow_pairs(update["parameters"])
        lacking = [Param(key, value) for key, value in parameters.items() if key not in run.data.params]
        self.client.log_batch(run.info.run_id, params=lacking)  # MLflow never changes one that it has

    def _metrics(self, run: str, update: Update) -> None:
        from mlflow.entities import Metric

        last = self._last_steps.pop(run, None)  # after a failure, only MLflow knows what arrived
        if last is None:
            history = functools.partial(self.client.get_metric_history, run)
            last = {key: max(point.step for point in history(key)) for key in self.client.get_run(run).data.metrics}
        metrics = []
        for name, value, time, step in update["points"]:
            key = mlflow_name(name)
            if step > last.get(key, -1):
                last[key] = step
                metrics.append(Metric(key, value, time, step))
        self.client.log_batch(run, metrics=metrics)
        self._last_steps[run] = last

    def _file(self, run: str, update: Update) -> None:
        if update["for_this_machine"] and not is_on_this_machine():
            return  # it may show photographs, and the store has changed since it was written
        with tempfile.TemporaryDirectory() as scratch:
            folder, _, name = update["path"].rpartition("/")
            (Path(scratch) / name).write_bytes(base64.b64decode(update["content"]))
            self.client.log_artifact(run, str(Path(scratch) / name), folder or None)

    def _end(self, run: str, update: Update) -> None:
        if update["note"]:
            self.client.set_tag(run, "retlab.note", mlflow_text(update["note"]))
        self.client.set_terminated(run, update["status"], update["time"])
        self._last_steps.pop(run, None)


@contextlib.contextmanager
def _asking() -> Iterator[None]:
    """Sorts whatever a request to MLflow raises into `Refused` and `Unreachable`."""
    try:
        yield
    except Unreachable:
        raise
    except UserError as error:
        raise Refused(str(error)) from None
    except Exception as error:  # MLflow passes on its HTTP and database clients' errors
        code = getattr(error, "error_code", None)
        cause = first_line(error) if sqlite_file() else type(error).__name__
        raise (Refused(code) if code in FINAL_ANSWERS else Unreachable(cause)) from None


def _artifacts_folder() -> str | None:
    """A server chooses its own."""
    if kept := backup_folder():
        return f"{kept}/artifacts"
    database = sqlite_file()
    return (database.parent / "mlartifacts").as_uri() if database else None


def _creation_lock() -> contextlib.AbstractContextManager[Any]:
    """Jobs that race to create one SQLite store collide in its migrations."""
    if (database := sqlite_file()) is None:
        return contextlib.nullcontext()
    database.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(f"{database}.lock")
