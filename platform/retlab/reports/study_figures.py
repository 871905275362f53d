"""A study's figures, as vector drawings."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.special import expit

from retlab.clinical.assessment import Assessment, Breakdown
from retlab.clinical.outcomes import Outcome
from retlab.clinical.performance import DECISION_RISKS, Statistics, net_benefit, risk_groups
from retlab.reports.figures import Drawing, colour
from retlab.reports.formats import number
from retlab.reports.study_tables import roc_points
from retlab.reports.study_text import TITLES, estimate

GUIDE: Any = {"color": "#999999", "linestyle": ":", "linewidth": 1}
BOX: Any = {"boxstyle": "round,pad=0.5", "facecolor": "#eaf3fb", "edgecolor": colour(0)}
ARROW: Any = {"arrowstyle": "->", "color": "#555555", "shrinkA": 0, "shrinkB": 0}
SQUARE = (3.4, 3.4)


def flow_chart(name: str, steps: Sequence[tuple[str, int]]) -> Drawing:
    left_out = [f"{step.removeprefix('Left out: ')}: {count}" for step, count in steps if step.startswith("Left out")]
    ends = steps[1 + len(left_out) :]
    with (drawing := Drawing())(size=(6.4, 2.7), kind="svg") as (axis,):
        axis.set(xlim=(0, 1), ylim=(0, 1))
        axis.set_axis_off()
        axis.text(0.27, 0.9, f"{_short(name)}\n{steps[0][1]} files", ha="center", va="center", bbox=BOX)
        axis.plot([0.27, 0.27], [0.85, 0.34], color=ARROW["color"], linewidth=1)
        axis.annotate("", (0.405, 0.58), (0.27, 0.58), arrowprops=ARROW)
        aside = BOX | {"facecolor": "#f3f5f8", "edgecolor": "#999999"}
        axis.text(0.42, 0.58, "\n".join(["Left out:", *left_out]), va="center", bbox=aside)
        for across, (step, count) in zip([0.27] if len(ends) == 1 else [0.12, 0.42], ends, strict=True):
            axis.annotate("", (across, 0.19), (0.27, 0.34), arrowprops=ARROW)
            axis.text(across, 0.1, f"{step}\n{count} photographs", ha="center", va="center", bbox=BOX)
    return drawing


def curves(assessment: Assessment, outcome: Outcome) -> dict[str, Drawing]:
    """Each is a file of its own, since journals ask for that."""
    panels: dict[str, Callable[[Any, Outcome, Statistics], None]] = {"agreement": _agreement}
    if assessment.cohort.task.kind != "regression":
        panels = {"roc": _roc, "calibration": _calibration, "decision-curve": _decision_curve}
    drawings = {name: Drawing() for name in panels}
    for name, draw in panels.items():
        with drawings[name](size=SQUARE, kind="svg") as (axis,):
            draw(axis, outcome, assessment.of_photographs(outcome.name))
    return drawings


def forest_plot(breakdowns: Sequence[Breakdown], everyone: Statistics) -> Drawing:
    groups = [
        (_short(f"{part.column}: {value}") + f" ({size})", found, index)
        for index, part in enumerate(breakdowns)
        for value, (size, found) in part.groups.items()
    ]
    metrics = list(breakdowns[0].p_values)
    with (drawing := Drawing())(len(metrics), size=(3.3, 0.8 + 0.24 * len(groups)), kind="svg") as axes:
        for axis, metric in zip(axes, metrics, strict=True):
            axis.axvline(everyone[metric].value, **GUIDE)
            for place, (_, found, index) in enumerate(groups):
                axis.plot([found[metric].low, found[metric].high], [place] * 2, color=colour(index))
                axis.plot(found[metric].value, place, "s", color=colour(index), markersize=4)
            axis.locator_params(axis="x", nbins=4)
            axis.set_yticks(range(len(groups)), [name if axis is axes[0] else "" for name, *_ in groups])
            axis.set(ylim=(len(groups) - 0.5, -0.5), xlabel=TITLES.get(metric, metric.capitalize()))
    return drawing


def _roc(axis: Any, outcome: Outcome, found: Statistics) -> None:
    points = roc_points(outcome)
    axis.plot([0, 1], [0, 1], **GUIDE)
    axis.plot([1 - row["specificity"] for row in points], [row["sensitivity"] for row in points], color=colour(0))
    at_threshold = 1 - found["specificity"].value, found["sensitivity"].value
    axis.plot(*at_threshold, "o", color=colour(1), label="the model's calls")
    axis.legend(frameon=False, loc="lower right")
    axis.set(xlabel="1 - specificity", ylabel="Sensitivity", title=f"AUROC {estimate(found['auroc'])}")


def _calibration(axis: Any, outcome: Outcome, found: Statistics) -> None:
    axis.plot([0, 1], [0, 1], **GUIDE)
    counts, edges = np.histogram(expit(outcome.log_odds), 40, (0, 1))
    axis.stairs(0.12 * counts / counts.max(), edges, fill=True, color="#d8dde4", label="how many have each risk")
    risks, observed = zip(*risk_groups(outcome), strict=True)
    axis.vlines(risks, [share.low for share in observed], [share.high for share in observed], colour(0))
    axis.plot(risks, [share.value for share in observed], "o-", color=colour(0), markersize=4)
    slope, intercept = (number(found[f"calibration_{name}"].value, ".2f") for name in ("slope", "intercept"))
    title = f"Slope {slope}, intercept {intercept}"
    axis.set(xlabel="Predicted risk", ylabel="Share that is positive", title=title)


def _decision_curve(axis: Any, outcome: Outcome, _: Statistics) -> None:
    model, everyone = net_benefit(outcome)
    axis.plot(DECISION_RISKS, model, color=colour(0), label="by the model's risk")
    axis.plot(DECISION_RISKS, everyone, color=colour(1), linewidth=1, label="on everyone")
    axis.axhline(0, **GUIDE, label="on no one")
    top = 1.3 * max(float(outcome.truth.mean()), 0.01)
    axis.legend(frameon=False, loc="upper right", fontsize=8)
    axis.set(xlabel="Risk at which one would act", ylabel="Net benefit", ylim=(-top / 8, top), title="Decision curve")


def _agreement(axis: Any, outcome: Outcome, found: Statistics) -> None:
    axis.axline((outcome.truth.mean(),) * 2, slope=1, **GUIDE)
    axis.plot(outcome.truth, outcome.log_odds, ".", color=colour(0), alpha=0.5, markersize=4)
    axis.set(xlabel=f"True {_short(outcome.name)}", ylabel="Predicted", title=f"R² {estimate(found['r2'])}")


def _short(text: str) -> str:
    plain = "".join(character for character in " ".join(text.split()) if character.isprintable())
    return plain if len(plain) <= 36 else f"{plain[:22]}…{plain[-13:]}"  # long names often differ only at the end
