"""The searcher, scheduler and callback through which Ray Tune asks a search for trials, and tells it their results.

They are our own because `OptunaSearch` and `MedianStoppingRule` resume only from pickles, and a restored `Tuner` can't
be given more trials. A search resumes from its journal.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, Protocol

from ray.tune import Callback
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from retlab.cluster import compat
from retlab.pipeline.trials import as_config, from_config
from retlab.search.journal import Report, Trial


class TrialSource(Protocol):
    """The driver's side of a search."""

    @property
    def remaining(self) -> int: ...

    def begin(self) -> Trial: ...

    def observe(self, number: int, report: Report) -> bool: ...


class _Hook:
    def __init__(self, source: TrialSource) -> None:
        super().__init__()
        self.source = source

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its parts, to resume from them


class JournalSearcher(_Hook, Searcher):
    """Gives Tune the search's next trial."""

    def suggest(self, trial_id: str) -> dict[str, Any]:
        return as_config(self.source.begin())

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """The scheduler has passed on its last report."""


class JournalScheduler(_Hook, FIFOScheduler):
    """Passes each report to the search, which says whether the trial goes on."""

    def choose_trial_to_run(self, tune_controller: Any) -> Any:
        """The newest. Tune would give a free actor to one whose own is starting, kill that, and start another."""
        return next((trial for trial in reversed(tune_controller.get_trials()) if trial.status == trial.PENDING), None)

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        goes_on = self.source.observe(from_config(trial.config).number, result["report"])
        return self.CONTINUE if goes_on else self.STOP


class CrashRecorder(_Hook, Callback):
    """Tells the search why a trial crashed."""

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        last_failure = Path(trial.error_file).read_text(errors="replace").rpartition("Failure #")[2]
        self.source.observe(from_config(trial.config).number, Report(end="failed", note=_cause_of_crash(last_failure)))


def _cause_of_crash(account: str) -> str:
    """Ray's account has a traceback, or else names a dead process, whose log may hold its last words."""
    if raised := re.findall(r"^\w[\w.]*(?:Error|Exception)\b.*", account, re.MULTILINE):
        return str(raised[-1])
    if "running low on memory" in account:
        return "Ray ended its process, because the head ran out of memory. Lower search.concurrency."
    process = re.search(r"pid[:=] ?(\d+)", account)
    log = compat.worker_log(process[1]) if process else None
    logged = log.read_text(errors="replace") if log else ""
    fatal = re.findall(r"Fatal Python error: .*|\*\*\* SIG\w+ received", logged)
    cause = f"crashed ({fatal[-1].strip('* ')})" if fatal else "was killed, most often a sign that memory ran out"
    return f"Its process {cause}." + (f" Its log is {log}" if log else "")
