"""Encoders side by side: paired tests with Holm's correction, and what may be said of them in plain words."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from retlab.evaluation.plan import FINETUNE, PROBE, Cell
from retlab.stats.bootstrap import Estimate, mean_of
from retlab.stats.significance import ALPHA, compare_folds, holm

ALL_DATASETS, MACRO_AVERAGE = "all", "macro_average"
METRIC_TITLES = {"auroc": "AUROC", "macro_f1": "macro-F1", "r2": "R²"}


@dataclass(frozen=True)
class Comparison:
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

    @property
    def rival(self) -> Cell:
        return self.cell._replace(encoder=self.other, protocol=self.other_protocol or self.cell.protocol)

    @property
    def winner(self) -> str:
        if not self.p_holm < ALPHA:
            return ""
        ahead = self.cell if self.difference > 0 else self.rival
        return ahead.protocol if self.other_protocol else ahead.encoder


@dataclass(frozen=True)
class Standing:
    """One encoder's headline result in one cell."""

    metric: str
    estimate: Estimate
    repeats: Sequence[float] = ()


def contest_of(cell: Cell) -> Cell:
    """What the cells of rival encoders have in common."""
    return cell._replace(encoder="")


def contests(standings: Mapping[Cell, Standing]) -> dict[Cell, list[Cell]]:
    """The cells of each contest, best first. Those with no defined result come last."""
    rivals: dict[Cell, list[Cell]] = {}
    for cell in standings:
        rivals.setdefault(contest_of(cell), []).append(cell)
    return {
        contest: sorted(cells, key=lambda cell: -np.nan_to_num(standings[cell].estimate.value, nan=-math.inf))
        for contest, cells in rivals.items()
    }


def macro_averages(aurocs: Mapping[Cell, Estimate]) -> dict[Cell, Standing]:
    """Mean AUROC over each dataset's tasks, and over all tasks, where there are several."""
    members: dict[Cell, list[Estimate]] = {}
    several_datasets = len({cell.dataset for cell in aurocs}) > 1
    for cell, estimate in aurocs.items():
        if not math.isnan(estimate.value):
            members.setdefault(cell._replace(task=MACRO_AVERAGE), []).append(estimate)
            if several_datasets:
                overall = cell._replace(dataset=ALL_DATASETS, task=MACRO_AVERAGE, trained_on=ALL_DATASETS)
                members.setdefault(overall, []).append(estimate)
    return {cell: Standing("auroc", mean_of(found)) for cell, found in members.items() if len(found) > 1}


def compare(standings: Mapping[Cell, Standing]) -> list[Comparison]:
    """Every pair of encoders in every contest, and each fine-tuning against its probe.

    A family of tests is one dataset under one protocol, or its fine-tunings against their probes.
    """
    families: dict[tuple[str, str], list[Comparison]] = {}
    for contest, cells in contests(standings).items():
        for first, second in itertools.combinations(cells, 2):
            families.setdefault((contest.dataset, contest.protocol), []).append(_paired(standings, first, second))
    for cell in standings:
        if cell.protocol == FINETUNE:
            found = _paired(standings, cell, cell._replace(protocol=PROBE))
            families.setdefault((cell.dataset, "against the probe"), []).append(replace(found, other_protocol=PROBE))
    return [
        replace(comparison, p_holm=float(adjusted))
        for family in families.values()
        for comparison, adjusted in zip(family, holm([member.p_value for member in family]), strict=True)
    ]


def _paired(standings: Mapping[Cell, Standing], first: Cell, second: Cell) -> Comparison:
    a, b = standings[first], standings[second]
    change = a.estimate - b.estimate
    found = Comparison(first, second.encoder, a.metric, change.value, *change.interval(), change.p_value())
    return replace(found, by_fold=compare_folds(np.subtract(a.repeats, b.repeats)))


def against_the_probe(found: Comparison) -> str:
    title = METRIC_TITLES[found.metric]
    if math.isnan(found.difference):
        return f"The effect of fine-tuning {found.other} on {title} is undefined."
    outcome = {FINETUNE: "a clear gain", PROBE: "a clear loss", "": "no clear difference"}[found.winner]
    return (
        f"Fine-tuning {found.other} changes its probe's {title} by {found.difference:+.3f} "
        f"({found.ci_low:+.3f} to {found.ci_high:+.3f}, Holm p = {found.p_holm:.2g}): {outcome}."
    )


def clear_winner(cells: Sequence[Cell], comparisons: Sequence[Comparison]) -> str | None:
    """Of one contest's cells, best first: the encoder that the corrected tests put above every other."""
    return cells[0].encoder if 0 < len(_beaten_by(cells[0], comparisons)) == len(cells) - 1 else None


def _beaten_by(best: Cell, comparisons: Sequence[Comparison]) -> set[str]:
    own = (found for found in comparisons if found.cell == best and not found.other_protocol)
    return {found.other for found in own if found.winner == best.encoder}


def verdict(cells: Sequence[Cell], standings: Mapping[Cell, Standing], comparisons: Sequence[Comparison]) -> str:
    """For one contest's cells, best first."""
    best, title = cells[0], METRIC_TITLES[standings[cells[0]].metric]
    value = standings[best].estimate.value
    if math.isnan(value):
        return f"No answer: {title} is undefined, because the scored photographs hold only one class or value."
    if len(cells) == 1:
        low, high = standings[best].estimate.interval()
        return f"{best.encoder} reaches {title} {value:.3f} (95% interval {low:.3f} to {high:.3f})."
    beaten = _beaten_by(best, comparisons)
    level = [cell for cell in cells if cell.encoder not in beaten]

    def listed(some: Sequence[Cell]) -> str:
        names = [f"{cell.encoder} ({standings[cell].estimate.value:.3f})" for cell in some]
        return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))

    behind = [cell for cell in cells if cell.encoder in beaten]
    if len(level) == 1:
        return f"{best.encoder} is best, with {title} {value:.3f}, clearly ahead of {listed(behind)}."
    rest = f" {best.encoder} is clearly ahead of {listed(behind)}." if behind else ""
    return f"No clear difference in {title} between {listed(level)}.{rest}"
