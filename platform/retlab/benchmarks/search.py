"""The filter search's trial rate, beside the same search on Ray Tune's default settings."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from retlab.benchmarks.rows import seconds_of
from retlab.cluster.connection import Cluster
from retlab.commands.tune import tune
from retlab.config.loading import Overrides, parse_overrides
from retlab.config.search import Range
from retlab.errors import UserError
from retlab.io.storage import Location
from retlab.pipeline.tune import run_on_defaults
from retlab.search.dice import search_metrics
from retlab.search.space import load_space
from retlab.workflows.datasets import open_data
from retlab.workflows.filter_search import FilterSearch

TRIALS_PER_DEFAULT_TRIAL = 20  # so that both sides take about as long


@dataclass(frozen=True)
class SearchBenchmarkResult:
    """Trials a second, on each side."""

    trials_per_second: float
    default_trials_per_second: float

    @property
    def ratio(self) -> float:
        return self.trials_per_second / self.default_trials_per_second

    def __str__(self) -> str:
        speeds = (
            f"{self.trials_per_second:.2f} trials/s, against {self.default_trials_per_second:.2f} on Tune's defaults"
        )
        return f"Filter search\n  {speeds}\n  ratio: {self.ratio:.1f}"


def benchmark_search(sources: Sequence[Location], trials: int, overrides: Overrides) -> SearchBenchmarkResult:
    """retlab's time includes its tracking and report. The defaults run half of their `trials` before it."""
    if not sources:
        raise UserError("Timing a filter search needs photographs with masks: add --data DATASET.")
    changes = {"tracking.experiment": "retlab-benchmark"} | parse_overrides(overrides)
    space, half, ours = load_space("filter", changes), -(-trials // 2), trials * TRIALS_PER_DEFAULT_TRIAL
    with Cluster() as cluster, tempfile.TemporaryDirectory() as scratch:
        search = FilterSearch(cluster, space, [open_data(cluster, source, space.base.prepare) for source in sources])
        cluster.connect()
        default_seconds = _time_defaults(search, half, scratch)
        began = time.perf_counter()
        tune("filter", sources, f"{scratch}/search", trials=ours, overrides=changes)
        seconds = time.perf_counter() - began
        default_seconds += _time_defaults(search, half, scratch)
    return SearchBenchmarkResult(ours / seconds, 2 * half / default_seconds)


def _time_defaults(search: FilterSearch, trials: int, scratch: str) -> float:
    space, sets = search.space, search.searched
    bounds = {
        key: (int(one.low), int(one.high)) if space.is_whole(key) else (one.low, one.high)
        for key, one in space.ranges.items()
        if isinstance(one, Range)
    }

    def score(values: dict[str, Any]) -> dict[str, float]:
        return search_metrics(sets, space.settings(values).frequency, space.options.dice_level)

    return seconds_of(lambda: run_on_defaults(score, bounds, trials, search.at_once, scratch))
