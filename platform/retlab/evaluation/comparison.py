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


def macro_members(aurocs: Mapping[Cell, Estimate]) -> dict[Cell, list[Cell]]:
    """The cells of each mean over several tasks: a dataset's, and all datasets'. External sets stay apart."""
    members: dict[Cell, list[Cell]] = {}
    several_datasets, everything = len({cell.trained_on for cell in aurocs}) > 1, ALL_DATASETS
    while any(cell.dataset == everything for cell in aurocs):
        everything += " datasets"
    for cell, estimate in aurocs.items():
        if not math.isnan(estimate.value):
            members.setdefault(cell._replace(task=MACRO_AVERAGE), []).append(cell)
            if several_datasets and not cell.is_external:
                overall = cell._replace(dataset=everything, task=MACRO_AVERAGE, trained_on=everything)
                members.setdefault(overall, []).append(cell)
    return {mean: cells for mean, cells in members.items() if len(cells) > 1}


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
    for found in tests:
        families.setdefault(found.family, []).append(found)
    return [
        replace(found, p_holm=float(np.minimum(1, adjusted * chosen_among.get(found.cell.encoder, 1))))
        for family in families.values()
        for found, adjusted in zip(family, holm([member.p_value for member in family]), strict=True)
    ]


def too_few_draws(comparisons: Sequence[Comparison], draws: int, chosen_among: Mapping[str, int] = {}) -> list[str]:
    """A warning, if a verdict of no clear difference would follow from the settings, whatever the data."""
    sizes = Counter(found.family for found in comparisons if not math.isnan(found.p_value))
    tests = max(sizes.values(), default=0) * max(chosen_among.values(), default=1)
    return draws_warning(tests, draws, "Compare fewer encoders or tasks")


def _paired(scores: Mapping[Cell, PrimaryScore], first: Cell, second: Cell) -> Comparison:
    a, b = scores[first], scores[second]
    change = a.estimate - b.estimate
    found = Comparison(first, second.encoder, a.metric, change.value, *change.interval(), change.p_value())
    by_fold = compare_folds(() if change.withheld else np.subtract(a.repeats, b.repeats))
    return replace(found, by_fold=by_fold, withheld=change.withheld)


def against_the_baseline(found: Comparison, action: str) -> str:
    baseline = BASELINE_TITLES.get(found.other_protocol, found.other_protocol)
    title, change = METRIC_TITLES[found.metric], f"{action} {found.other} changes its {baseline}'s"
    if math.isnan(found.difference):
        return f"{change} {title} by an undefined amount."
    if found.withheld:
        return f"{change} {title} by {found.difference:+.3f}, which can't be tested: {found.withheld}."
    outcome = "no clear difference" if not found.winner else "a clear gain" if found.difference > 0 else "a clear loss"
    return (
        f"{change} {title} by {found.difference:+.3f} "
        f"({found.ci_low:+.3f} to {found.ci_high:+.3f}, Holm p = {found.p_holm:.2g}): {outcome}."
    )


def clear_winner(cells: Sequence[Cell], comparisons: Sequence[Comparison]) -> str | None:
    """Of one group's cells, best first: the encoder that the corrected tests put above every other."""
    return cells[0].encoder if 0 < len(_beaten_by(cells[0], comparisons)) == len(cells) - 1 else None


def _beaten_by(best: Cell, comparisons: Sequence[Comparison]) -> set[str]:
    own = (found for found in comparisons if found.cell == best and not found.other_protocol)
    return {found.other for found in own if found.winner == best.encoder}


def verdict(cells: Sequence[Cell], scores: Mapping[Cell, PrimaryScore], comparisons: Sequence[Comparison]) -> str:
    """For one group's cells, best first."""

    def listed(some: Sequence[Cell]) -> str:
        names = [f"{cell.encoder} ({scores[cell].estimate.value:.3f})" for cell in some]
        return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))

    best, found, title = cells[0].encoder, scores[cells[0]].estimate, METRIC_TITLES[scores[cells[0]].metric]
    if math.isnan(found.value):
        return f"No answer: {title} is undefined, because the scored photographs hold only one class or value."
    if found.withheld and len(cells) == 1:
        return f"{best} has {title} {found.value:.3f}, with no interval: {found.withheld}."
    if found.withheld:
        return f"The {title} of {listed(cells)} can't be compared: {found.withheld}."
    if len(cells) == 1:
        low, high = found.interval()
        return f"{best} reaches {title} {found.value:.3f} (95% interval {low:.3f} to {high:.3f})."
    beaten = _beaten_by(cells[0], comparisons)
    level, behind = ([cell for cell in cells if (cell.encoder in beaten) == side] for side in (False, True))
    if len(level) == 1:
        return f"{best} is best, with {title} {found.value:.3f}, clearly ahead of {listed(behind)}."
    rest = f" {best} is clearly ahead of {listed(behind)}." if behind else ""
    return f"No clear difference in {title} between {listed(level)}.{rest}"
