"""The two kinds of trial that Ray Tune runs. A trial's process imports this module, so it imports little itself."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ray import tune
from ray.tune.trainable import wrap_function

from retlab.cluster.compat import HEAD_RESOURCE
from retlab.cluster.plugins import with_plugins
from retlab.search.journal import Report, Trial

RunTrial = Callable[[Trial], Report]
HEAD_SHARE = 0.001  # of the resource that marks the head


@dataclass(frozen=True)
class Trainable:
    """What Tune runs, and how many at once."""

    code: Any
    at_once: int
    reuse_actors: bool


def quick_trials(run: RunTrial, at_once: int) -> Trainable:
    """Each takes a fraction of a second, on one CPU."""
    code = tune.with_resources(tune.with_parameters(QuickTrial, run=run), {"CPU": 1})
    return Trainable(code, at_once, reuse_actors=True)


def training_trials(run: RunTrial, at_once: int) -> Trainable:
    """Each starts workers of its own, and mostly waits. So it holds no CPU, on the head, which is no spot instance."""
    on_head = tune.PlacementGroupFactory([{HEAD_RESOURCE: HEAD_SHARE}])
    function = tune.with_resources(tune.with_parameters(function_trial, run=with_plugins(run)), on_head)

    class PretrainingTrial(wrap_function(function)):  # type: ignore[misc]
        def __repr__(self) -> str:
            return str(self.trial_name)  # which Ray's dashboard shows

    # No actor is reused: it is named when it starts, and a stopped trial's workers end only with it.
    return Trainable(PretrainingTrial, at_once, reuse_actors=False)


def as_config(trial: Trial) -> dict[str, Any]:
    """The searched settings under their own names, as Tune's tables show them."""
    return trial.values | {"trial": {"number": trial.number, "seed": trial.seed, "mlflow_run_id": trial.mlflow_run_id}}


def from_config(config: dict[str, Any]) -> Trial:
    return Trial(values={key: value for key, value in config.items() if key != "trial"}, **config["trial"])


def send_report(report: Report) -> None:
    """From within a trial that runs as a function."""
    tune.report(report.metrics | {"report": report})


def function_trial(config: dict[str, Any], run: RunTrial) -> None:
    send_report(run(from_config(config)))


class QuickTrial(tune.Trainable):
    """A trial of one short call. As a class, it spares the thread that Tune starts for a function."""

    def setup(self, config: dict[str, Any], run: RunTrial) -> None:  # type: ignore[override]
        self.run = run

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True

    def step(self) -> dict[str, Any]:
        report = self.run(from_config(self.config))
        return report.metrics | {"report": report}
