"""The filter search's trial rate, beside the same search on Ray Tune's default settings."""

from __future__ import annotations

import math
import tempfile
from typing import Any

from retlab.benchmarks.inputs import Setup
from retlab.benchmarks.timing import Speedup, seconds_of
from retlab.cluster.connection import Cluster
from retlab.commands.tune import tune
from retlab.config.loading import parse_overrides
from retlab.config.search import Range
from retlab.errors import UserError
from retlab.pipeline.plain_tune import run_on_defaults
from retlab.search.dice import search_metrics
from retlab.search.space import load_space
from retlab.workflows.datasets import open_data
from retlab.workflows.filter_search import FilterSearch

TRIALS_PER_DEFAULT_TRIAL = 20  # so that both sides take about as long


def filter_search_row(setup: Setup) -> Speedup:
    """retlab's time includes its tracking and report. The defaults run half of their trials before it."""
    if not setup.sources:
        raise UserError("Timing a filter search needs photographs with masks: add --data DATASET.")
    changes = {"tracking.experiment": "retlab-benchmark"} | parse_overrides(setup.overrides)
    space = load_space("filter", changes)
    half, trials = math.ceil(setup.steps / 2), setup.steps * TRIALS_PER_DEFAULT_TRIAL
    with Cluster() as cluster, tempfile.TemporaryDirectory() as scratch:
        datasets = [open_data(cluster, source, space.base.prepare) for source in setup.sources]
        search = FilterSearch(cluster, space, datasets)
        cluster.connect()
        plain_seconds = _time_defaults(search, half, scratch)
        seconds = seconds_of(lambda: tune("filter", setup.sources, f"{scratch}/out", trials=trials, overrides=changes))
        plain_seconds += _time_defaults(search, half, scratch)
    return Speedup("Filter search", "Tune's defaults", trials / seconds, 2 * half / plain_seconds, "trials")


def _time_defaults(search: FilterSearch, trials: int, scratch: str) -> float:
    space, sets = search.space, search.searched
    bounds = {
        key: (int(span.low), int(span.high)) if space.is_whole(key) else (span.low, span.high)
        for key, span in space.ranges.items()
        if isinstance(span, Range)
    }

    def score(values: dict[str, Any]) -> dict[str, float]:
        return search_metrics(sets, space.settings(values).frequency, space.options.dice_level)

    return seconds_of(lambda: run_on_defaults(score, bounds, trials, search.at_once, scratch))
