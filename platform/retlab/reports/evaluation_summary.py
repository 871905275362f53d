"""An evaluation in a few lines: the answer, and the short tables for the terminal and for a model's card."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

from retlab.evaluation.comparison import METRIC_TITLES, clear_winner, group_of, rankings
from retlab.evaluation.plan import MACRO_AVERAGE, Cell
from retlab.evaluation.result_tables import cell_of
from retlab.evaluation.results import Results, Row
from retlab.evaluation.scoring import interval_of
from retlab.reports.formats import number, with_interval
from retlab.reports.spreadsheet import without_nan
from retlab.reports.terminal import aligned

ON_A_CARD = ("auroc", "macro_f1", "r2", "mae", "sensitivity_at_specificity", "specificity_reached", "calibrated ece")
OVERALL = "Mean over all tasks"
Table = list[list[str]]  # the first row is the header


def summarise(results: Results) -> dict[str, Any]:
    """For `summary.json`. The answer has a line for the internal data, and one for each external set."""
    ranked, datasets = rankings(results.primary), results.plan.datasets
    winners = {group: clear_winner(cells, results.comparisons) for group, cells in ranked.items()}
    by_subject: dict[str, list[Row]] = {}
    for cell, score in results.primary.items():
        value, low, high = interval_of(score.estimate)
        row = cell._asdict() | {"metric": score.metric, "clearly_best": winners[group_of(cell)] == cell.encoder}
        row |= {"value": value, "ci_low": low, "ci_high": high, "labels": results.labels_used(cell)}
        row["note"] = results.note(score.metric, value, score.estimate.withheld)
        by_subject.setdefault(subject(cell, datasets), []).append(row)
    overall = by_subject.pop(OVERALL, [])
    leaderboard = [row for rows in (*by_subject.values(), overall) for row in rows]

    headline = broadest(results)
    external = dict.fromkeys((group.dataset, group.trained_on) for group in ranked if group.is_external)
    lines = [_answer(results, headline), *(_answer(results, broadest(results, pair)) for pair in external)]
    return {
        "answer": "\n".join(lines),
        "winner": winners[headline[0]],
        "leaderboard": without_nan(leaderboard),
        "synthetic": results.plan.synthetic,
    }


def broadest(results: Results, external: tuple[str, str] | None = None) -> list[Cell]:
    """The groups over the most tasks, one for each protocol and budget.

    They are internal, or those of one `external` set and the dataset that was trained on.
    """
    if external:
        groups = [group for group in results.verdicts if (group.dataset, group.trained_on) == external]
    else:
        groups = [group for group in results.verdicts if not group.is_external]
    top = max(groups, key=lambda group: (group.dataset not in results.plan.datasets, group.task == MACRO_AVERAGE))
    return [group for group in groups if (group.dataset, group.task) == (top.dataset, top.task)]


def beside_the_answer(results: Results) -> list[tuple[str, str]]:
    """The verdicts of the other protocols and budgets, without the sentences that the answer already has."""
    return [
        (
            results.labels_used(group),
            results.verdicts[group] if _has_all_labels(group) else results.whole_verdict(group),
        )
        for group in broadest(results)[1:]
    ]


def subject(cell: Cell, datasets: Container[str]) -> str:
    """Its dataset and task, in words."""
    if cell.dataset not in datasets:
        return OVERALL
    where = f"{cell.dataset} (trained on {cell.trained_on})" if cell.is_external else cell.dataset
    return f"{where}, {'mean over tasks' if cell.task == MACRO_AVERAGE else cell.task}"


def leaderboard_table(leaderboard: Sequence[Row], with_intervals: bool) -> Table:
    """A header, and then a line for each group with a column for each encoder."""
    encoders = list(dict.fromkeys(row["encoder"] for row in leaderboard))
    datasets = {row["dataset"] for row in leaderboard if row["task"] != MACRO_AVERAGE}
    lines: dict[tuple[str, ...], dict[str, str]] = {}
    for row in leaderboard:
        is_withheld = row["ci_low"] is None  # which is always said
        shown = with_interval(row["value"], row["ci_low"], row["ci_high"])
        if not (with_intervals or is_withheld):
            shown = number(row["value"])
        line = lines.setdefault((subject(cell_of(row), datasets), row["labels"], METRIC_TITLES[row["metric"]]), {})
        line[row["encoder"]] = f"{shown}*" if row["clearly_best"] else shown
    body = [[*key, *(values.get(name, "") for name in encoders)] for key, values in lines.items()]
    return [["Task", "Labels", "Metric", *encoders], *body]


def terminal_table(leaderboard: Sequence[Row]) -> str:
    has_room_for_intervals = len({row["encoder"] for row in leaderboard}) < 3
    legend = "\n* clearly ahead of every other encoder" if any(row["clearly_best"] for row in leaderboard) else ""
    return aligned(leaderboard_table(leaderboard, has_room_for_intervals)) + legend


def _answer(results: Results, groups: list[Cell]) -> str:
    """The first group's verdict, and what each other protocol gains on its baseline with all the labels."""
    first, plan = groups[0], results.plan
    part = "external" if first.is_external else results.scored_part
    data = f"synthetic {part} data" if plan.synthetic else f"{part} data"
    counts = results.scored_in(first)
    scored = "; ".join(f"{name}, {count}" if len(counts) > 1 else str(count) for name, count in counts.items())
    opening = f"{subject(first, plan.datasets)}, {results.labels_used(first)}, on {data} ({scored}):"
    gains = [text for group in groups[1:] if _has_all_labels(group) for text in results.against_baselines(group)]
    return " ".join([opening, results.whole_verdict(first), *gains])


def _has_all_labels(group: Cell) -> bool:
    return group.budget == "1"


def card_table(results: Results, cell: Cell) -> Table:
    """A classifier has a row for each metric. A segmenter, which serves several cells, has one for each class."""
    corner = f"On {results.scored_part} data, with 95% intervals"
    if results.plan.masks:
        table = [[corner, *(METRIC_TITLES[metric] for metric in results.scorer.averaged)]]
        for other in results.primary:
            if other._replace(dataset=cell.dataset, task=cell.task) == cell:
                figures = [with_interval(*interval) for interval in results.intervals(other).values()]
                table.append([subject(other, results.plan.datasets), *figures])
        return table

    cells = [cell._replace(dataset=name) for name in results.plan.cohort_of(cell).scored_on]
    table = [[corner]]
    for scored in cells:
        role = ", external" if scored.is_external else ""
        table[0].append(f"{scored.dataset}{role} ({results.headcount(scored)})")
    for metric in (metric for metric in ON_A_CARD if metric in results.intervals(cell)):
        table.append([metric, *(with_interval(*results.intervals(scored)[metric]) for scored in cells)])
    return table


def card_notes(results: Results, cell: Cell, fold: int) -> list[str]:
    """Under cross-validation, how this fold's model relates to the table."""
    folds = results.plan.cohort_of(cell).splits.folds
    if len(folds) == 1:
        return []
    if results.plan.masks:
        return ["The table pools all the folds."]
    scores = results.scores[cell]
    return [
        f"On its own {len(folds[fold].test)} {results.scored_part} photographs, {METRIC_TITLES[scores.primary]} is "
        f"{number(scores.repeats[fold])}. The table is the mean of all the fits."
    ]
