"""Differences between a search's candidates, with intervals from a paired bootstrap over the validation patients."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from retlab.search.ranking import RankedCandidate
from retlab.stats.bootstrap import Estimate, mean_of_repeats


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
