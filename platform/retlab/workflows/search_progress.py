"""The driver's side of a search. It alone writes the journal, MLflow and TensorBoard."""

from __future__ import annotations

import contextlib
import copy
import math
import time
from dataclasses import dataclass

from retlab.errors import StorageError, UserError
from retlab.io.storage import Location
from retlab.reports.tensorboard import TrialBoard
from retlab.reports.terminal import Advance, warn
from retlab.search.journal import Journal, Report, State, Trial
from retlab.search.proposals import Proposer, is_behind
from retlab.search.space import Space, Values
from retlab.tracking import TrackedRun, Tracker, pretraining_parameters

MLFLOW_STATUS = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
FAILURES_SHOWN = 10
ONLY_FOR_RESUMING = ("checkpoints", "start", "views", "ray-train")  # folders of a trial's run


@dataclass(frozen=True)
class _OpenLogs:
    """Where a running trial's metrics go."""

    run: TrackedRun
    board: TrialBoard
    began: float


class SearchProgress:
    """Hands out trials, and records what they report."""

    def __init__(
        self,
        space: Space,
        metric: str,
        journal: Journal,
        folder: Location,
        tracker: Tracker,
        parent: TrackedRun,
        advance: Advance,
    ) -> None:
        self.space, self.metric, self.journal, self.folder = space, metric, journal, folder
        self.tracker, self.parent, self.advance = tracker, parent, advance
        self.proposer = Proposer(space, journal.trials)
        self.waiting = [trial for trial in journal.trials if trial.state == "running"]  # cut off by an earlier stop
        self.live: dict[int, _OpenLogs] = {}
        self.ended, self.failures_shown = len(journal.trials) - len(self.waiting), 0
        self.best = max((trial.score for trial in journal.trials if trial.score is not None), default=-math.inf)
        advance(self.ended, "")

    @property
    def remaining(self) -> int:
        return len(self.waiting) + max(0, self.space.trials - len(self.journal.trials))

    def begin(self) -> Trial:
        trial = self.waiting.pop(0) if self.waiting else self.proposer.next()
        parameters = trial.values | {"seed": trial.seed}
        tags = {"retlab.kind": "trial", "mlflow.parentRunId": self.parent.id}
        run = self.tracker.start(trial.title, self._recipe_of(trial) | parameters, tags, trial.mlflow_run_id)
        trial.mlflow_run_id = run.id
        self.journal.save(trial)
        board = TrialBoard(self.folder / f"tensorboard/{trial.name}", parameters, self.metric)
        self.live[trial.number] = _OpenLogs(run, board, time.time())
        return copy.deepcopy(trial)

    def observe(self, number: int, report: Report) -> bool:
        """Whether the trial goes on."""
        if number not in self.live:
            return False
        if report.outage:
            raise StorageError(report.outage)
        trial, live = self.journal.trials[number], self.live[number]
        trial.metrics |= {name: value for name, value in report.metrics.items() if math.isfinite(value)}
        live.run.log_metrics(report.metrics, report.step)
        live.board.log(report.metrics, report.step)
        if report.midway and trial.midway is None:
            trial.midway = report.metrics.get(self.metric)
            self.journal.save(trial)
            if is_behind(trial, self.journal.trials):
                self._end(trial, "stopped", f"Below the median of the other trials at step {report.step}.")
        elif report.end:
            self._end(trial, report.end, report.note)
        elif report.step:
            self.advance(self.ended, f"{trial.name}, step {report.step}")
        return trial.state == "running"

    def close(self) -> None:
        """The journal keeps interrupted trials as running, so they are the first to resume."""
        for trial in self.journal.trials:
            if trial.state == "stopped":
                self._free_disk(trial)
        for live in self.live.values():
            live.run.end("KILLED")
            live.board.close()

    def _recipe_of(self, trial: Trial) -> Values:
        """Its number and, if it pre-trains, the parameters that `pretrain` would log."""
        parameters: Values = {"trial": trial.number}
        if self.space.options.objective == "auroc":
            with contextlib.suppress(UserError):  # values that don't go together fail the trial, not the search
                settings = self.space.settings(trial.values, trial.seed)
                parameters |= pretraining_parameters(settings, self.space.options.recipe)
        return parameters

    def _free_disk(self, trial: Trial) -> None:
        if self.space.options.objective == "auroc":
            for name in ONLY_FOR_RESUMING:
                (self.folder / f"trials/{trial.name}/{name}").remove()

    def _end(self, trial: Trial, state: State, note: str) -> None:
        live = self.live.pop(trial.number)
        if state == "finished" and self.metric not in trial.metrics:
            state, note = "failed", f"{self.metric} is undefined."
        trial.state, trial.note, trial.ended = state, note, time.time()
        trial.seconds = trial.ended - live.began
        if state == "finished":
            trial.score = trial.metrics[self.metric]
            if trial.score > self.best:
                self.best = trial.score
                self.parent.log_metrics({"best_so_far": self.best}, self.ended)
        elif state == "failed" and self.failures_shown < FAILURES_SHOWN:
            self.failures_shown += 1
            warn(f"{trial.name} failed, and the search goes on. {note}")
        live.run.end(MLFLOW_STATUS[state], note)
        live.board.close(succeeded=state == "finished")
        self.journal.save(trial)
        self.proposer.tell(trial)
        if state != "stopped":  # whose workers may still be writing
            self._free_disk(trial)
        self.ended += 1
        self.advance(self.ended, f"best {self.best:.4f}" if math.isfinite(self.best) else "")
