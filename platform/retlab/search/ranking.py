"""From trials to candidates, the best of them, their gains, and the settings that mattered."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import optuna
from optuna.distributions import IntDistribution
from optuna.importance import MeanDecreaseImpurityImportanceEvaluator, get_param_importances

from retlab.search.journal import Trial, is_number
from retlab.search.space import Values
from retlab.stats.bootstrap import Estimate, mean_of_repeats

TRIALS_FOR_IMPORTANCE = 4


@dataclass(frozen=True)
class RankedCandidate:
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


@dataclass(frozen=True)
class PairedScores:
    """Scores that were all bootstrapped with the same draws of patients, so that any two can be subtracted."""

    start: Estimate
    trials: Mapping[int, Estimate]  # by number. A trial whose encoder is gone has none

    def score(self, candidate: RankedCandidate) -> Estimate | None:
        """The mean over its seeds."""
        if any(trial.number not in self.trials for trial in candidate.trials):
            return None
        return mean_of_repeats([self.trials[trial.number] for trial in candidate.trials])

    def gain(self, candidate: RankedCandidate, over: RankedCandidate | None = None) -> Estimate | None:
        """Over another candidate, or else over the starting encoder."""
        own, other = self.score(candidate), self.score(over) if over else self.start
        return own - other if own and other else None


def rank(trials: Sequence[Trial]) -> list[RankedCandidate]:
    """Best first, by the mean over seeds. One that lost a seed comes after those that lost none."""
    groups = defaultdict(list)
    for trial in trials:
        groups[str(trial.values)].append(trial)
    candidates = []
    for group in groups.values():
        if finished := list({trial.seed: trial for trial in group if trial.state == "finished"}.values()):
            lost = {trial.seed for trial in group if trial.state != "running"} - {trial.seed for trial in finished}
            candidates.append(RankedCandidate(group[0].values, finished, len(lost)))
    return sorted(candidates, key=lambda candidate: (candidate.lost > 0, -candidate.mean))


def without_term(
    candidate: RankedCandidate, weight: str, candidates: Sequence[RankedCandidate]
) -> RankedCandidate | None:
    """The other candidate that differs from this one only in having this loss weight at zero."""
    wanted = candidate.values | {weight: 0}
    return next((other for other in candidates if other.values == wanted and other is not candidate), None)


def importance(trials: Sequence[Trial], keys: Sequence[str]) -> dict[str, float]:
    """Each setting's share in a random forest's account of the scores. Empty, if it can't say."""
    finished = [trial for trial in trials if trial.state == "finished"]
    if len(keys) < 2 or len(finished) < TRIALS_FOR_IMPORTANCE or len({trial.score for trial in finished}) == 1:
        return {}
    ranks = {key: _ranks([trial.values[key] for trial in finished]) for key in keys}
    distributions: Any = dict.fromkeys(keys, IntDistribution(0, len(finished)))
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study()
    for row, trial in enumerate(finished):
        values = {key: ranks[key][row] for key in keys}
        study.add_trial(optuna.create_trial(params=values, distributions=distributions, value=trial.score))
    shares = get_param_importances(study, evaluator=MeanDecreaseImpurityImportanceEvaluator(seed=0))
    return {key: float(shares[key]) for key in keys}


def _ranks(values: list[Any]) -> list[int]:
    """So that settings of any kind and scale, even lists, are alike to the forest."""
    comparable = values if all(map(is_number, values)) else list(map(str, values))
    return list(np.unique(comparable, return_inverse=True)[1].tolist())
