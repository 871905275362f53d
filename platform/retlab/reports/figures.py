"""What all the reports' figures share."""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure

from retlab.reports.pages import data_uri

# Distinct in any colour vision.
PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555", "#8b6d00")
STYLE: Any = {"text.parse_math": False, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}
LEGEND_BESIDE: Any = {"frameon": False, "loc": "upper left", "bbox_to_anchor": (1, 1)}
PANEL_INCHES, PANELS_PER_ROW = 3.4, 3


def colour(index: int) -> str:
    return PALETTE[index % len(PALETTE)]


def drawn(
    draw: Callable[[list[Any]], object],
    panels: int = 1,
    per_row: int = PANELS_PER_ROW,
    size: tuple[float, float] = (PANEL_INCHES, 3.2),
    kind: str = "png",
) -> str:
    """The data URI of a figure whose axes, each of `size` inches, `draw` fills."""
    rows, columns = -(-panels // per_row), min(panels, per_row)
    with mpl.rc_context(STYLE):
        figure = Figure((size[0] * columns, size[1] * rows), layout="constrained")
        draw([figure.add_subplot(rows, columns, place + 1) for place in range(panels)])
        content = io.BytesIO()
        figure.savefig(content, format=kind, dpi=100)
    return data_uri(content.getvalue(), kind)
