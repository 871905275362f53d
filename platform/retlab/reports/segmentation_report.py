"""A segmentation's `report.html`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from retlab.evaluation.comparison import METRIC_TITLES, group_of
from retlab.evaluation.mask_plan import ALL_CLASSES
from retlab.evaluation.mask_scoring import confusion_of, histograms_of
from retlab.evaluation.mask_training import MaskTraining
from retlab.evaluation.plan import Cell
from retlab.evaluation.results import Results
from retlab.reports.evaluation_summary import Table, subject
from retlab.reports.figures import LEGEND_BESIDE, Drawing, colour
from retlab.reports.formats import with_interval
from retlab.reports.overlays import class_colours, outlined, picture, with_errors
from retlab.reports.pages import render
from retlab.stats.bootstrap import LEAST_CASES
from retlab.stats.overlap import dice, precision_and_recall

Fits = Mapping[Cell, Sequence[MaskTraining]]  # of each fold, by cells whose task is ALL_CLASSES


def segmentation_report(results: Results, summary: Mapping[str, Any], fits: Fits, with_photographs: bool) -> str:
    by_dataset: dict[tuple[str, str], list[Cell]] = {}
    for cell in results.primary:
        by_dataset.setdefault((cell.dataset, cell.trained_on), []).append(cell)
    return render(
        "segmentation.html",
        title="Segmentation",
        summary=summary,
        on_validation=results.scored_part != "test",
        draws=results.plan.settings.report.draws,
        least_cases=LEAST_CASES,
        sections=[_section(results, cells, fits, with_photographs) for cells in by_dataset.values()],
        losses=_losses(results),
    )


def _section(results: Results, cells: list[Cell], fits: Fits, with_photographs: bool) -> dict[str, Any]:
    """One scored dataset. Photographs are shown under the first kind of head, for each real encoder."""
    first, datasets = cells[0], results.plan.datasets
    trained = first._replace(dataset=first.trained_on)
    head = trained._replace(task=ALL_CLASSES)
    overlays = {}
    for cell in cells if with_photographs else ():
        is_shown = (cell.task, cell.protocol) == (first.task, first.protocol)
        if is_shown and not results.methods[trained._replace(encoder=cell.encoder)].is_control:
            overlays[cell.encoder] = list(_overlays(results, cell, fits[head._replace(encoder=cell.encoder)]))
    groups = dict.fromkeys(map(group_of, cells))
    return {
        "title": f"{first.dataset} (trained on {first.trained_on})" if first.is_external else first.dataset,
        "folds": len(fits[head]),
        "external": first.is_external,
        "headcount": results.headcount(first),
        "canvas": fits[head][0].canvas,
        "scores": _score_table(results, cells),
        "verdicts": [
            (f"{subject(group, datasets)}, {results.labels_used(group)}", results.whole_verdict(group))
            for group in groups
        ],
        "curves": _curves(results, [cell for cell in cells if cell in results.scores]),
        "colours": class_colours(fits[head][0].cohort.task.classes),
        "overlays": overlays,
    }


def _score_table(results: Results, cells: list[Cell]) -> Table:
    table = [["Class", "Head", "Encoder", *(METRIC_TITLES[metric] for metric in results.scorer.averaged)]]
    for cell in sorted(cells, key=lambda cell: (cell in results.means, cell.task)):
        figures = [with_interval(*interval) for interval in results.intervals(cell).values()]
        table.append(
            ["Mean" if cell in results.means else cell.task, results.labels_used(cell), cell.encoder, *figures]
        )
    return table


def _style(results: Results, cell: Cell) -> dict[str, Any]:
    encoders = list(dict.fromkeys(scored.encoder for scored in results.scores))
    dashes = "-" if results.protocol_of(cell).baseline else "--"
    label = f"{cell.encoder}, {results.labels_used(cell)}"
    return {"color": colour(encoders.index(cell.encoder)), "linestyle": dashes, "label": label}


def _curves(results: Results, cells: list[Cell]) -> str:
    classes = list(dict.fromkeys(cell.task for cell in cells))
    with (drawing := Drawing())(len(classes), 4, (7, 3) if len(classes) == 1 else (2.8, 3.4)) as axes:
        for cell in cells:
            precision, recall = precision_and_recall(histograms_of(results.predictions[cell]).sum(0))
            axis = axes[classes.index(cell.task)]
            axis.plot(recall[recall > 0], precision[recall > 0], **_style(results, cell))
            axis.set(title=cell.task, xlabel="Recall", ylabel="Precision", xlim=(0, 1), ylim=(0, 1.02))
        if len(classes) == 1:
            axes[0].legend(**LEGEND_BESIDE)
        else:
            legend = axes[0].get_legend_handles_labels()
            axes[0].figure.legend(*legend, loc="outside lower center", ncols=2, frameon=False)
    return drawing.uri


def _losses(results: Results) -> str:
    heads = {cell._replace(task=""): (cell, rows) for cell, rows in results.epochs.items()}  # its classes share a head
    with (drawing := Drawing())(size=(7, 3)) as (axis,):
        for cell, rows in heads.values():
            for fold in sorted({row["fold"] for row in rows}):
                steps, losses = np.array([(row["step"], row["train_loss"]) for row in rows if row["fold"] == fold]).T
                axis.plot(steps, losses, marker=".", **_style(results, cell) | ({"label": None} if fold else {}))
        axis.set(xlabel="Step", ylabel="Training loss")
        axis.legend(**LEGEND_BESIDE)
    return drawing.uri


def _overlays(results: Results, cell: Cell, fits: Sequence[MaskTraining]) -> Iterator[dict[str, Any]]:
    """The best, the median and the worst photograph, by its mean Dice over the classes that it has."""
    classes = fits[0].cohort.task.classes
    by_photograph: dict[tuple[int, int], list[float]] = {}  # by fold and row
    for name in (name for name in classes if cell._replace(task=name) in results.scores):
        table = results.predictions[cell._replace(task=name)]
        table = table.filter(table["hits"].to_numpy() + table["misses"].to_numpy() > 0)
        keys = zip(table["fold"].to_pylist(), table["row"].to_pylist(), strict=True)
        for key, value in zip(keys, dice(confusion_of(table)), strict=True):
            by_photograph.setdefault(key, []).append(value)
    if not (ranked := sorted((float(np.mean(values)), key) for key, values in by_photograph.items())):
        return

    for title, place in {"Best": -1, "Median": len(ranked) // 2, "Worst": 0}.items():
        value, (fold, row) = ranked[place]
        result = fits[fold].result()
        image, field, truth, logits = fits[fold].segment(result.head, cell.dataset, row)
        called, truth = logits >= np.array(result.thresholds)[:, None, None], truth & field
        panels = {"Photograph": np.asarray(image), "True masks": outlined(image, truth)}
        panels["Predicted"] = with_errors(image, truth[0], called[0]) if len(classes) == 1 else outlined(image, called)
        yield {"title": title, "dice": value, "panels": {name: picture(panel, field) for name, panel in panels.items()}}
