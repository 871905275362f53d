"""The picture of what pre-training sees and predicts."""

from __future__ import annotations

import io

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from retlab.pretraining.events import Preview

TITLES = ("Augmented view", "High-frequency map", "Teacher's tokens", "Student's tokens", "Reconstruction")


def preview_png(preview: Preview, synthetic: bool) -> bytes:
    rows = len(preview.images)
    figure = Figure(figsize=(10, 2 * rows + 0.55), layout="constrained")
    figure.suptitle(f"Step {preview.step}" + (", synthetic images" if synthetic else ""))
    for row, axes in enumerate(figure.subplots(rows, len(TITLES), squeeze=False)):
        image, magnitude = preview.images[row], preview.high_frequency_maps[row]
        axes[0].imshow(image)
        axes[1].imshow(magnitude, cmap="magma", vmin=0, vmax=max(float(np.quantile(magnitude, 0.995)), 1e-6))
        axes[2].imshow(_only(image, preview.chosen[row], preview.patch_size))
        axes[3].imshow(_only(image, preview.visible[row], preview.patch_size))
        axes[4].imshow(preview.reconstructions[row])
        for axis, title in zip(axes, TITLES, strict=True):
            axis.set_axis_off()
            if row == 0:
                axis.set_title(title, fontsize=10)
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=110)
    return content.getvalue()


def _only(image: NDArray[np.uint8], patches: NDArray[np.int64], patch_size: int) -> NDArray[np.uint8]:
    """The image with the other patches greyed out."""
    grid = len(image) // patch_size
    shown = np.isin(np.arange(grid * grid), patches).reshape(grid, grid).repeat(patch_size, 0).repeat(patch_size, 1)
    return np.where(shown[..., None], image, image // 5 + 150)
