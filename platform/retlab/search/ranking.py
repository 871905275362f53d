"""From trials to candidates, the best of them, and the settings that mattered."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.ensemble import RandomForestRegressor
from sklearn.inspection import permutation_importance

from retlab.search.journal import Trial
from retlab.search.space import Values
from retlab.search.values import is_number

TRIALS_FOR_IMPORTANCE = 4


@dataclass(frozen=True)
class Candidate:
    """One choice of values, with its finished trials: one for each seed."""

    values: Values
    trials: list[Trial]
    lost: int  # its trials that failed or were stopped

    @property
    def scores(self) -> list[float]:
        return [trial.score for trial in self.trials if trial.score is not None]

    @property
    def mean(self) -> float:
        return statistics.fmean(self.scores)

    @property
    def sd(self) -> float | None:
        return statistics.stdev(self.scores) if len(self.scores) > 1 else None


def rank(trials: Sequence[Trial]) -> list[Candidate]:
    """Best first, by the mean over seeds. One that lost a seed comes after those that lost none."""
    groups = defaultdict(list)
    for trial in trials:
        groups[str(trial.values)].append(trial)
    candidates = []
    for group in groups.values():
        if finished := list({trial.seed: trial for trial in group if trial.state == "finished"}.values()):
            lost = {trial.seed for trial in group if trial.state != "running"} - {trial.seed for trial in finished}
            candidates.append(Candidate(group[0].values, finished, len(lost)))
    return sorted(candidates, key=lambda candidate: (candidate.lost > 0, -candidate.mean))


def without_term(candidate: Candidate, weight: str, candidates: Sequence[Candidate]) -> Candidate | None:
    """The other candidate that differs from this one only in having this loss weight at zero."""
    wanted = candidate.values | {weight: 0}
    return next((other for other in candidates if other.values == wanted and other is not candidate), None)


def importance(trials: Sequence[Trial], keys: Sequence[str]) -> dict[str, float]:
    """Each setting's share of what a random forest loses when that setting is shuffled. Empty, if it can't say."""
    finished = [trial for trial in trials if trial.state == "finished"]
    scores = np.array([trial.score for trial in finished], float)
    if len(keys) < 2 or len(finished) < TRIALS_FOR_IMPORTANCE or np.ptp(scores) == 0:
        return {}
    ranks = np.column_stack([_ranks([trial.values[key] for trial in finished]) for key in keys])
    forest = RandomForestRegressor(64, max_samples=min(len(scores), 1000), random_state=0).fit(ranks, scores)
    losses = permutation_importance(forest, ranks, scores, random_state=0).importances_mean.clip(0)
    return dict(zip(keys, (losses / losses.sum()).tolist(), strict=True)) if losses.sum() else {}


def _ranks(values: list[Any]) -> np.ndarray:
    return np.unique(values if all(map(is_number, values)) else list(map(str, values)), return_inverse=True)[1]
