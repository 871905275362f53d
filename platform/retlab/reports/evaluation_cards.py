"""An evaluation's results, as the card of one of its models gives them."""

from __future__ import annotations

from retlab.evaluation.comparison import METRIC_TITLES
from retlab.evaluation.plan import Cell
from retlab.evaluation.results import Results
from retlab.reports.evaluation_summary import Table, subject
from retlab.reports.formats import number, with_interval

SHOWN = ("auroc", "macro_f1", "r2", "mae", "sensitivity_at_specificity", "specificity_reached", "calibrated ece")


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
    for metric in (metric for metric in SHOWN if metric in results.intervals(cell)):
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
