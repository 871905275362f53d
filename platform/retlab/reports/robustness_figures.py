"""The figures of abstention and of shift, from the rows of their tables. Each key is a line's name."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from retlab.reports.figures import LEGEND_BESIDE, Drawing, colour

Lines = Mapping[str, Sequence[Mapping[str, Any]]]


def abstention_figure(lines: Lines) -> str:
    with (drawing := Drawing())(size=(7.3, 3.2)) as (axis,):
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
