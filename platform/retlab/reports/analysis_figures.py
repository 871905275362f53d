"""An analysis's figures. An encoder keeps its colour throughout."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import cv2
import numpy as np

from retlab.analysis.encoder_analysis import LAYER_PAIRS, Row
from retlab.analysis.tracing import DEPTHS, SOURCES, SUBSETS
from retlab.reports.figures import LEGEND_BESIDE, Drawing, colour, image_grid
from retlab.stats.bootstrap import Floats

LOWEST_R2 = -1


def subsets_figure(rows: Sequence[Row], encoders: Sequence[str], task: str | None) -> str:
    measures = {"": "CKA to the full input"} | ({task: f"AUROC, {task}"} if task else {})
    with (drawing := Drawing())(len(measures), size=(5.2, 3)) as axes:
        for axis, (measure, title) in zip(axes, measures.items(), strict=True):
            for index, name in enumerate(encoders):
                own = [row for row in rows if (row["encoder"], row["task"]) == (name, measure)]
                places = np.arange(len(own)) + _offset(index, len(encoders))
                axis.hlines(places, [r["ci_low"] for r in own], [r["ci_high"] for r in own], color=colour(index))
                axis.plot([row["value"] for row in own], places, "o", color=colour(index), label=name)
            axis.set_yticks(range(len(SUBSETS)), [subset_title(row) for row in own])
            axis.set(xlabel=title, ylim=(len(SUBSETS) - 0.5, -0.5))
        _legend_above(axes[0])
    return drawing.uri


def subset_title(row: Row) -> str:
    return f"{row['subset'].split(',')[0]}, {100 * row['tokens']:g}%"


def layers_figure(rows: Sequence[Row], encoders: Sequence[str]) -> str:
    with (drawing := Drawing())(len(LAYER_PAIRS), size=(3.6, 2.9)) as axes:
        for axis, pair in zip(axes, LAYER_PAIRS, strict=True):
            for index, name in enumerate(encoders):
                own = [row for row in rows if (row["encoder"], row["first"], row["second"]) == (name, *pair)]
                axis.plot([r["block"] for r in own], [r["cka"] for r in own], ".-", color=colour(index), label=name)
            axis.set(title=" and ".join(pair), xlabel="Block", ylabel="CKA", ylim=(0, 1.02))
            axis.locator_params("x", integer=True)
        _legend_above(axes[0])
    return drawing.uri


def decodability_figure(rows: Sequence[Row], per_image: Mapping[str, Mapping[str, Sequence[float]]]) -> str:
    with (drawing := Drawing())(len(SOURCES), size=(5.2, 3.2)) as axes:
        for axis, source in zip(axes, SOURCES, strict=True):
            for index, (name, found) in enumerate(per_image.items()):
                places = np.arange(len(DEPTHS)) + _offset(index, len(per_image))
                for place, depth in zip(places, DEPTHS, strict=True):
                    values = np.array(found[f"{source}, {depth}"]).clip(LOWEST_R2)
                    if len(np.unique(values := values[~np.isnan(values)])) > 1:
                        violin = axis.violinplot(values, [place], widths=0.6 / len(per_image), showextrema=False)
                        violin["bodies"][0].set(facecolor=colour(index), alpha=0.35)
                pooled = [row["pooled_r2"] for row in rows if (row["encoder"], row["source"]) == (name, source)]
                axis.plot(places, pooled, "o", color=colour(index), label=name)
            axis.set_xticks(range(len(DEPTHS)), DEPTHS)
            axis.set(title=f"From {source}", ylabel="R²")
        _legend_above(axes[0])
    return drawing.uri


def shares_figure(shares: Mapping[str, Floats]) -> str:
    edges = np.linspace(0, max(0.05, *(found.max() for found in shares.values())), 41)
    with (drawing := Drawing())(size=(7.5, 3)) as (axis,):
        for index, (name, found) in enumerate(shares.items()):
            weights = np.full(len(found), 1 / len(found))
            axis.hist(found, edges, weights=weights, color=colour(index), alpha=0.6, label=name)
        axis.set(xlabel="Share of an image's pixels above the threshold", ylabel="Share of images")
        axis.legend(**LEGEND_BESIDE)
    return drawing.uri


def attention_picture(pixels: Any, colours: Floats) -> str:
    """Each photograph, with its attention's colours below it."""
    green = pixels[..., 1:2] / pixels[..., 1:2].max((1, 2), keepdims=True).clip(1)
    enlarged = np.stack([cv2.resize(grid, pixels.shape[1:3]) for grid in colours])
    return image_grid([pixels, (0.35 * green + 0.65 * enlarged).clip(0, 1)]).uri


def _offset(index: int, count: int) -> float:
    return (index - (count - 1) / 2) * 0.6 / count


def _legend_above(axis: Any) -> None:
    axis.figure.legend(*axis.get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
