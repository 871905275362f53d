"""Encoders side by side: paired tests with Holm's correction, and what may be said of them in plain words."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from retlab.evaluation.plan import MACRO_AVERAGE as MACRO_AVERAGE
from retlab.evaluation.plan import Cell
from retlab.stats.bootstrap import Estimate
from retlab.stats.significance import ALPHA, compare_folds, draws_warning, holm

ALL_DATASETS = "all"
BASELINE_TITLES = {"few-shot": "probe", "segment-linear": "linear head"}
METRIC_TITLES = {"auroc": "AUROC", "macro_f1": "macro-F1", "r2": "R²", "dice": "Dice", "auprc": "AUPRC"}


@dataclass(frozen=True)
class Comparison:
    """The paired test of one cell against a rival."""

    cell: Cell  # the first encoder's
    other: str
    metric: str
    difference: float
    ci_low: float
    ci_high: float
    p_value: float
    p_holm: float = math.nan
    delong_p: float = math.nan
    by_fold: dict[str, float] = field(default_factory=dict)
    other_protocol: str = ""  # where one encoder is compared with itself
    withheld: str = ""  # why there is no interval and no test

    @property
    def rival(self) -> Cell:
        return self.cell._replace(encoder=self.other, protocol=self.other_protocol or self.cell.protocol)

    @property
    def family(self) -> tuple[str, str]:
        """Of the tests that are corrected together: one dataset's under one protocol, or those against baselines."""
        return self.cell.dataset, "" if self.other_protocol else self.cell.protocol

    @property
    def winner(self) -> str:
        if not self.p_holm < ALPHA:
            return ""
        ahead = self.cell if self.difference > 0 else self.rival
        return ahead.protocol if self.other_protocol else ahead.encoder


@dataclass(frozen=True)
class PrimaryScore:
    """The score by which a cell is ranked."""

    metric: str
    estimate: Estimate
    repeats: Sequence[float] = ()


def group_of(cell: Cell) -> Cell:
    """What the cells of rival encoders have in common."""
    return cell._replace(encoder="")


def rankings(scores: Mapping[Cell, PrimaryScore]) -> dict[Cell, list[Cell]]:
    """The cells of each group, best first. Those with no defined result come last."""
    rivals: dict[Cell, list[Cell]] = {}
    for cell in scores:
        rivals.setdefault(group_of(cell), []).append(cell)
    return {
        group: sorted(cells, key=lambda cell: -np.nan_to_num(scores[cell].estimate.value, nan=-math.inf))
        for group, cells in rivals.items()
    }


def macro_members(cells: Sequence[Cell], over_datasets: bool) -> dict[Cell, list[Cell]]:
    """The cells of each mean over several tasks: a dataset's, and perhaps all datasets'. External sets stay apart."""
    has_overall_mean = over_datasets and len({cell.trained_on for cell in cells}) > 1
    everything = ALL_DATASETS
    while any(cell.dataset == everything for cell in cells):  # a dataset may have that name
        everything += " datasets"
    members: dict[Cell, list[Cell]] = {}
    for cell in cells:
        members.setdefault(cell._replace(task=MACRO_AVERAGE), []).append(cell)
        if has_overall_mean and not cell.is_external:
            overall = cell._replace(dataset=everything, task=MACRO_AVERAGE, trained_on=everything)
            members.setdefault(overall, []).append(cell)
    return {mean: own for mean, own in members.items() if len(own) > 1}


def compare(
    scores: Mapping[Cell, PrimaryScore], baselines: Mapping[str, str] = {}, chosen_among: Mapping[str, int] = {}
) -> list[Comparison]:
    """Every pair of encoders in every group, and each encoder with itself under its protocol's baseline.

    An encoder that was `chosen_among` several on these same photographs had as many chances to lead, so its p-values
    are multiplied.
    """
    tests = [_paired(scores, *pair) for cells in rankings(scores).values() for pair in itertools.combinations(cells, 2)]
    for cell in scores:
        if (baseline := cell._replace(protocol=baselines.get(cell.protocol, ""))) in scores:
            tests.append(replace(_paired(scores, cell, baseline), other_protocol=baseline.protocol))
    families: dict[tuple[str, str], list[Comparison]] = {}
    for test in tests:
        families.setdefault(test.family, []).append(test)
    corrected = []
    for family in families.values():
        for test, p_holm in zip(family, holm([member.p_value for member in family]), strict=True):
            chances = chosen_among.get(test.cell.encoder, 1)
            corrected.append(replace(test, p_holm=float(np.minimum(1, p_holm * chances))))
    return corrected


def too_few_draws(comparisons: Sequence[Comparison], draws: int, chosen_among: Mapping[str, int] = {}) -> list[str]:
    """A warning, if a verdict of no clear difference would follow from the settings, whatever the data."""
    sizes = Counter(test.family for test in comparisons if not math.isnan(test.p_value))
    tests = max(sizes.values(), default=0) * max(chosen_among.values(), default=1)
    return draws_warning(tests, draws, "Compare fewer encoders or tasks")


def _paired(scores: Mapping[Cell, PrimaryScore], first: Cell, second: Cell) -> Comparison:
    change = scores[first].estimate - scores[second].estimate
    by_fold = compare_folds(() if change.withheld else np.subtract(scores[first].repeats, scores[second].repeats))
    figures = change.value, *change.interval(), change.p_value()
    return Comparison(first, second.encoder, scores[first].metric, *figures, by_fold=by_fold, withheld=change.withheld)


def against_the_baseline(test: Comparison, action: str) -> str:
    """A sentence, such as "Fine-tuning dinov2-small changes its probe's AUROC by ..."."""
    baseline = BASELINE_TITLES.get(test.other_protocol, test.other_protocol)
    opening = f"{action} {test.other} changes its {baseline}'s {METRIC_TITLES[test.metric]} by"
    if math.isnan(test.difference):
        return f"{opening} an undefined amount."
    if test.withheld:
        return f"{opening} {test.difference:+.3f}, which can't be tested: {test.withheld}."
    outcome = "a clear gain" if test.difference > 0 else "a clear loss"
    evidence = f"{test.ci_low:+.3f} to {test.ci_high:+.3f}, Holm p = {test.p_holm:.2g}"
    return f"{opening} {test.difference:+.3f} ({evidence}): {outcome if test.winner else 'no clear difference'}."


def clear_winner(cells: Sequence[Cell], comparisons: Sequence[Comparison]) -> str | None:
    """Of one group's cells, best first: the encoder that the corrected tests put above every other."""
    return cells[0].encoder if 0 < len(_beaten_by(cells[0], comparisons)) == len(cells) - 1 else None


def _beaten_by(best: Cell, comparisons: Sequence[Comparison]) -> set[str]:
    own = (test for test in comparisons if test.cell == best and not test.other_protocol)
    return {test.other for test in own if test.winner == best.encoder}


def verdict(cells: Sequence[Cell], scores: Mapping[Cell, PrimaryScore], comparisons: Sequence[Comparison]) -> str:
    """Which encoder is ahead, in words, of one group's cells, best first."""

    def listed(some: Sequence[Cell]) -> str:
        names = [f"{cell.encoder} ({scores[cell].estimate.value:.3f})" for cell in some]
        return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))

    best, estimate = cells[0].encoder, scores[cells[0]].estimate
    title = METRIC_TITLES[scores[cells[0]].metric]
    if math.isnan(estimate.value):
        return f"No answer: {title} is undefined, because the scored photographs hold only one class or value."
    if estimate.withheld and len(cells) == 1:
        return f"{best} has {title} {estimate.value:.3f}, with no interval: {estimate.withheld}."
    if estimate.withheld:
        return f"The {title} of {listed(cells)} can't be compared: {estimate.withheld}."
    if len(cells) == 1:
        low, high = estimate.interval()
        return f"{best} reaches {title} {estimate.value:.3f} (95% interval {low:.3f} to {high:.3f})."
    beaten = _beaten_by(cells[0], comparisons)
    level = [cell for cell in cells if cell.encoder not in beaten]
    behind = [cell for cell in cells if cell.encoder in beaten]
    if len(level) == 1:
        return f"{best} is best, with {title} {estimate.value:.3f}, clearly ahead of {listed(behind)}."
    rest = f" {best} is clearly ahead of {listed(behind)}." if behind else ""
    return f"No clear difference in {title} between {listed(level)}.{rest}"
