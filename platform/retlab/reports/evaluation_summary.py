"""An evaluation in a few lines: the answer, and the short table for the terminal."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from retlab.evaluation.comparison import ALL_DATASETS, MACRO_AVERAGE, METRIC_TITLES, clear_winner, contest_of, contests
from retlab.evaluation.outcome import Outcome
from retlab.evaluation.plan import FINETUNE, PROBE, ZERO_SHOT, Cell
from retlab.reports.terminal import aligned

OVERALL = "Mean over all tasks"


def summarise(outcome: Outcome) -> dict[str, Any]:
    ranked = contests(outcome.standings)
    winners = {contest: clear_winner(cells, outcome.comparisons) for contest, cells in ranked.items()}
    headline = broadest(list(ranked))[0]
    scored_on = "validation data" if outcome.plan.settings.splits.score_on != "test" else "test data"
    scored_on = f"synthetic {scored_on}" if outcome.plan.synthetic else scored_on
    leaderboard = []
    subjects = sorted(dict.fromkeys(map(subject, outcome.standings)), key=lambda name: name == OVERALL)
    for cell, standing in sorted(outcome.standings.items(), key=lambda item: subjects.index(subject(item[0]))):
        figures = zip(
            ("value", "ci_low", "ci_high"), (standing.estimate.value, *standing.estimate.interval()), strict=True
        )
        row = cell._asdict() | {"metric": standing.metric, "clearly_best": winners[contest_of(cell)] == cell.encoder}
        leaderboard.append(row | {name: None if math.isnan(value) else value for name, value in figures})
    answer = f"{subject(headline)}, {labels_used(headline)}, on {scored_on}: {outcome.verdicts[headline]}"
    return {
        "answer": " ".join([answer, *outcome.finetuning_effects(headline._replace(protocol=FINETUNE))]),
        "winner": winners[headline],
        "leaderboard": leaderboard,
        "synthetic": outcome.plan.synthetic,
    }


def broadest(all_contests: Sequence[Cell]) -> list[Cell]:
    """The contests over the most tasks, one for each budget. Those with all the labels come first."""
    top = max(
        all_contests,
        key=lambda cell: (cell.protocol == PROBE, cell.dataset == ALL_DATASETS, cell.task == MACRO_AVERAGE),
    )
    return [cell for cell in all_contests if subject(cell) == subject(top)]


def subject(cell: Cell) -> str:
    where = cell.dataset if cell.dataset == cell.trained_on else f"{cell.dataset} (trained on {cell.trained_on})"
    if cell.task == MACRO_AVERAGE:
        return OVERALL if cell.dataset == ALL_DATASETS else f"{where}, mean over tasks"
    return f"{where}, {cell.task}"


def labels_used(cell: Cell) -> str:
    if cell.protocol == ZERO_SHOT:
        return ZERO_SHOT
    if cell.protocol == FINETUNE:
        return "fine-tuned"
    return cell.budget if "class" in cell.budget else f"{100 * float(cell.budget):g}% of labels"


def with_interval(value: float | None, low: float | None, high: float | None) -> str:
    return "undefined" if value is None or math.isnan(value) else f"{value:.3f} ({low:.3f} to {high:.3f})"


def leaderboard_table(leaderboard: Sequence[dict[str, Any]], with_intervals: bool) -> list[list[str]]:
    """A header, and then a line for each contest with a column for each encoder."""
    encoders = list(dict.fromkeys(row["encoder"] for row in leaderboard))
    lines: dict[tuple[str, ...], dict[str, str]] = {}
    for row in leaderboard:
        cell = Cell(*(row[name] for name in Cell._fields))
        shown = with_interval(row["value"], row["ci_low"], row["ci_high"])
        shown = (shown if with_intervals else shown.split()[0]) + "*" * row["clearly_best"]
        lines.setdefault((subject(cell), labels_used(cell), METRIC_TITLES[row["metric"]]), {})[cell.encoder] = shown
    body = [[*key, *(values.get(name, "") for name in encoders)] for key, values in lines.items()]
    return [["Task", "Labels", "Metric", *encoders], *body]


def terminal_table(leaderboard: Sequence[dict[str, Any]]) -> str:
    legend = "\n* clearly ahead of every other encoder" if any(row["clearly_best"] for row in leaderboard) else ""
    return aligned(leaderboard_table(leaderboard, len({row["encoder"] for row in leaderboard}) < 3)) + legend
