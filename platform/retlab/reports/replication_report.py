"""A replication's tables, for the terminal and as a page."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from retlab.evaluation.comparison import MACRO_AVERAGE
from retlab.replication.arms import START, title_of
from retlab.replication.gains import GOAL, Row
from retlab.reports.figures import Drawing, colour
from retlab.reports.formats import number, with_interval
from retlab.reports.pages import render
from retlab.reports.terminal import aligned

Cells = list[list[str]]
NOTHING = "–"


def replication_text(summary: Mapping[str, Any]) -> str:
    tables = _study_tables(summary["study"]) | _claim_table(summary["claims"]) | _published_tables(summary["published"])
    parts = [f"{title}\n{aligned(cells)}\n" for title, cells in tables.items()]
    return "\n".join([*parts, *(f"No figure for {reason}" for reason in summary["missing"]), summary["answer"]]).strip()


def replication_report(summary: Mapping[str, Any]) -> str:
    return render(
        "replication.html",
        title="Does pre-training help?",
        answer=summary["answer"],
        picture=gain_figure(summary["study"]) if summary["study"] else "",
        study={title: _stacked(cells) for title, cells in _study_tables(summary["study"]).items()},
        claims=_claim_table(summary["claims"]),
        published=_published_tables(summary["published"]),
        missing=summary["missing"],
    )


def gain_figure(rows: Sequence[Row]) -> str:
    macro = [row for row in rows if row["task"] == MACRO_AVERAGE and row["arm"] != START]
    budgets, arms = (list(dict.fromkeys(row[key] for row in macro)) for key in ("budget", "arm"))
    with (drawing := Drawing())(size=(8.5, 1.2 + 0.42 * len(arms))) as (axis,):
        for place, budget in enumerate(budgets):
            own = [row for row in macro if row["budget"] == budget]
            heights = [arms.index(row["arm"]) + 0.25 * (place - (len(budgets) - 1) / 2) for row in own]
            gains, *ends = (np.array([row[key] for row in own], float) for key in ("gain", "gain_low", "gain_high"))
            axis.hlines(heights, *ends, colour(place))
            axis.plot(gains, heights, "o", color=colour(place), label=_labels(budget))
        axis.axvline(0, color="black", linewidth=0.8)
        axis.axvline(GOAL, color="grey", linestyle="--", linewidth=0.8, label="The goal")
        axis.set_yticks(range(len(arms)), list(map(title_of, arms)))
        axis.set(ylim=(len(arms) - 0.5, -0.5), xlabel="Macro AUROC minus the starting encoder's, with 95% intervals")
        axis.figure.legend(frameon=False, loc="outside upper right", ncols=len(budgets) + 1)
    return drawing.uri


def _study_tables(rows: Sequence[Row]) -> dict[str, Cells]:
    tables = {}
    for budget in dict.fromkeys(row["budget"] for row in rows):
        by_arm: dict[str, list[Row]] = {}
        for row in (row for row in rows if row["budget"] == budget):
            by_arm.setdefault(row["arm"], []).append(row)
        tasks = ["Macro" if r["task"] == MACRO_AVERAGE else f"{r['dataset']} {r['task']}" for r in by_arm[START]]
        body = [
            [title_of(arm), *map(_score, own), number(own[-1]["seed_sd"], undefined=NOTHING)]
            for arm, own in by_arm.items()
        ]
        tables[f"{_labels(budget)}: the start's AUROC, and each arm's gain"] = [["", *tasks, "SD over seeds"], *body]
    return tables


def _stacked(cells: Cells) -> Cells:
    """Each interval under its figure, so that the macro column fits on the page."""
    return [[name, *(cell.replace(" (", "\n(") for cell in figures)] for name, *figures in cells]


def _claim_table(rows: Sequence[Row]) -> dict[str, Cells]:
    lines = [["Claim", "Measure", "Here", "Published", "retlab"]]
    for row in rows:
        found = with_interval(row["value"], row["ci_low"], row["ci_high"], "+.3f")
        lines.append([row["claim"], row["measure"], row["mark"], f"{row['published']:+.3f}", found])
    return {"The RetMAE paper's claims": lines} if rows else {}


def _published_tables(rows: Sequence[Row]) -> dict[str, Cells]:
    tables: dict[str, Cells] = {}
    for (title, encoder), group in itertools.groupby(rows, lambda row: (row["table"], row["encoder"])):
        cells = {row["column"]: f"{number(row['retlab'], undefined=NOTHING)} ({row['published']:.3f})" for row in group}
        tables.setdefault(title, [["retlab (published)", *cells]]).append([encoder, *cells.values()])
    return tables


def _score(row: Row) -> str:
    if row["arm"] == START:
        return with_interval(row["auroc"], row["ci_low"], row["ci_high"])
    return with_interval(row["gain"], row["gain_low"], row["gain_high"], "+.3f")


def _labels(budget: str) -> str:
    if budget == "1":
        return "All labels"
    return budget if "class" in budget else f"{float(budget):.0%} of labels"
