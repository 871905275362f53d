"""Graders beside each other, and the model beside each of them.

The reference label is the graders' majority, which holds each one's own vote and so would flatter them. Here each is
judged against every other grader in turn, and so is the model, on the same photographs. No hard case is left out.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

from retlab.clinical.cohorts import ScoredCohort
from retlab.clinical.outcomes import Outcome
from retlab.clinical.performance import Statistics, kappa, operating_point, share


@dataclass(frozen=True)
class GraderComparison:
    """For one outcome. Its shares count pairs of grades, so a photograph with three graders counts more than once."""

    agreement: Statistics  # the share of pairs that agree, and kappa
    graders: dict[str, tuple[Statistics, Statistics]]  # each one's operating point, and the model's beside it


def compare_graders(cohort: ScoredCohort, place: int, draws: int, seed: int) -> GraderComparison | None:
    """For the outcome in this place. None, unless a scored photograph has two grades."""
    graded = {
        grader: cohort.outcomes_of(targets[cohort.rows], cohort.logits)[place]
        for grader, targets in cohort.labels.graders.items()
    }
    by_grader, by_model = {}, {}
    for grader, own in graded.items():
        pairs = [_against(own, reference) for other, reference in graded.items() if other != grader]
        if any(len(called) for called, _ in pairs):
            by_grader[grader], by_model[grader] = map(Outcome.joined, zip(*pairs, strict=True))
    if not by_grader:
        return None
    both_ways = Outcome.joined(list(by_grader.values()))  # so that kappa is Fleiss's, and no grader comes first
    once = Outcome.joined([_against(*pair)[0] for pair in itertools.combinations(graded.values(), 2)])
    agreement = {
        "agreement": share((once.margin > 0) == once.truth, once.units),
        "kappa": kappa(both_ways, draws, seed),
    }
    points = {name: (operating_point(by_grader[name]), operating_point(by_model[name])) for name in by_grader}
    return GraderComparison(agreement, points)


def _against(grader: Outcome, reference: Outcome) -> tuple[Outcome, Outcome]:
    """On the photographs that both graded: the grader's calls against the reference, and the model's."""
    model = reference.of(np.isin(reference.rows, grader.rows))
    votes = grader.truth[np.isin(grader.rows, reference.rows)] - 0.5
    return Outcome(model.name, model.truth, votes, votes, model.units, model.rows), model
