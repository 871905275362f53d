"""A filter search as Ray Tune's guide writes it. The benchmark compares retlab's own with it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from ray import tune
from ray.tune.search.optuna import OptunaSearch

from retlab.cluster.local_ray import environment


def run_on_defaults(
    score: Callable[[dict[str, Any]], dict[str, float]], bounds: Mapping[str, Any], trials: int, at_once: int, path: str
) -> None:
    """Search for the best `dice`. Whole `bounds` give whole values."""
    space = {
        key: tune.randint(low, high + 1) if isinstance(low, int) else tune.uniform(low, high)
        for key, (low, high) in bounds.items()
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
