"""What runs in a trial's process. It has a module of its own so that such a process imports little."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ray import tune
from ray.tune.trainable import wrap_function

from retlab.search.journal import Report, Trial

RunTrial = Callable[[Trial], Report]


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


def named_in_dashboard(function: Any) -> type:
    """The class that Tune would make of the function, with the trial's name where Ray shows an actor's `repr`."""

    class PretrainingTrial(wrap_function(function)):  # type: ignore[misc]
        def __repr__(self) -> str:
            return str(self.trial_name)

    return PretrainingTrial


class QuickTrial(tune.Trainable):
    """A trial of one short call. As a class, it spares the thread that Tune starts for a function."""

    def setup(self, config: dict[str, Any], run: RunTrial) -> None:  # type: ignore[override]
        self.run = run

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True

    def step(self) -> dict[str, Any]:
        report = self.run(from_config(self.config))
        return report.metrics | {"report": report}
