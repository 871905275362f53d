"""What all the reports' figures share."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Callable, Iterator
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure

from retlab.reports.pages import data_uri

# Distinct in any colour vision.
PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555", "#8b6d00")
STYLE: Any = {"text.parse_math": False, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}
LEGEND_BESIDE: Any = {"frameon": False, "loc": "upper left", "bbox_to_anchor": (1, 1)}
PANEL_INCHES, PANELS_PER_ROW = (3.7, 3.2), 3
Inches = tuple[float, float]


def colour(index: int) -> str:
    return PALETTE[index % len(PALETTE)]


class Drawing:
    """Called as a context, it yields axes. The finished figure's data URI is then in `uri`."""

    uri = ""

    @contextlib.contextmanager
    def __call__(
        self, panels: int = 1, per_row: int = PANELS_PER_ROW, size: Inches = PANEL_INCHES, kind: str = "png"
    ) -> Iterator[list[Any]]:
        rows, columns = -(-panels // per_row), min(panels, per_row)
        with mpl.rc_context(STYLE):
            figure = Figure((size[0] * columns, size[1] * rows), layout="constrained")
            yield [figure.add_subplot(rows, columns, place + 1) for place in range(panels)]
            content = io.BytesIO()
            figure.savefig(content, format=kind, dpi=100)
        self.uri = data_uri(content.getvalue(), kind)


def drawn(
    draw: Callable[[list[Any]], object],
    panels: int = 1,
    per_row: int = PANELS_PER_ROW,
    size: Inches = PANEL_INCHES,
    kind: str = "png",
) -> str:
    """The data URI of a figure whose axes, each of `size`, `draw` fills."""
    drawing = Drawing()
    with drawing(panels, per_row, size, kind) as axes:
        draw(axes)
    return drawing.uri
