"""A model's README.md. It holds no photograph, file name or patient ID."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from retlab.evaluation.comparison import METRIC_TITLES
from retlab.evaluation.outcome import Outcome
from retlab.evaluation.plan import Cell
from retlab.evaluation.scoring import point_values, replicates_of
from retlab.reports.evaluation_summary import with_interval

SHOWN = ("auroc", "macro_f1", "r2", "mae", "sensitivity_at_specificity", "specificity_reached", "calibrated ece")


def model_card(about: Mapping[str, Any], outcome: Outcome, cell: Cell, warnings: Sequence[str]) -> str:
    question, encoder = outcome.plan.question_of(cell), about["encoder"]
    kept = [row["epoch"] for row in about["epochs"] if row["kept"]]
    how = f"fine-tuned, keeping epoch {kept[0]} of {len(about['epochs'])}" if kept else "frozen, under a linear probe"
    where = "Its weights are in this folder." if encoder["stored"] else "It is loaded by name, and verified."
    part = "validation" if outcome.plan.settings.splits.score_on != "test" else "test"
    lines = [
        f"# {_text(cell.task)} on {_text(cell.dataset)}",
        "",
        "**For research, not for diagnosis.** Other cameras and populations need their own test.",
        "",
        f"- Task: {_text(question.task)}.",
        *([f"- Classes: {_text(', '.join(question.task.classes))}."] if question.task.classes else []),
        f"- Encoder: {_text(cell.encoder)}, {how}. {where} Its licence applies to this model.",
        f"- Data: {about['train_labels']} training and {about['validation_labels']} validation "
        f"{'synthetic images' if about['synthetic'] else 'photographs'} of {_text(cell.dataset)}.",
    ]
    if about["threshold"] is not None:
        lines.append(f"- The decision's threshold gives {100 * about['specificity']:g}% specificity on validation.")
    if about["folds"] > 1:
        own = [fit for fit in replicates_of(outcome.predictions[cell]) if fit.fold == about["fold"]]
        metric = outcome.metric_of(cell)
        lines.append(
            f"- This is fold {about['fold']} of a cross-validation's {about['folds']} fits, counted from 0. On its own "
            f"{len(own[0].rows)} test photographs, {METRIC_TITLES[metric]} is "
            f"{point_values(question.task.kind, own)[metric]:.3f}. The table is the mean of all the fits."
        )
    scores = [outcome.scores[cell._replace(dataset=name)] for name in question.scored_on]
    titles = (
        f"{_text(name)} ({s.photographs} photographs)" for name, s in zip(question.scored_on, scores, strict=True)
    )
    table = [[f"On {part} data, with 95% intervals", *titles], ["---"] * (1 + len(scores))]
    table += [[m, *(with_interval(*s.intervals[m]) for s in scores)] for m in SHOWN if m in scores[0].intervals]
    lines += ["", *(f"| {' | '.join(row)} |" for row in table), ""]
    if warnings:
        lines += ["The evaluation's warnings:", "", *(f"- {_text(warning)}" for warning in warnings), ""]
    return "\n".join([*lines, "To use it: `retlab predict THIS_FOLDER PHOTOS --out predictions.csv`", ""])


def _text(value: object) -> str:
    """Never read as Markdown or HTML."""
    return re.sub(r"([\\`*\[\]<>|&#~!$]|(?<!\w)_)", r"\\\1", " ".join(str(value).split()))
