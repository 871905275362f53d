"""A search's report.html."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from retlab.reports.pages import render
from retlab.reports.search_figures import WEIGHTS, SearchFigures, shown
from retlab.search.journal import Trial
from retlab.search.ranking import Candidate, importance
from retlab.search.space import Space

ROWS_SHOWN = {"grid": 100, "tpe": 10, "notes": 50}
OTHER_METRICS = {"validation/macro_held_out_auroc": "Held-out AUROC", "validation/macro_auprc": "Macro AUPRC"}


@dataclass(frozen=True)
class Findings:
    """What a search's objective has to say of the best candidate."""

    answer: str
    method: str
    label: str  # of the score
    reference: float
    reference_name: str
    start: Mapping[str, float] = field(default_factory=dict)  # the starting encoder's metrics
    held_out: list[dict[str, Any]] = field(default_factory=list)
    tables: Mapping[str, list[list[str]]] = field(default_factory=dict)
    overlays: Mapping[str, str] = field(default_factory=dict)


def training_findings(best: Candidate, start: Mapping[str, float], metric: str, probed: str) -> Findings:
    values = ", ".join(f"{key}={shown(value)}" for key, value in best.values.items())
    spread = "on one seed" if best.sd is None else f"± {best.sd:.3f} (SD of {len(best.scores)} seeds)"
    if best.mean <= start[metric]:
        caution = "No candidate beat the start."
    else:
        caution = "The best of several is partly luck: confirm it with `retlab evaluate` before you rely on it."
    answer = (
        f"The best candidate is {values}, with validation AUROC {best.mean:.3f} {spread}. "
        f"The starting encoder has {start[metric]:.3f}. {caution}"
    )
    method = (
        f"Each trial is a pre-training run, probed on {probed}. The score is the mean AUROC. No test label was scored."
    )
    return Findings(answer, method, "Validation macro AUROC", start[metric], "starting encoder", start)


def search_report(
    space: Space, trials: Sequence[Trial], candidates: Sequence[Candidate], findings: Findings, synthetic: bool
) -> str:
    figures = SearchFigures(space, candidates, findings.label, findings.reference, findings.reference_name)
    shares = importance(trials, space.keys)
    pair = WEIGHTS if set(WEIGHTS) <= set(space.keys) else sorted(space.keys, key=lambda key: -shares.get(key, 0))[:2]
    tasks = {name: value for name, value in findings.start.items() if name.endswith("/auroc")}
    noted = [trial for trial in trials if trial.note]
    return render(
        "search.html",
        title=f"Search: {space.name}",
        findings=findings,
        synthetic=synthetic,
        states=Counter(trial.state for trial in trials),
        is_grid=bool(space.rows),
        of_weights=bool(set(WEIGHTS) & set(space.keys)),
        ranking=_ranking(space, candidates, findings),
        sensitivity=figures.sensitivity(),
        by_task=figures.by_task(tasks) if len(space.keys) == 1 and len(tasks) > 1 else None,
        heat_map=figures.heat_map(*pair) if len(pair) == 2 else None,
        history=figures.history(trials),
        importance=figures.importance(shares) if shares else None,
        notes=[["Trial", "State", "Note"], *([t.name, t.state, t.note] for t in noted[: ROWS_SHOWN["notes"]])],
    )


def _ranking(space: Space, candidates: Sequence[Candidate], findings: Findings) -> list[list[str]]:
    def mean(candidate: Candidate, metric: str) -> float:
        return sum(trial.metrics.get(metric, float("nan")) for trial in candidate.trials) / len(candidate.trials)

    trained = bool(findings.start)
    metrics = {name: title for name, title in OTHER_METRICS.items() if name in findings.start}
    extra = ["SD over seeds", *metrics.values(), "Photographs"] if trained else []
    rows = [["Trials", *(key.removeprefix("frequency.") for key in space.keys), findings.label, *extra]]
    for one in candidates[: ROWS_SHOWN["grid" if space.rows else "tpe"]]:
        numbers = ", ".join(str(trial.number) for trial in one.trials) + (f" ({one.lost} lost)" if one.lost else "")
        rows.append([numbers, *(shown(one.values[key]) for key in space.keys), f"{one.mean:.4f}"])
        if trained:
            sd = "" if one.sd is None else f"{one.sd:.4f}"
            rows[-1] += [sd, *(f"{mean(one, name):.4f}" for name in metrics), f"{mean(one, 'photographs'):.0f}"]
    own = ["" if trained else shown(space.own_value(key)) for key in space.keys]
    rest = ["", *(f"{findings.start[name]:.4f}" for name in metrics), ""] if trained else []
    return [*rows, [findings.reference_name, *own, f"{findings.reference:.4f}", *rest]]
