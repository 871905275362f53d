"""The figures of an evaluation's report, as PNG data URIs. An encoder keeps its colour throughout."""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from sklearn.decomposition import PCA
from sklearn.metrics import confusion_matrix, precision_recall_curve, roc_curve

from retlab.data.tasks import Task
from retlab.evaluation.comparison import METRIC_TITLES
from retlab.evaluation.photographs import Features
from retlab.evaluation.scoring import FitPredictions, Interval, times_scored
from retlab.reports.figures import LEGEND_BESIDE, PALETTE, Drawing, colour
from retlab.stats.bootstrap import Floats
from retlab.stats.metrics import against_the_rest, confidence_bins, is_one_of_many, probabilities

MIN_PER_BIN = 5
WIDE = (7.3, 3.2)
Fits = Mapping[str, Sequence[FitPredictions]]  # by encoder
Lines = Mapping[str, Sequence[Mapping[str, Any]]]  # the rows of a table, by the name of the line that they make


class Figures:
    """Draws the figures of one report."""

    def __init__(self, encoders: Sequence[str]) -> None:
        self.colours = {name: colour(index) for index, name in enumerate(encoders)}
        self.drawing = Drawing()

    def label_efficiency(self, metric: str, points: Mapping[tuple[str, str], Sequence[tuple[float, Interval]]]) -> str:
        """By encoder and protocol. A protocol that uses no labels is a level line."""
        styles = dict(zip(dict.fromkeys(title for _, title in points), itertools.cycle("osD^v<>P")))
        with self.drawing(size=WIDE) as (axis,):
            for place, ((name, title), curve) in enumerate(points.items()):
                labels, values, lows, highs = np.array([(count, *interval) for count, interval in curve]).T
                shade = self.colours[name] if len(self.colours) > 1 else colour(list(styles).index(title))
                style = {"color": shade, "label": f"{name}, {title or 'probe'}" if len(styles) > 1 else name}
                if not labels.any():
                    axis.axhline(values[0], linestyle=":", **style)
                    continue
                labels = labels * 1.03 ** (place - (len(points) - 1) / 2)  # side by side, so that the bars show
                axis.plot(labels, values, marker=styles[title], markersize=4, **style)
                axis.vlines(labels, lows, highs, color=shade, alpha=0.6)
            ticks = sorted({round(count) for curve in points.values() for count, _ in curve if count})
            axis.set(xscale="log", xlabel="Training labels", ylabel=metric)
            axis.set_title("Label efficiency, with 95% intervals")
            axis.set_xticks(ticks, list(map(str, ticks)))
            axis.minorticks_off()
            axis.legend(**LEGEND_BESIDE)
        return self.drawing.uri

    def epochs(self, metric: str, epochs: Mapping[str, Sequence[Mapping[str, Any]]]) -> str:
        """A line for each fold."""
        with self.drawing(2, size=(4.6, 3)) as (training, validation):
            for name, rows in epochs.items():
                for fold in sorted({row["fold"] for row in rows}):
                    own = [row for row in rows if row["fold"] == fold]
                    numbers, kept = [row["epoch"] for row in own], [row["kept"] for row in own].index(True)
                    style = {"color": self.colours[name], "label": None if fold else name}
                    training.plot(numbers, [row["train_loss"] for row in own], ".-", **style)
                    validation.plot(numbers, [row["validation"] for row in own], ".-", **style)
                    validation.plot(numbers[kept], own[kept]["validation"], "*", color=style["color"], markersize=11)
            training.set(title="Fine-tuning: training", xlabel="Epoch", ylabel="Loss")
            validation.set(title="Validation, with the kept epoch starred", xlabel="Epoch", ylabel=metric)
            for axis in (training, validation):
                axis.locator_params("x", integer=True)
            training.legend(frameon=False)
        return self.drawing.uri

    def curves(self, task: Task, fits: Fits) -> str:
        grid = np.linspace(0, 1, 401)
        mean = "" if task.kind == "binary" else ", macro mean"
        with self.drawing(3) as (roc, precision, reliability):
            for name, own in fits.items():
                pairs = [side[2:] for fit in own for side in against_the_rest(task.kind, fit.truth, fit.logits)]
                if pairs:  # of truth and scores, for each fit and class
                    sensitivities = np.mean([np.interp(grid, *roc_curve(*pair)[:2]) for pair in pairs], 0)
                    precisions = np.mean([_precision_at(grid, *pair) for pair in pairs], 0)
                    roc.plot([0, *grid], [0, *sensitivities], color=self.colours[name], label=name)
                    precision.plot(grid, precisions, color=self.colours[name])
                for scaled, style in ((False, ":"), (True, "o-")):
                    reliability.plot(*_reliability(task, own, scaled), style, color=self.colours[name], markersize=3)
            for axis in (roc, reliability):
                axis.plot([0, 1], [0, 1], color="#bbbbbb", linewidth=0.8, zorder=0)
            roc.set(xlabel="1 − specificity", ylabel="Sensitivity", title=f"ROC{mean}")
            precision.set(xlabel="Recall", ylabel="Precision", title=f"Precision and recall{mean}", ylim=(0, 1.03))
            reliability.set(xlabel="Confidence", ylabel="Accuracy", title="Reliability (dotted: before scaling)")
            least_confidence = 1 / len(task.classes) if is_one_of_many(task.kind) else 0.5
            reliability.set_xlim(least_confidence - 0.02, 1.02)
            if roc.get_legend_handles_labels()[0]:
                roc.legend(frameon=False, loc="lower right")
        return self.drawing.uri

    def confusion(self, task: Task, fits: Fits) -> str:
        classes, names = range(len(task.classes)), [textwrap.fill(name, 24) for name in task.classes]
        with self.drawing(len(fits)) as axes:
            for axis, (name, own) in zip(axes, fits.items(), strict=True):
                each = (confusion_matrix(fit.truth[:, 0], fit.called(), labels=list(classes)) for fit in own)
                counts = np.asarray(sum(each)) / times_scored(own)
                shares = counts / counts.sum(1, keepdims=True).clip(1e-9)
                axis.imshow(shares, cmap="Blues", vmin=0, vmax=1)
                for (row, column), count in np.ndenumerate(counts) if len(counts) <= 12 else ():
                    ink = "white" if shares[row, column] > 0.55 else "black"
                    axis.text(column, row, f"{count:.1f}".removesuffix(".0"), ha="center", va="center", color=ink)
                axis.set_xticks(classes, names, rotation=35, ha="right")
                axis.set_yticks(classes, names)
                axis.set(xlabel="Predicted", ylabel="True", title=name)
        return self.drawing.uri

    def regression(self, fits: Fits) -> str:
        with self.drawing(len(fits)) as axes:
            for axis, (name, own) in zip(axes, fits.items(), strict=True):
                once = np.unique(np.concatenate([fit.rows for fit in own]), return_index=True)[1]
                truth, predicted = (values[once] for values in _pooled(own))
                axis.scatter(truth, predicted, 8, color=self.colours[name], alpha=0.5, linewidths=0)
                axis.axline((truth.mean(), truth.mean()), slope=1, color="#bbbbbb", linewidth=0.8)
                axis.set(xlabel="True", ylabel="Predicted", title=name)
        return self.drawing.uri

    def prompts(self, metric: str, scores: Mapping[str, Mapping[str, Mapping[str, float]]]) -> str:
        """`scores` is by encoder, prompt and metric."""
        with self.drawing(size=WIDE) as (axis,):
            for name, by_prompt in scores.items():
                values = [metrics[metric] for metrics in by_prompt.values()]
                axis.plot(values, list(by_prompt), "o", color=self.colours[name], label=name)
            axis.set(xlabel=METRIC_TITLES[metric], title="Prompt sensitivity")
            axis.grid(axis="y", color="#eeeeee")
            axis.invert_yaxis()
            axis.legend(**LEGEND_BESIDE)
        return self.drawing.uri

    def components(self, task: Task, features: Mapping[str, Features], targets: Floats) -> str:
        with self.drawing(len(features)) as axes:
            for axis, (name, values) in zip(axes, features.items(), strict=True):
                scaled = (values - values.mean(0)) / values.std(0).clip(1e-8)
                with np.errstate(invalid="ignore"):  # constant features explain no variance
                    points = PCA(2, random_state=0).fit_transform(np.pad(scaled, ((0, 0), (0, 1))))
                if task.kind in ("regression", "multilabel"):
                    dots = axis.scatter(*points.T, 8, np.nansum(targets, 1), cmap="viridis", linewidths=0)
                else:
                    for index, label in enumerate(task.classes):
                        members = points[targets[:, 0] == index]
                        axis.scatter(*members.T, 8, color=colour(index), alpha=0.7, linewidths=0, label=label)
                axis.set(xticks=[], yticks=[], xlabel="First component", ylabel="Second component", title=name)
            if task.kind in ("regression", "multilabel"):
                axis.figure.colorbar(dots, label="Number of findings" if task.kind == "multilabel" else task.name)
            elif len(task.classes) <= len(PALETTE):
                axis.legend(markerscale=2, **LEGEND_BESIDE)
        return self.drawing.uri


def _pooled(own: Sequence[FitPredictions]) -> tuple[Floats, Floats]:
    return np.concatenate([fit.truth for fit in own]), np.concatenate([fit.logits for fit in own])


def _precision_at(recalls: Floats, positive: Any, scores: Floats) -> Floats:
    """The precision at the highest threshold that reaches each recall."""
    precision, recall, _ = precision_recall_curve(positive, scores)
    return np.asarray(precision[-2::-1][np.searchsorted(recall[-2::-1], recalls.clip(1e-9))])


def _reliability(task: Task, own: Sequence[FitPredictions], scaled: bool) -> tuple[Floats, Floats]:
    """Mean confidence and accuracy in the bins that have enough predictions to show."""
    truth = _pooled(own)[0]
    logits = np.concatenate([fit.logits / fit.temperature if scaled else fit.logits for fit in own])
    chances = probabilities(task.kind, logits)
    if is_one_of_many(task.kind):
        confidence, correct = chances.max(1), chances.argmax(1) == truth[:, 0]
    else:
        known = ~np.isnan(chances + truth)
        confidence, correct = np.maximum(chances, 1 - chances)[known], ((chances > 0.5) == truth)[known]
    bins = confidence_bins(confidence)
    sizes = np.bincount(bins)
    shown = sizes >= MIN_PER_BIN * times_scored(own)
    return np.bincount(bins, confidence)[shown] / sizes[shown], np.bincount(bins, correct)[shown] / sizes[shown]


def abstention_figure(lines: Lines) -> str:
    with (drawing := Drawing())(size=WIDE) as (axis,):
        for place, (name, rows) in enumerate(lines.items()):
            axis.plot(*_columns(rows, "coverage", "error"), color=colour(place), label=name)
        axis.set(title="Abstention", xlabel="Share answered, the surest first", ylabel="Error", xlim=(0, 1), ylim=0)
        axis.legend(**LEGEND_BESIDE)
    return drawing.uri


def shift_figure(metric: str, lines: Lines) -> str:
    kinds = list(dict.fromkeys(row["shift"] for rows in lines.values() for row in rows))
    with (drawing := Drawing())(len(kinds), 5, (max(2.2, 6 / len(kinds)), 3.2)) as axes:
        for axis in axes[1:]:
            axis.sharey(axes[0])
        for axis, kind in zip(axes, kinds, strict=True):
            for place, (name, rows) in enumerate(lines.items()):
                own = [row for row in rows if row["shift"] == kind]
                strengths, values, lows, highs = _columns(own, "strength", "value", "ci_low", "ci_high")
                axis.plot([0, *strengths], [own[0]["unshifted"], *values], ".-", color=colour(place), label=name)
                axis.vlines(strengths, lows, highs, color=colour(place), alpha=0.5)
            axis.set(title=kind, xlabel="Strength", xticks=[0, *strengths])
        axes[0].set(ylabel=metric)
        axes[0].figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    return drawing.uri


def _columns(rows: Sequence[Mapping[str, Any]], *names: str) -> list[list[Any]]:
    return [[row[name] for row in rows] for name in names]
