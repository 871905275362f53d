"""Ray Tune, fed from a search's journal.

Tune schedules the trials and keeps their results. The searcher and the stopping rule are ours, because `OptunaSearch`
and `MedianStoppingRule` resume only from pickles, and a restored `Tuner` can't be given more trials.
"""

from __future__ import annotations

import contextlib
import logging
import re
import uuid
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from ray import tune
from ray.tune.logger import JsonLoggerCallback
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from retlab.cluster import compat
from retlab.cluster.local_ray import environment
from retlab.cluster.plugins import with_plugins
from retlab.errors import RetlabError, UserError
from retlab.io.storage import Location
from retlab.pipeline.trials import QuickTrial, RunTrial, as_config, from_config, function_trial, named_in_dashboard
from retlab.search.journal import Report, Trial

TRIALS_PER_ROUND = 2000  # Tune keeps every trial of a run in memory, and visits them all at each of its steps
HEAD_SHARE = 0.001  # of the resource that marks the head
TUNE_ENVIRONMENT = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # its TensorBoard logger counts reports, not training steps
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # it would swallow Ctrl-C, and return as if the round had ended
    "TUNE_GLOBAL_CHECKPOINT_S": "120",
    "RAY_AIR_NEW_OUTPUT": "0",  # the newer output can't be silenced
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
}


class TrialSource(Protocol):
    """The driver's side of a search."""

    @property
    def remaining(self) -> int: ...

    def begin(self) -> Trial: ...

    def observe(self, number: int, report: Report) -> bool: ...


@dataclass(frozen=True)
class Trainable:
    """What Tune runs, and how many at once."""

    code: Any
    at_once: int
    reuse_actors: bool


def quick_trials(run: RunTrial, at_once: int) -> Trainable:
    """Each takes a fraction of a second, on one CPU."""
    return Trainable(tune.with_resources(tune.with_parameters(QuickTrial, run=run), {"CPU": 1}), at_once, True)


def training_trials(run: RunTrial, at_once: int) -> Trainable:
    """Each starts workers of its own, and mostly waits. So it holds no CPU, on the head, which is no spot instance."""
    on_head = tune.PlacementGroupFactory([{compat.HEAD_RESOURCE: HEAD_SHARE}])
    code = tune.with_resources(tune.with_parameters(function_trial, run=with_plugins(run)), on_head)
    # No actor is reused: it is named when it starts, and a stopped trial's workers end only with it.
    return Trainable(named_in_dashboard(code), at_once, reuse_actors=False)


def run_trials(trainable: Trainable, progress: TrialSource, folder: Location) -> None:
    filesystem, storage_path = folder.arrow_path()
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    while progress.remaining:
        tuner = tune.Tuner(
            trainable.code,
            tune_config=tune.TuneConfig(
                search_alg=_Proposals(progress),
                scheduler=_Reports(progress),
                num_samples=min(progress.remaining, TRIALS_PER_ROUND),
                max_concurrent_trials=trainable.at_once,
                reuse_actors=trainable.reuse_actors,
                trial_name_creator=lambda trial: from_config(trial.config).title,
                trial_dirname_creator=_name,
            ),
            run_config=tune.RunConfig(
                name=f"round-{len(folder.names()):03d}-{uuid.uuid4().hex[:6]}",
                storage_path=storage_path,
                storage_filesystem=filesystem,
                failure_config=tune.FailureConfig(max_failures=1),
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                callbacks=[_Crashes(progress), JsonLoggerCallback()],
                verbose=0,
            ),
        )
        with environment(TUNE_ENVIRONMENT), _own_errors():
            tuner.fit()


def result_grid(folder: Location, metric: str) -> tune.ResultGrid:
    """Tune's own record of the trials that ended, over all the rounds and restarts of a search."""
    rounds = []
    for name in folder.names():
        filesystem, path = (folder / name).arrow_path()
        with contextlib.suppress(ValueError):  # it was killed before Tune saved anything
            rounds.append(tune.ExperimentAnalysis(path, storage_filesystem=filesystem))
    if not rounds:
        raise UserError(f"{folder} holds no results of Ray Tune's. trials.csv, beside it, has every trial.")
    ended = {_name(trial): trial for one in rounds for trial in one.trials if trial.is_finished()}
    options: dict[str, Any] = {"trials": list(ended.values()), "default_metric": metric, "default_mode": "max"}
    return tune.ResultGrid(
        tune.ExperimentAnalysis(rounds[-1].experiment_path, storage_filesystem=filesystem, **options)
    )


def run_on_defaults(
    score: Callable[[dict[str, Any]], dict[str, float]], bounds: Mapping[str, Any], trials: int, at_once: int, path: str
) -> None:
    """A search for the best `dice` as Tune's guide writes it, for the benchmark. Whole `bounds` give whole values."""
    from ray.tune.search.optuna import OptunaSearch

    space = {
        key: tune.randint(a, b + 1) if isinstance(a, int) else tune.uniform(a, b) for key, (a, b) in bounds.items()
    }
    with environment({"RAY_AIR_NEW_OUTPUT": "0"}):
        results = tune.Tuner(
            tune.with_parameters(lambda values, score: score(values), score=score),
            param_space=space,
            tune_config=tune.TuneConfig(
                "max", "dice", OptunaSearch(), num_samples=trials, max_concurrent_trials=at_once
            ),
            run_config=tune.RunConfig(storage_path=path, verbose=0),
        ).fit()
    if results.errors:
        raise results.errors[0]


@contextlib.contextmanager
def _own_errors() -> Iterator[None]:
    """Tune wraps what its searcher and scheduler raise."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, RetlabError):
            cause = cause.__cause__ or cause.__context__
        if cause is None:
            raise
        raise cause from None


def _name(trial: Any) -> str:
    return from_config(trial.config).name


class _OnTheDriver:
    def __init__(self, progress: TrialSource) -> None:
        super().__init__()
        self.progress = progress

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its parts, to resume from them. The journal does that here.


class _Proposals(_OnTheDriver, Searcher):
    def suggest(self, trial_id: str) -> dict[str, Any]:
        return as_config(self.progress.begin())

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """`progress` has had its last report."""


class _Reports(_OnTheDriver, FIFOScheduler):
    def choose_trial_to_run(self, tune_controller: Any) -> Any:
        """The newest. Tune would give a free actor to one whose own is starting, kill that, and start another."""
        return next((trial for trial in reversed(tune_controller.get_trials()) if trial.status == trial.PENDING), None)

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        report: Report = result["report"]
        return self.CONTINUE if self.progress.observe(from_config(trial.config).number, report) else self.STOP


class _Crashes(_OnTheDriver, tune.Callback):
    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        reason = _cause_of_crash(Path(trial.error_file).read_text(errors="replace").rpartition("Failure #")[2])
        self.progress.observe(from_config(trial.config).number, Report(end="failed", note=reason))


def _cause_of_crash(said: str) -> str:
    """From Ray's account of it: a traceback, or else a dead process, whose log may hold its last words."""
    if raised := re.findall(r"^\w[\w.]*(?:Error|Exception)\b.*", said, re.MULTILINE):
        return str(raised[-1])
    if "running low on memory" in said:
        return "Ray ended its process, because the head ran out of memory. Lower search.concurrency."
    log = compat.worker_log(found[1]) if (found := re.search(r"pid[:=] ?(\d+)", said)) else None
    fatal = re.findall(r"Fatal Python error: .*|\*\*\* SIG\w+ received", log.read_text(errors="replace")) if log else []
    cause = f"crashed ({fatal[-1].strip('* ')})" if fatal else "was killed, most often a sign that memory ran out"
    return f"Its process {cause}." + (f" Its log is {log}" if log else "")
