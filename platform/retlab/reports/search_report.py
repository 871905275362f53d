"""A search's report.html, with its figures and its table of candidates as files."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from typing import Any

from retlab.config.loss_weights import terms_in_use, weighted_term
from retlab.reports.figures import Drawing
from retlab.reports.formats import with_interval
from retlab.reports.pages import render
from retlab.reports.search_figures import SearchFigures
from retlab.reports.search_findings import SearchFindings
from retlab.search.journal import Trial, shown
from retlab.search.ranking import PairedScores, RankedCandidate, importance, without_term
from retlab.search.space import Space
from retlab.stats.bootstrap import Estimate

ROWS_SHOWN = {"grid": 100, "tpe": 10, "notes": 50}
OTHER_METRICS = {"validation/macro_held_out_auroc": "Held-out AUROC", "validation/macro_auprc": "Macro AUPRC"}


def shown_candidates(space: Space, candidates: Sequence[RankedCandidate]) -> Sequence[RankedCandidate]:
    """The best ones, which get a row in the report."""
    return candidates[: ROWS_SHOWN["grid" if space.rows else "tpe"]]


def search_report(
    space: Space,
    trials: Sequence[Trial],
    candidates: Sequence[RankedCandidate],
    findings: SearchFindings,
    synthetic: bool,
) -> tuple[str, dict[str, bytes]]:
    """The page, and its figures by their paths. No figure shows a photograph."""
    drawings = _drawings(space, trials, candidates, findings)
    noted = [[trial.name, trial.state, trial.note] for trial in trials if trial.note]
    page = render(
        "search.html",
        title=f"Search: {space.name}",
        findings=findings,
        synthetic=synthetic,
        states=Counter(trial.state for trial in trials),
        has_lines=space.has_lines,
        is_grid=bool(space.rows),
        of_weights=any(map(weighted_term, space.keys)),
        ranking=_ranking(space, candidates, findings),
        figures={name: drawing.uri for name, drawing in drawings.items()},
        notes=[["Trial", "State", "Note"], *noted[: ROWS_SHOWN["notes"]]],
    )
    return page, {f"figures/{name}.png": drawing.content for name, drawing in drawings.items()}


def candidate_rows(space: Space, candidates: Sequence[RankedCandidate], paired: PairedScores) -> list[dict[str, Any]]:
    """`candidates.csv`: the numbers behind the figures' points and intervals."""
    rows = []
    for candidate in candidates:
        row = candidate.values | {"seeds": len(candidate.trials), "score": candidate.mean, "sd": candidate.sd}
        row["loss_terms"] = " + ".join(terms_in_use(space.settings(candidate.values)))
        row |= _cells("gain", paired.gain(candidate))
        for key in filter(weighted_term, space.keys if space.has_lines else ()):
            plain = without_term(candidate, key, candidates)
            row |= _cells(f"gain_of_{weighted_term(key)}", paired.gain(candidate, plain) if plain else None)
        rows.append(row)
    return rows


def _cells(name: str, gain: Estimate | None) -> dict[str, float | None]:
    low, high = gain.interval() if gain and not gain.withheld else (None, None)
    return {name: gain.value if gain else None, f"{name}_ci_low": low, f"{name}_ci_high": high}


def _drawings(
    space: Space, trials: Sequence[Trial], candidates: Sequence[RankedCandidate], findings: SearchFindings
) -> dict[str, Drawing]:
    figures = SearchFigures(space, candidates, findings)
    shares = importance(trials, space.keys)
    tasks = {name: value for name, value in findings.start.items() if name.endswith("/auroc")}
    drawings = {"sensitivity": figures.sensitivity(), "history": figures.history(trials)}
    if len(space.keys) == 1 and len(tasks) > 1:
        drawings["by_task"] = figures.by_task(tasks)
    if len(space.keys) > 1 and not space.is_ablation:
        weights = list(filter(weighted_term, space.keys))
        by_importance = sorted(space.keys, key=lambda key: -shares.get(key, 0))
        drawings["heat_map"] = figures.heat_map(*(weights if len(weights) == 2 else by_importance[:2]))
    if shares:
        drawings["importance"] = figures.importance(shares)
    return drawings


def _ranking(space: Space, candidates: Sequence[RankedCandidate], findings: SearchFindings) -> list[list[str]]:
    """The header, a row for each candidate, and one for the reference."""
    rows = [_ranked(space, candidate, findings) for candidate in shown_candidates(space, candidates)]
    reference = {"Trials": findings.reference_name, findings.label: f"{findings.reference:.4f}"}
    reference |= {
        title: f"{findings.start[name]:.4f}" for name, title in OTHER_METRICS.items() if name in findings.start
    }
    if not findings.start:
        reference |= {key: shown(space.own_value(key)) for key in space.keys}
    columns = [column for column in rows[0] if any(row[column] for row in rows)]
    header = [column.removeprefix("frequency.") for column in columns]
    return [header, *([row.get(column, "") for column in columns] for row in (*rows, reference))]


def _ranked(space: Space, candidate: RankedCandidate, findings: SearchFindings) -> dict[str, str]:
    def mean(metric: str) -> float:
        return statistics.fmean(trial.metrics.get(metric, math.nan) for trial in candidate.trials)

    lost = f" ({candidate.lost} lost)" if candidate.lost else ""
    row = {"Trials": ", ".join(str(trial.number) for trial in candidate.trials) + lost}
    if space.is_ablation:
        row["Changes"] = space.describe(candidate.values)
    else:
        row |= {key: shown(candidate.values[key]) for key in space.keys}
    row[findings.label] = f"{candidate.mean:.4f}"
    if findings.paired:
        gain = findings.paired.gain(candidate)
        row["Gain over the start"] = with_interval(gain.value, *gain.interval(), "+.3f") if gain else ""
        row["SD over seeds"] = "" if candidate.sd is None else f"{candidate.sd:.4f}"
        row |= {title: f"{mean(name):.4f}" for name, title in OTHER_METRICS.items() if name in findings.start}
        row["Photographs"] = f"{mean('photographs'):.0f}"
        if not space.is_ablation:
            row["Loss terms"] = " + ".join(terms_in_use(space.settings(candidate.values)))
    return row
